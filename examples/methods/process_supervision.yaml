# DeepSeekMath's process supervision (arXiv:2402.03300, section 4.1.3): a token's advantage is the sum of the normalized
# rewards of the steps that end at it or after it. Here a step is an equation, and a function checks it.
extends: quickstart
output_dir: runs/process-supervision
data:
  system_prompt: Write the calculation as an equation, and then the answer.
rewards:
  - verifier: math
  - function: ${here}/equations.py:equations
algorithm:
  name: grpo
  credit: process
rollout:
  max_new_tokens: 32
