#!/usr/bin/env bash
# Any of the scripts on several nodes. Submit it from the checkout, with an --out that every node can see:
#
#     sbatch examples/slurm.sh promptkd.py --teacher T --student S --train rows.jsonl --parallel fsdp --out runs/big
#
# Ten minutes before the time limit the run saves and stops. Submitting the same line again resumes it, and so does
# Slurm's own requeue after a pre-emption.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
# torchrun passes on only the signals that it is told to, and by default kills the ranks 30 seconds later.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570  # torch 2.11 ignores this: there, a save must fit in the 30 seconds.
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu \
    --rdzv-backend c10d --rdzv-endpoint "${nodes[0]}:29500" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 \
    "$@"
