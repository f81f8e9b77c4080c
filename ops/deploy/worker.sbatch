#!/usr/bin/env bash
# One worker, until the queue is empty. Usage: sbatch [--nodes N] [--gpus-per-node N] worker.sbatch STAGES
# Where nodes cannot reach the hub, submit the job with model.store_weights=true.
# To run a model's code the nodes need bubblewrap and user namespaces: see `srun rollq doctor`.
#SBATCH --job-name=rollq
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
# Ten minutes before the limit, to finish an update and write a checkpoint.
#SBATCH --signal=TERM@600
set -euo pipefail

: "${ROLLQ_REDIS_URL:?export it before sbatch}" "${ROLLQ_STORE:?export it before sbatch}"
# Else each node would open a database in the shared home folder, where SQLite's locks are unsafe.
: "${MLFLOW_TRACKING_URI:?export the address of an MLflow server before sbatch}"
# On the node's own disk, as a home folder is usually shared.
export ROLLQ_CACHE="${ROLLQ_CACHE:-${TMPDIR:-/tmp}}"

# srun does not inherit the CPUs in Slurm 22.05. One worker's exit must not end the others.
launch=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0)
options=(--stages "${1:-generate,reward,logprob,update}" --exit-when-idle)
if [ "${1:-}" = update ]; then
    options+=(--ranks "$SLURM_GPUS_ON_NODE")
    if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
        options+=(--nodes "$SLURM_JOB_NUM_NODES" --leader "$(hostname):$((20000 + SLURM_JOB_ID % 10000))")
        # shellcheck disable=SC2016  # Each task has its own.
        exec "${launch[@]}" bash -c 'exec rollq worker start "$@" --node "$SLURM_NODEID"' - "${options[@]}"
    fi
fi
exec "${launch[@]}" rollq worker start "${options[@]}"
