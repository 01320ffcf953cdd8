# What the shipped recipes share. It runs on a laptop; `${here}` is this file's folder.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
rewards:
  - verifier: math
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 256
train:
  steps: 100
