# Four nodes of eight 80 GB GPUs. On the first, four GPUs generate; the other 28 train. Not run on a GPU.
# output_dir must be on a file system that all nodes share. docs/scaling.md has the launcher lines.
extends: cluster/7b-8gpu
output_dir: runs/32b
model:
  name: Qwen/Qwen3-32B
algorithm:
  name: dapo
rollout:
  prompts_per_step: 64
  max_new_tokens: 32768
  vllm:
    tensor_parallel: 4
    args: [--max-model-len=40960]
train:
  updates_per_step: 4
  sequence_parallel: 4
  micro_batch_tokens: 40960
  checkpoint_every: 10
