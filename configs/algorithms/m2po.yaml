# M2PO on the quick start's task. The ratio is taken to the sampler, so the band also covers stale samples.
extends: quickstart
output_dir: runs/m2po
algorithm:
  name: m2po
  sampler_correction: in_ratio
train:
  updates_per_step: 2
