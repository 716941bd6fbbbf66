#!/bin/bash
# Data nodes for a trainer.sbatch job, one for each array task. They may come and go at any time,
# so they suit a pre-emptible partition. Submit this again to add more.
#
#   sbatch --dependency=after:$job launch/pool.sbatch $job [LAUNCHER FLAGS]
#
#SBATCH --job-name=rpcloader --time=12:00:00 --requeue --open-mode=append --nodes=1 --ntasks=1
# How many data nodes, and the resources of each:
#SBATCH --partition=cpu --array=1-8 --cpus-per-task=16 --mem=32G
set -euo pipefail

job=${1:-}
if [[ ! $job =~ ^[0-9]+$ ]]; then
    echo "Give the trainer's job id: sbatch pool.sbatch JOB_ID [LAUNCHER FLAGS]" >&2
    exit 2
fi
shift

# A task may leave the queue after training has ended. If squeue fails, --idle-exit ends it.
unset "${!SQUEUE_@}" # A user's own defaults, such as SQUEUE_PARTITION, could hide the trainer.
if queued=$(squeue --all --noheader --user="$UID" --format=%A) && ! grep -qx "$job" <<<"$queued"
then
    echo "Job $job is not in the queue, so there is no trainer to serve." >&2
    exit 0
fi

folder=${RPCLOADER_ANNOUNCE_ROOT:-$HOME/.cache/rpcloader}/$SLURM_CLUSTER_NAME-$job
trap 'rmdir -- "$folder" 2>/dev/null || true' EXIT # Only the last one out finds it empty.
trap '' USR1

"${RPCLOADER_PYTHON:-python}" -m rpcloader.launch \
    --host 0.0.0.0 --port 0 --announce "$folder" --idle-exit 600 "$@" &
launcher=$!

# Some versions of SLURM signal only this shell. The launcher bears a second TERM.
trap 'kill -TERM "$launcher" 2>/dev/null || true' TERM
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" || true; done # A signal ends a wait.
wait "$launcher"
