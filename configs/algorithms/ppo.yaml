# PPO on the quick start's task, with a critic and the KL penalty in the reward.
extends: quickstart
output_dir: runs/ppo
algorithm:
  name: ppo
  kl_coef: 0.01
  critic_lr: 1.0e-5
  critic_warmup_steps: 2
train:
  updates_per_step: 2
