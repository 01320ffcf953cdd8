# Four nodes of eight 80 GB GPUs, which train and generate apart. Not run on a GPU.
# Three nodes train. The fourth, here named `generator`, runs two vLLM servers on four GPUs each.
# docs/scaling.md has the launcher lines. output_dir must be on a file system that the training nodes share.
extends: tasks/math
output_dir: runs/32b
model:
  name: Qwen/Qwen3-32B
data:
  eval: HuggingFaceH4/MATH-500
  max_prompt_tokens: 2048
algorithm:
  name: dapo
rollout:
  engine: vllm
  urls: ["http://generator:8000", "http://generator:8001"]
  prompts_per_step: 64
  max_new_tokens: 32768
  max_staleness: 1
train:
  steps: 400
  updates_per_step: 4
  sequence_parallel: 4
  micro_batch_tokens: 36864
  checkpoint_every: 10
eval:
  every: 50
  samples_per_prompt: 1
