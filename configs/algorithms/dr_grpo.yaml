# Dr. GRPO on the quick start's task.
extends: quickstart
output_dir: runs/dr_grpo
algorithm:
  name: dr_grpo
