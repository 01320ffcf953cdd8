# GRPO against Dr. GRPO on 2 cores. `make comparison` runs it with each algorithm.name and three seeds.
extends: quickstart
output_dir: runs/comparison
algorithm:
  log_kl: true
rollout:
  max_new_tokens: 32
eval:
  every: 5
  samples_per_prompt: 1
train:
  steps: 10
  keep_checkpoints: 1
