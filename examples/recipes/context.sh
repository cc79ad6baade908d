#!/usr/bin/env bash
# A model that is its own teacher, once it has read a worked answer (SDFT; Shenfeld et al., arXiv 2601.19897).
#
#     DATA=grade-school-math/grade_school_math/data bash examples/recipes/context.sh --parallel fsdp
#
# Data: train.jsonl and test.jsonl of GSM8K (github.com/openai/grade-school-math). The task and the teacher's wording
# are ours. The rate, the batch and the skipped tokens are second-hand, from copies of the paper's code.
source "$(dirname "$0")/shared.sh"
MODEL=${MODEL:-Qwen/Qwen2.5-7B-Instruct}
: "${DATA:?give the folder that holds train.jsonl and test.jsonl}"

all=(--train "$DATA/train.jsonl" --test "$DATA/test.jsonl" --answer number --max-new-tokens 1024 --temperature 1
    --template chat --epochs 2 --batch-size 32 --lr 2e-5 --schedule cosine --warmup 0.1)
asked='{prompt}\n\nHere is one worked answer:\n{answer}\n\nNow reason in your own words, and put the value in \boxed{{}}.'
taught=("${all[@]}" --student "$MODEL" --teacher-template "$asked" --skip-tokens 3)

compare sft.py sft "${all[@]}" --model "$MODEL"
compare examples/forks/context_kd.py frozen "${taught[@]}"
compare examples/forks/context_kd.py moving "${taught[@]}" --ema-rate 0.01
report --metric accuracy --baseline sft
