# SAPO on the quick start's task. Its gate acts only from a step's second update.
extends: quickstart
output_dir: runs/sapo
algorithm:
  name: sapo
train:
  updates_per_step: 2
