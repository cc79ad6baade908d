#!/usr/bin/env bash
# A trial of PromptKD that a CPU can run: gpt2 into distilgpt2 on Dolly, tested in domain and on Super-NI.
# The main measure is sampled ROUGE-L on Super-NI. Nothing is tuned on the test sets.
#
#     LAUNCH=python TRAIN=dolly/train.jsonl TEST=dolly/dev.jsonl SUPER_NI=sinst/11_/valid.jsonl \
#         bash examples/recipes/trial.sh
#
# Data: two parts of Databricks' Dolly (databricks/databricks-dolly-15k on the Hub), and MiniLLM/sinst, as JSON lines.
# STEPS sets how long each method trains, and leaves the teacher and the warm-up as they are.
# If the teacher leads the warmed-up student by under 2 points on dev, give TEACHER=openai-community/gpt2-medium.
SEEDS=${SEEDS:-1 2}  # With 0, the methods would begin on the very rows of the warm-up.
source "$(dirname "$0")/shared.sh"
: "${TRAIN:?give the training rows}" "${TEST:?give the test rows}" "${SUPER_NI:?give the Super-NI rows}"

mkdir -p "$rows/test"
gzip -cdf "$TRAIN" | sed -n '1,100p' > "$rows/validation.jsonl"
gzip -cdf "$TRAIN" | sed '1,100d' > "$rows/train.jsonl"
gzip -cdf "$TEST" | sed -n '1,300p' > "$rows/test/dolly.jsonl"
gzip -cdf "$SUPER_NI" | python -c "import random, sys; rows = sys.stdin.buffer.readlines()
sys.stdout.buffer.writelines(random.Random(0).sample(rows, min(500, len(rows))))" > "$rows/test/super-ni.jsonl"

tested=(--test "$rows/test" --max-prompt-length 128 --max-new-tokens 64)
all=("${tested[@]}" --train "$rows/train.jsonl" --dev "$rows/validation.jsonl" --batch-size 8 --temperature 1)
train sft.py teacher "${all[@]}" --model "${TEACHER:-openai-community/gpt2}" --steps 400 --lr 1e-4 --eval-every 200
train sft.py warm-up "${all[@]}" --model "${STUDENT:-distilbert/distilgpt2}" --steps 150 --lr 1e-4

each=("${all[@]}" --steps "${STEPS:-200}" --lr 5e-5 --schedule constant --warmup 0 --eval-every 50 --best-metric rougeL)
pair=("${each[@]}" --teacher "$OUT/teacher/best" --student "$OUT/warm-up/best")
compare sft.py sft "${each[@]}" --model "$OUT/warm-up/best"
compare kd.py on-policy "${pair[@]}" --loss reverse_kl --on-policy 1 --no-baselines
compare promptkd.py promptkd "${pair[@]}" --prompt-lr 3e-4 --teacher-dropout

greedy=()
for run in "${compared[@]}"; do
    name=.greedy/$(basename "$run")
    $LAUNCH "$root/sft.py" --out "$OUT/$name" --model "$run/best" "${tested[@]}" "${overrides[@]}" --steps 0
    greedy+=("$OUT/$name")
done
report "$OUT/warm-up" "$OUT/teacher" --reference teacher --baseline on-policy --metric rougeL length
echo "Greedy, with a row for each seed:"
python "$root/examples/report.py" "${greedy[@]}" --baseline on-policy --metric rougeL length
