#!/bin/bash
# cluster/32b-4node under Slurm: three nodes train, and the last serves vLLM. Not run on a cluster.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
generator=${nodes[3]}
hostfile=hostfile.$SLURM_JOB_ID
printf '%s slots=8\n' "${nodes[@]:0:3}" >"$hostfile"

for server in 0 1; do
  srun --nodes=1 --ntasks=1 --nodelist="$generator" --overlap \
    env VLLM_SERVER_DEV_MODE=1 CUDA_VISIBLE_DEVICES="$(seq -s, $((4 * server)) $((4 * server + 3)))" \
    vllm serve Qwen/Qwen3-32B --port $((8000 + server)) --tensor-parallel-size 4 --max-model-len 36864 \
    --logprobs-mode processed_logprobs --weight-transfer-config '{"backend": "nccl"}' &
done
for port in 8000 8001; do
  curl --fail --silent --retry 120 --retry-delay 10 --retry-all-errors "http://$generator:$port/health"
done

trainers=()
for rank in 0 1 2; do
  srun --nodes=1 --ntasks=1 --nodelist="${nodes[rank]}" \
    deepspeed --hostfile "$hostfile" --no_ssh --node_rank $rank --master_addr "${nodes[0]}" \
    --module rlhf.train cluster/32b-4node \
    "rollout.urls=['http://$generator:8000', 'http://$generator:8001']" &
  trainers+=($!)
done
wait "${trainers[@]}"
