# REINFORCE leave-one-out on the quick start's task.
extends: quickstart
output_dir: runs/rloo
algorithm:
  name: rloo
