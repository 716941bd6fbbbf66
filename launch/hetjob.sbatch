#!/bin/bash
# A trainer and its data nodes in one job, which ends with the trainer and has its exit code.
# Edit the resources, activate your Python environment, and give the training command:
#
#   sbatch launch/hetjob.sbatch python train.py --epochs 90
#
#SBATCH --job-name=train --time=12:00:00 --requeue --open-mode=append
# The trainer's resources:
#SBATCH --partition=gpu --nodes=1 --ntasks-per-node=1 --gres=gpu:1 --cpus-per-task=4 --mem=32G
#SBATCH hetjob
# The data nodes' resources:
#SBATCH --partition=cpu --nodes=4 --ntasks-per-node=1 --cpus-per-task=32 --mem=64G
set -euo pipefail

if (($# == 0)); then
    echo "Give the training command: sbatch hetjob.sbatch python train.py" >&2
    exit 2
fi

# A requeued job keeps its id, and must not find the nodes of its last run.
run=$SLURM_CLUSTER_NAME-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}
folder=${RPCLOADER_ANNOUNCE_ROOT:-$HOME/.cache/rpcloader}/$run
export RPCLOADER_WORKERS=@$folder
# Before the trainer first looks, because NFS remembers for a minute that a name was missing.
mkdir -p -- "$folder"
# srun would take one part's --mem together with the other's --mem-per-cpu, and refuse the two.
# Without them, each step has all of its part's memory.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU
# A job that was submitted from an `srun --pty` shell inherits that shell's binding to other CPUs.
unset "${!SLURM_CPU_BIND@}"

# With --kill-on-bad-exit=0 and --wait=0, the other launchers go on when one dies. Without
# --ntasks, SLURM 24.11 takes the trainer's count. env tells each launcher its part's memory.
# srun does not inherit --cpus-per-task. SLURM_PROCID restarts at 0 in each srun, and HOSTNAME may be
# the batch node's, so each launcher picks a free port and announces it with the system's host name.
srun --het-group=1 --cpus-per-task="${SLURM_CPUS_PER_TASK_HET_GROUP_1:?set --cpus-per-task}" \
    --ntasks="$SLURM_JOB_NUM_NODES_HET_GROUP_1" --job-name=rpcloader --kill-on-bad-exit=0 --wait=0 \
    env SLURM_MEM_PER_NODE="${SLURM_MEM_PER_NODE_HET_GROUP_1:-}" \
    SLURM_MEM_PER_CPU="${SLURM_MEM_PER_CPU_HET_GROUP_1:-}" \
    "${RPCLOADER_PYTHON:-python}" -m rpcloader.launch --host 0.0.0.0 --port 0 --announce "$folder" &
launchers=$!

stop_launchers() {
    # A launcher that outlived the folder would make it again. SLURM ends any that this misses.
    # TERM sent to srun itself would kill the launchers at once, so scancel sends it.
    scancel --quiet --signal=TERM "$SLURM_JOB_ID_HET_GROUP_1" || echo "SLURM ends the launchers" >&2
    for _ in {1..30}; do
        kill -0 "$launchers" 2>/dev/null || break
        sleep 0.1
    done
    rm -rf -- "$folder" || true # A failure here would replace the trainer's exit code.
}
trap stop_launchers EXIT

srun --het-group=0 --cpus-per-task="${SLURM_CPUS_PER_TASK_HET_GROUP_0:?set --cpus-per-task}" \
    --kill-on-bad-exit=1 "$@" &
trainer=$!

# --signal=B:USR1 reaches only this shell. SLURM sends TERM to the trainer itself, and our exit
# would cut short its time for a checkpoint.
trap 'kill -USR1 "$trainer" || true' USR1
trap true TERM
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done # A signal ends a wait.
wait "$trainer"
