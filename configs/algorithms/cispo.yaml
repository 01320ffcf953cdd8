# CISPO on the quick start's task. Clipping acts only from a step's second update.
extends: quickstart
output_dir: runs/cispo
algorithm:
  name: cispo
train:
  updates_per_step: 2
