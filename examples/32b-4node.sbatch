#!/bin/bash
# cluster/32b-4node under Slurm: three nodes train, and the last serves vLLM. Not run on a cluster.
# From the repository's root: sbatch examples/32b-4node.sbatch [key=value ...]
# The hour before the time limit must hold a step's time/train and one checkpoint.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
#SBATCH --signal=TERM@3600 --requeue --open-mode=append
set -euo pipefail
generator=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1)
plugin=$(python -c 'import rlhf; print(rlhf.__path__[0])')/rollout/vllm/plugin
VLLM_API_KEY=$(python -c 'import secrets; print(secrets.token_urlsafe())')
export VLLM_API_KEY

for server in 0 1; do
  srun --nodes=1 --ntasks=1 --nodelist="$generator" --overlap \
    env VLLM_SERVER_DEV_MODE=1 PYTHONPATH="$plugin" \
    CUDA_VISIBLE_DEVICES="$(seq -s, $((4 * server)) $((4 * server + 3)))" \
    vllm serve Qwen/Qwen3-32B --port $((8000 + server)) --middleware rlhf_guard.Guard \
    --tensor-parallel-size 4 --max-model-len 36864 --gpu-memory-utilization 0.9 \
    --logprobs-mode processed_logprobs --weight-transfer-config '{"backend": "nccl"}' &
done
for port in 8000 8001; do
  curl --fail --silent --retry 120 --retry-delay 10 --retry-all-errors "http://$generator:$port/health"
done

TRAIN_NODES=3 exec bash examples/slurm.sbatch cluster/32b-4node \
  "rollout.urls=['http://$generator:8000', 'http://$generator:8001']" "$@"
