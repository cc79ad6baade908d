#!/usr/bin/env bash
# Six methods on real GPT-2s in about an hour of one CPU core: too few steps to rank them, but a check that all run.
#
#     LAUNCH=python TRAIN=dolly/train.jsonl.gz TEST=dolly/dev.jsonl bash examples/recipes/small.sh
#
# Data: rows of instruction, context and response from Databricks' Dolly (databricks/databricks-dolly-15k on the Hub).
source "$(dirname "$0")/shared.sh"

all=(--train "${TRAIN:?give the training rows}" --test "${TEST:?give the test rows}" --eval-limit 150
    --template '{context}\nInstruction: {instruction}\nResponse:\n' --max-prompt-length 64 --max-new-tokens 48
    --batch-size 16 --warmup 3 --schedule linear --dropout 0 --dtype fp32 --eval-every 0 --save-every 12
    --temperature 1 --eval-seeds 10 20 30 --eval-batch-size 50)

train sft.py teacher "${all[@]}" --model "${TEACHER:-openai-community/gpt2}" --steps 50 --lr 2e-4 --seed 100
train sft.py warm-up "${all[@]}" --model "${STUDENT:-distilbert/distilgpt2}" --steps 24 --lr 2e-4 --seed 100

each=("${all[@]}" --train-limit 560 --steps 24 --lr 5e-5)
pair=("${each[@]}" --teacher "$OUT/teacher/final" --student "$OUT/warm-up/final")
compare sft.py sft "${each[@]}" --model "$OUT/warm-up/final"
compare kd.py kd "${pair[@]}" --kd-ratio 0.5
compare kd.py seqkd "${pair[@]}" --seqkd
compare kd.py gkd "${pair[@]}" --loss jsd --on-policy 0.5
compare kd.py bild "${pair[@]}" --loss bild --prompt-kl-weight 1
compare promptkd.py promptkd "${pair[@]}"
report "$OUT/warm-up" "$OUT/teacher" --reference teacher --baseline sft
