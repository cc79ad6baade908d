#!/usr/bin/env bash
# A summariser with half its decoder (DistilBART; Shleifer and Rush, arXiv 2010.13002), fine-tuned and distilled.
#
#     DATA=xsum bash examples/recipes/distilbart.sh
#
# Data: train.jsonl and test.jsonl of XSum (EdinburghNLP/xsum on the Hub), with the fields document and summary.
# Unlike the paper, we train the encoder too, match no hidden states, and decode greedily.
source "$(dirname "$0")/shared.sh"
TEACHER=${TEACHER:-facebook/bart-large-xsum}
: "${DATA:?give the folder that holds train.jsonl and test.jsonl}"

[[ -d $rows/student ]] || python "$root/examples/cut.py" --teacher "$TEACHER" --layers "${LAYERS:-6}" --out "$rows/student"

all=(--train "$DATA/train.jsonl" --test "$DATA/test.jsonl" --template '{document}' --target '{summary}'
    --max-prompt-length 1024 --max-new-tokens 64 --temperature 0
    --epochs 6 --batch-size 32 --lr 3e-4 --schedule linear --warmup 500)
pair=("${all[@]}" --teacher "$TEACHER" --student "$rows/student")

compare seq2seq_ft.py fine-tuned "${all[@]}" --model "$rows/student"
compare kd.py kd "${pair[@]}" --kd-temperature 2 --kd-ratio 0.941  # the paper's 0.8 T² KL + 0.2 CE, scaled to sum to 1
compare kd.py seqkd "${pair[@]}" --seqkd
report --baseline fine-tuned
