# DAPO on the quick start's task. Clipping acts only from a step's second update.
extends: quickstart
output_dir: runs/dapo
algorithm:
  name: dapo
train:
  updates_per_step: 2
