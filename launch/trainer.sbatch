#!/bin/bash
# The trainer of an elastic pool. It waits for data nodes for as long as its time limit allows.
# Edit the resources here and in pool.sbatch, activate your Python environment, and run:
#
#   job=$(sbatch --parsable launch/trainer.sbatch python train.py --epochs 90)
#   sbatch --dependency=after:$job launch/pool.sbatch $job
#
#SBATCH --job-name=train --time=12:00:00 --requeue --open-mode=append
# The trainer's resources:
#SBATCH --partition=gpu --nodes=1 --ntasks-per-node=1 --gres=gpu:1 --cpus-per-task=4 --mem=32G
set -euo pipefail

if (($# == 0)); then
    echo "Give the training command: sbatch trainer.sbatch python train.py" >&2
    exit 2
fi

# No restart count in the name: the pool outlives a requeue of this job.
folder=${RPCLOADER_ANNOUNCE_ROOT:-$HOME/.cache/rpcloader}/$SLURM_CLUSTER_NAME-$SLURM_JOB_ID
export RPCLOADER_WORKERS=@$folder
# Before the trainer first looks, because NFS remembers for a minute that a name was missing.
mkdir -p -- "$folder"
# A job that was submitted from inside another inherits these, and srun refuses the two together.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU
# A job that was submitted from an `srun --pty` shell inherits that shell's binding to other CPUs.
unset "${!SLURM_CPU_BIND@}"
export RPCLOADER_CONNECT_TIMEOUT=${RPCLOADER_CONNECT_TIMEOUT:-inf}
# This clears the entries of killed launchers. Live ones announce themselves again, which can
# make rm fail, and that must not replace the trainer's exit code.
trap 'rm -rf -- "$folder" || true' EXIT

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:?set --cpus-per-task}" --kill-on-bad-exit=1 "$@" &
trainer=$!

# --signal=B:USR1 reaches only this shell. SLURM sends TERM to the trainer itself, and our exit
# would cut short its time for a checkpoint.
trap 'kill -USR1 "$trainer" || true' USR1
trap true TERM
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done # A signal ends a wait.
wait "$trainer"
