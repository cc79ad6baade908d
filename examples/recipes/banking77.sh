#!/usr/bin/env bash
# A student of under a third of its teacher's size, from five labelled questions for each intent. A CPU can run it.
#
#     DATA=task-specific-datasets/banking_data bash examples/recipes/banking77.sh
#
# Data: git clone https://github.com/PolyAI-LDN/task-specific-datasets (Banking77; Casanueva et al., 2020).
# Any train.csv and test.csv with the columns text and category will do. Nothing is tuned on the test rows.
# With STEPS=100 SEEDS="0 1 2", it goes on to compare four methods from one student, for so many steps each.
source "$(dirname "$0")/shared.sh"
TEACHER=${TEACHER:-HuggingFaceTB/SmolLM2-135M}
: "${DATA:?give the folder that holds train.csv and test.csv}"

# Of each intent's rows, five keep their labels and one is a dev row. The rest lose their labels.
[[ -f $rows/unlabelled.csv ]] || python - "$DATA/train.csv" "$rows" <<'PYTHON'
import collections, csv, pathlib, random, sys

rows = list(csv.DictReader(open(sys.argv[1], encoding="utf-8-sig", newline="")))
random.Random(0).shuffle(rows)
parts = {"labelled": [["text", "category"]], "dev": [["text", "category"]], "unlabelled": [["text"]]}
counts = collections.Counter()
for row in rows:
    count = counts[row["category"]] = counts[row["category"]] + 1
    part = parts["labelled" if count <= 5 else "dev" if count == 6 else "unlabelled"]
    part.append([row[name] for name in part[0]])
pathlib.Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
for name, part in parts.items():
    with open(f"{sys.argv[2]}/{name}.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(part)
PYTHON

tested=(--test "$DATA/test.csv" --columns prompt=text output=category)
all=("${tested[@]}" --dev "$rows/dev.csv" --lr 3e-4)
labelled=("${all[@]}" --train "$rows/labelled.csv" --no-baselines --save-every 0)

train sft.py teacher "${labelled[@]}" --model "$TEACHER" --epochs 4
[[ -d $rows/student ]] || python "$root/examples/cut.py" --teacher "$OUT/teacher/best" --layers "${LAYERS:-4}" --out "$rows/student"

# The baseline is the student, fine-tuned on the same labels at its best rate on dev.
for lr in 3e-4 1e-3 3e-3; do
    train sft.py ".rates/$lr" "${labelled[@]}" --model "$rows/student" --epochs 8 --lr "$lr"
done
best=$(python -c "import json, sys
print(max(sys.argv[1:], key=lambda run: json.load(open(f'{run}/results.json'))['dev']['accuracy']))" "$OUT"/.rates/*)
ln -sfn ".rates/$(basename "$best")" "$OUT/fine-tuned"

train kd.py distilled "${all[@]}" --teacher "$OUT/teacher/best" --student "$OUT/fine-tuned/best" --seqkd \
    --train "$rows/labelled.csv" "$rows/unlabelled.csv"
report "$OUT"/{teacher,fine-tuned,distilled} --baseline teacher --reference teacher --metric accuracy macro_f1

[[ -n ${STEPS:-} ]] || exit 0

# method SCRIPT NAME FLAGS...: trained on the prompts that the teacher has answered. sft.py tests it without the teacher.
method() {
    for seed in $SEEDS; do
        train "$1" ".methods/$2-seed$seed" "${@:3}" --train "$OUT/distilled/seqkd.jsonl" --seed "$seed" \
            --steps "$STEPS" --lr 3e-4 --eval-every 0 --save-every 0 --no-baselines
        train sft.py "$2-seed$seed" --model "$OUT/.methods/$2-seed$seed/final" --seed "$seed" "${tested[@]}"
        compared+=("$OUT/$2-seed$seed")
    done
}
pair=(--teacher "$OUT/teacher/best" --student "$OUT/fine-tuned/best")
method sft.py seqkd --model "$OUT/fine-tuned/best"
method kd.py kd "${pair[@]}"
method kd.py on-policy "${pair[@]}" --loss reverse_kl --on-policy 1
method promptkd.py promptkd "${pair[@]}"
report --baseline seqkd
