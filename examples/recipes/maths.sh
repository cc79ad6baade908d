#!/usr/bin/env bash
# Qwen3-8B teaches Qwen3-1.7B-Base to reason: a warm-up on the teacher's answers, and then on-policy distillation.
# It is sized for eight H100s, and we have not run it at that size. The settings are ours.
#
#     DATA=maths LAUNCH=python bash examples/recipes/maths.sh --check --gpus 8
#     DATA=maths bash examples/recipes/maths.sh
#
# Data: train.jsonl and test.jsonl, with a `problem` and its final `answer` in each row.
source "$(dirname "$0")/shared.sh"
TEACHER=${TEACHER:-Qwen/Qwen3-8B}
STUDENT=${STUDENT:-Qwen/Qwen3-1.7B-Base}
: "${DATA:?give the folder that holds train.jsonl and test.jsonl}"

# The sampling flags shape the teacher's answers and the evaluation. On-policy training always samples at temperature 1.
all=(--teacher "$TEACHER" --train "$DATA/train.jsonl" --test "$DATA/test.jsonl" --columns answer_value=answer
    --max-prompt-length 1024 --max-new-tokens 8192 --temperature 0.6 --top-p 0.95 --top-k 20 --eval-seeds 1 2 3 4
    --parallel fsdp --warmup 0.05 --no-baselines)

# Reverse KL can't teach a base model to reason or to stop, since it hardly ever samples either. Forward KL can.
train kd.py warm-up "${all[@]}" --student "$STUDENT" --seqkd --kd-ratio 1 \
    --train-limit 8192 --epochs 2 --batch-size 64 --lr 5e-5

warm=$OUT/warm-up/final
[[ " $* " != *" --check "* ]] || warm=$STUDENT  # --check trains nothing, and the two have the same shape.
on_policy=("${all[@]}" --student "$warm" --steps 200 --batch-size 256 --group-size 4 --lr 1e-5 --eval-every 20 --save-every 20)
compare examples/forks/opd.py on-policy "${on_policy[@]}"
compare examples/forks/opd.py with-reward "${on_policy[@]}" --reward-weight 1
[[ $warm == "$STUDENT" ]] || report "$OUT/warm-up" --metric accuracy --baseline warm-up
