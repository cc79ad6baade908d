# What every recipe starts with. See docs/recipes.md.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
OUT=${OUT:-runs/$(basename "$0" .sh)}
LAUNCH=${LAUNCH:-torchrun --standalone --nproc_per_node $(python -c "import torch; print(torch.cuda.device_count() or 1)")}
SEEDS=${SEEDS:-0}
overrides=("$@")
rows=$OUT/.data  # for prepared rows; hidden, so that $OUT/* is the runs alone

# train SCRIPT NAME FLAGS...: a run in $OUT/NAME. The recipe's own arguments come last, and so win.
# A run that was interrupted resumes, and one that is finished says so and returns.
train() {
    $LAUNCH "$root/$1" --out "$OUT/$2" "${@:3}" "${overrides[@]}"
}

# compare SCRIPT NAME FLAGS...: a row of the table, trained once for each of $SEEDS.
compared=()
compare() {
    for seed in $SEEDS; do
        local name=$2
        [[ $seed == "${SEEDS%% *}" ]] || name+=-seed$seed
        train "$1" "$name" --seed "$seed" "${@:3}"
        compared+=("$OUT/$name")
    done
}

# report FLAGS...: the table of what was compared since the last one. More runs may come before the flags.
report() {
    python "$root/examples/report.py" "${compared[@]}" "$@"
    compared=()
}
