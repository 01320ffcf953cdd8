# Credit for each turn: a token's advantage is the whitened sum of the rewards of its own turn and the later ones.
extends: quickstart
output_dir: runs/turn-credit
rewards: []
algorithm:
  name: reinforce_plus_plus
  credit: process
rollout:
  max_new_tokens: 48
  environment: {factory: "${here}/../guessing.py:Guessing", max_turns: 4}
