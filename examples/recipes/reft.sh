#!/usr/bin/env bash
# ReFT's supervised stage (Luong et al., arXiv 2401.08967): reasoning in words against reasoning in programs.
# Scoring the second RUNS THE MODEL'S PROGRAMS, in no sandbox, so use a container or a spare account.
#
# Data: data/ in github.com/lqtrung1998/mwp_ReFT. TASK is the start of its files' names.
#
#     DATA=mwp_ReFT/data TASK=svamp bash examples/recipes/reft.sh --parallel fsdp
source "$(dirname "$0")/shared.sh"
MODEL=${MODEL:-codellama/CodeLlama-7b-hf} TASK=${TASK:-svamp}
: "${DATA:?give the folder that holds ${TASK}_nl.json, ${TASK}_python_sdp.json and ${TASK}_test_set.json}"

# The published code picks its best checkpoint on the test set. Here it is picked on held-out training rows.
# The prompt is its own, and answers are judged by its rule, under which a number within 0.01 is right.
all=(--model "$MODEL" --test "$DATA/${TASK}_test_set.json" --max-prompt-length 512 --max-new-tokens 512
    --template cot --raw --paper-scoring --epochs 40 --batch-size 48 --lr 1e-5 --schedule linear --warmup 0.1 --weight-decay 0)

compare sft.py "$TASK-words" "${all[@]}" --train "$DATA/${TASK}_nl.json"
compare sft.py "$TASK-programs" "${all[@]}" --train "$DATA/${TASK}_python_sdp.json" --answer python
report --metric accuracy --baseline "$TASK-words"
