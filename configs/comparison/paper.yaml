# The same pair at about the scale of the Dr. GRPO paper's comparison, for 8 GPUs. Not run.
#   python benchmarks/grpo_vs_dr_grpo.py comparison/paper --gpus 8
extends: tasks/math
output_dir: runs/comparison-paper
model:
  name: Qwen/Qwen2.5-Math-1.5B
data:
  eval: HuggingFaceH4/MATH-500
algorithm:
  log_kl: true
rollout:
  engine: vllm
  prompts_per_step: 128
  max_new_tokens: 3000
optimizer:
  betas: [0.9, 0.95]
train:
  steps: 300
  updates_per_step: 8
eval:
  every: 16
