#!/usr/bin/env bash
# One store of a teacher's scores serves two losses, beside a live teacher and plain fine-tuning. The settings are ours.
#
#     TRAIN=train.jsonl TEST=test.jsonl TEACHER=runs/teacher/best STUDENT=distilbert/distilgpt2 bash examples/recipes/stored.sh
#
# Data: any rows with answers. The teacher should be fine-tuned on them already.
source "$(dirname "$0")/shared.sh"
: "${TEACHER:?give the teacher}" "${STUDENT:?give the student}"

all=(--train "${TRAIN:?give the training rows}" --test "${TEST:?give the test rows}"
    --lr 1e-4 --schedule cosine --warmup 0.05 --temperature 0)
stored=("${all[@]}" --student "$STUDENT" --store "$rows/store")

compare sft.py sft "${all[@]}" --model "$STUDENT"
compare kd.py live "${all[@]}" --student "$STUDENT" --teacher "$TEACHER"
compare examples/forks/stored_kd.py stored "${stored[@]}" --teacher "$TEACHER"
compare examples/forks/stored_kd.py stored-jsd "${stored[@]}" --loss jsd
report --baseline live
