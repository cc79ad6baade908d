#!/usr/bin/env bash
# PromptKD's table for a 120M GPT-2 under a 1.5B teacher (Kim, Jang and Yang, arXiv 2402.12842), with its baselines.
#
# Data: MiniLLM's files. For each NAME of dolly, self-inst, Vicuna, sinst and uinst:
#     hf download MiniLLM/NAME --repo-type dataset --local-dir data/NAME
#
#     DATA=data bash examples/recipes/promptkd.sh
source "$(dirname "$0")/shared.sh"
TEACHER=${TEACHER:-openai-community/gpt2-xl} STUDENT=${STUDENT:-openai-community/gpt2}
: "${DATA:?give the folder that holds dolly/, self-inst/, Vicuna/, sinst/ and uinst/}"

# The first 1,000 rows are for validation. The test sets are all called valid.jsonl, so they get names of their own.
mkdir -p "$rows/test"
head -n 1000 "$DATA/dolly/raw.jsonl" > "$rows/validation.jsonl"
tail -n +1001 "$DATA/dolly/raw.jsonl" > "$rows/train.jsonl"
for set in dolly self-inst Vicuna sinst/11_ uinst/11_; do
    head -n 10000 "$DATA/$set/valid.jsonl" > "$rows/test/${set%/*}.jsonl"
done

# exact_match is the published one, which deletes all punctuation.
all=(--train "$rows/train.jsonl" --dev "$rows/validation.jsonl" --test "$rows/test"
    --max-prompt-length 256 --max-new-tokens 256 --temperature 1 --eval-seeds 10 20 30 40 50 --paper-scoring)
supervised=("${all[@]}" --batch-size 32 --schedule cosine --lr 5e-4 --epochs 20)
on_policy=("${all[@]}" --batch-size 256 --schedule constant --warmup 100 --lr 5e-5 --epochs 20
    --teacher "$OUT/teacher/best" --student "$OUT/warm-up/final")

train sft.py teacher "${supervised[@]}" --model "$TEACHER" --lr 5e-5 --epochs 10
train sft.py warm-up "${supervised[@]}" --model "$STUDENT" --epochs 3

compare sft.py sft "${supervised[@]}" --model "$STUDENT"
compare kd.py kd "${supervised[@]}" --teacher "$OUT/teacher/best" --student "$STUDENT" --kd-ratio 0.5
# The published scripts keep the KL term on in SeqKD. Drop --kd-ratio for Kim and Rush's method.
compare kd.py seqkd "${supervised[@]}" --teacher "$OUT/teacher/best" --student "$STUDENT" --seqkd --kd-ratio 0.5
# The table's GKD is reverse KL on the student's samples alone. GKD's own default is --loss jsd --on-policy 0.5.
compare kd.py gkd "${on_policy[@]}" --loss reverse_kl --on-policy 1
# MiniLLM stops at 5,000 updates. Its loss on plain text is left out; --plain-text adds it.
compare examples/forks/minillm.py minillm "${on_policy[@]}" --batch-size 64 --lr 5e-6 --steps 5000 --eval-every 100
compare promptkd.py promptkd "${on_policy[@]}" --teacher-dropout --exposure-bias
report "$OUT/teacher" --reference teacher --baseline sft
