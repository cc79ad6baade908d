#!/usr/bin/env bash
# CPM-2's generation and ranking (Zhang et al., arXiv 2106.10715): summaries on LCSTS, with the whole model and with a
# prompt alone, and ranking on Sogou-Log. docs/recipes.md has the flags of its other tasks.
#
# Data: both sets are in the CUGE benchmark (cuge.baai.ac.cn). Save them as lcsts/train.jsonl, lcsts/dev.jsonl,
# sogou-log/train.jsonl and sogou-log/dev.jsonl. The dev files are scored, and best/ is picked on held-out rows.
# Model: CPM-2's own weights are not in transformers' format, so mT5 stands in. The rates are for 11 billion weights.
#
#     DATA=data bash examples/recipes/cpm2.sh --parallel fsdp --activation-checkpointing
source "$(dirname "$0")/shared.sh"
MODEL=${MODEL:-google/mt5-xxl}
: "${DATA:?give the folder that holds lcsts/ and sogou-log/}"

for split in train dev; do
    python "$root/examples/prepare.py" sogou-log "$DATA/sogou-log/$split.jsonl" --out "$rows/sogou-$split.jsonl"
done

# The published scripts train on the first half of both sets.
all=(--model "$MODEL" --train-limit 0.5 --schedule constant --weight-decay 0.01)
summaries=("${all[@]}" --train "$DATA/lcsts/train.jsonl" --test "$DATA/lcsts/dev.jsonl" --template '{text}'
    --target '{summary}' --max-new-tokens 256 --loss-mean sample --metrics rouge1 rouge2 --batch-size 128 --eval-every 100)

compare seq2seq_ft.py lcsts-full "${summaries[@]}" --lr 3e-6 --epochs 10
compare seq2seq_ft.py lcsts-prompt "${summaries[@]}" --lr 0.1 --epochs 20 --tune prompt --tune-size 100
report --metric rouge1 rouge2 rougeL --baseline lcsts-full

# The published token is 相关. The score here is that of "yes"; see --relevant-token, which must be one token.
compare rank_ft.py sogou-log "${all[@]}" --train "$rows/sogou-train.jsonl" --test "$rows/sogou-dev.jsonl" \
    --template '查询：{query}标题：{document}' --batch-size 256 --lr 5e-6 --epochs 10 --eval-every 200 --eval-limit 0.2
report --metric pair_accuracy
