#!/bin/bash
# Trains on every node of a Slurm job, through as many time limits and preemptions as it takes:
#   sbatch --nodes=2 --time=4:00:00 examples/slurm.sbatch RECIPE [key=value ...] [--gpus N]
# Not run on a cluster. The 600 seconds before the limit must hold a step's time/train and one checkpoint.
#SBATCH --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --signal=TERM@600 --requeue --open-mode=append
set -uo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# The early signal goes to the tasks alone. This shell gets one when the job is cancelled, which ends it for good, or
# preempted, when Slurm requeues it. Either way the shell has to outlast the checkpoint.
ending=no
trap 'ending=yes' TERM

srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --nodelist="$(IFS=,; echo "${nodes[*]}")" \
  --kill-on-bad-exit=0 --wait=120 \
  bash -c 'exec rlhf train --node-rank "$SLURM_PROCID" "$@"' rlhf \
  --gpus "$SLURM_GPUS_ON_NODE" --nodes "${#nodes[@]}" \
  --master-addr "${nodes[0]}" --master-port "${MASTER_PORT:-29500}" "$@"
status=$?

if [[ $status == 143 && $ending == no ]]; then # stopped by SIGTERM, with its steps saved
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
