# GSPO on the quick start's task. Clipping acts only from a step's second update.
extends: quickstart
output_dir: runs/gspo
algorithm:
  name: gspo
train:
  updates_per_step: 2
