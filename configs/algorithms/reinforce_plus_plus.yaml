# REINFORCE++ on the quick start's task, with the KL penalty in the reward.
extends: quickstart
output_dir: runs/reinforce_plus_plus
algorithm:
  name: reinforce_plus_plus
  kl_coef: 0.01
