# GRPO on the quick start's task.
extends: quickstart
output_dir: runs/grpo
algorithm:
  name: grpo
