# GRPO against Dr. GRPO on 2 cores. `make comparison` runs it with each algorithm.name and three seeds.
extends: quickstart
output_dir: runs/comparison
algorithm:
  log_kl: true
rollout:
  max_new_tokens: 32
eval:
  every: 8
  samples_per_prompt: 2
train:
  keep_checkpoints: 1
