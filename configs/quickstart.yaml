# Sums of 1..20 and products of 2..12. A fifth of the unordered operand pairs is held out.
# The model learns to give its answer within 12 tokens, not arithmetic.
extends: base
output_dir: runs/quickstart
data:
  train: ${here}/arithmetic/train.jsonl
  eval: ${here}/arithmetic/eval.jsonl
  system_prompt: Be brief.
algorithm:
  name: dr_grpo
rollout:
  samples_per_prompt: 4
  max_new_tokens: 12
optimizer:
  lr: 5.0e-6
train:
  steps: 16
