# REINFORCE++ with a group baseline on the quick start's task.
extends: quickstart
output_dir: runs/reinforce_plus_plus_baseline
algorithm:
  name: reinforce_plus_plus_baseline
  kl_coef: 0.01
  kl_estimator: k2
