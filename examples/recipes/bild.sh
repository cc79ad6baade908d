#!/usr/bin/env bash
# BiLD's table for Qwen1.5 4B into 0.5B (Li, Zhou and Song, arXiv 2406.13555): seven losses on thirteen tasks.
#
# Data: scripts/prepare_dataset.sh in github.com/fpcsong/BiLD downloads the tasks and words their prompts.
#
#     DATA=BiLD/benchmarking/datasets bash examples/recipes/bild.sh --parallel fsdp
source "$(dirname "$0")/shared.sh"
TEACHER=${TEACHER:-Qwen/Qwen1.5-4B} STUDENT=${STUDENT:-Qwen/Qwen1.5-0.5B}
: "${DATA:?give the folder that holds a folder for each task}"

mkdir -p "$rows"
awk 1 "$DATA"/*/eval/input_*.jsonl > "$rows/tasks.jsonl"  # Each row names its task.

# For the F1 of CB, MultiRC and ReCoRD, run report.py again with --metric f1.
# There is no dev set, so the last model is scored. The published limit of 1,024 tokens holds for each part alone.
all=(--train "$DATA"/*/train/input_*.jsonl --test "$rows/tasks.jsonl" --eval-every 0 --template '{instruction}{input}' --raw
    --max-prompt-length 1024 --max-new-tokens 1024 --temperature 0
    --batch-size 64 --micro-batch-size 2 --schedule cosine --betas 0.9 0.95 --weight-decay 1e-4)
supervised=("${all[@]}" --lr 1e-5 --epochs 3 --warmup 64 --loss-top-k 1024)
distilled=("${all[@]}" --lr 2e-5 --epochs 8 --warmup 128 --kd-temperature 3 --prompt-kl-weight 1
    --teacher "$OUT/teacher/final" --student "$STUDENT")

train sft.py teacher "${supervised[@]}" --model "$TEACHER"
compare sft.py sft "${supervised[@]}" --model "$STUDENT"
for loss in forward_kl reverse_kl topk_kl dkd nkd normkd bild; do
    compare kd.py "$loss" "${distilled[@]}" --loss "$loss"
done
report "$OUT/teacher" --reference teacher --metric accuracy --by task_name --baseline forward_kl
