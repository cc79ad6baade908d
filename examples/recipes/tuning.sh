#!/usr/bin/env bash
# The tuning modes on Super-NaturalInstructions, after He (arXiv 2411.16775).
#
# The study searches rates from 1e-5 to 1e-3 and sizes from 8 to 512. Its model, schedule and epochs are below. The
# batch, and each mode's size and rate, are our choice of one point in that search. We validate once an epoch, where it
# does so eight times a run.
#
# Data: git clone https://github.com/allenai/natural-instructions. To pick best/ on unseen tasks as the study does,
# move 50 names from splits/default/train_tasks.txt into a dev_tasks.txt beside it.
#
#     DATA=natural-instructions bash examples/recipes/tuning.sh --parallel fsdp
source "$(dirname "$0")/shared.sh"
MODEL=${MODEL:-google/t5-xl-lm-adapt}
: "${DATA:?give the folder that holds tasks/ and splits/}"

python "$root/examples/prepare.py" super-ni "$DATA/tasks" --splits "$DATA/splits/default" --positives 0 \
    --tokenizer "$MODEL" --out "$rows"

# exact_match is the benchmark's own, which deletes all punctuation.
all=(--model "$MODEL" --train "$rows/train.jsonl" --test "$rows/unseen.jsonl" "$rows/seen.jsonl" --answer-list references
    --max-prompt-length 1024 --max-new-tokens 128 --batch-size 16 --micro-batch-size 2 --epochs 4 --paper-scoring)
[[ ! -f $rows/dev.jsonl ]] || all+=(--dev "$rows/dev.jsonl")
efficient=("${all[@]}" --schedule linear --warmup 0.03)

compare seq2seq_ft.py full "${all[@]}" --schedule constant --lr 1e-5
compare seq2seq_ft.py lora "${efficient[@]}" --tune lora --tune-size 512 --lr 1e-4
compare seq2seq_ft.py adapter "${efficient[@]}" --tune adapter --tune-size 256 --lr 1e-4
compare seq2seq_ft.py parallel-adapter "${efficient[@]}" --tune parallel-adapter --lr 1e-4
compare seq2seq_ft.py prefix "${efficient[@]}" --tune prefix --tune-size 32 --tune-bottleneck 512 --lr 1e-4
compare seq2seq_ft.py prompt "${efficient[@]}" --tune prompt --tune-size 32 --lr 1e-3
for mode in compacter ia3 bitfit; do
    compare seq2seq_ft.py "$mode" "${efficient[@]}" --tune "$mode" --lr 1e-3
done
report --baseline full
