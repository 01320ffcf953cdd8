# The quick start's questions with a calculator at hand. The model's chat template must show tools.
extends: quickstart
output_dir: runs/calculator
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  system_prompt: Use the calculator, then give the answer.
algorithm:
  invalid_tool_call_advantage: -1.0
rollout:
  max_new_tokens: 96
  environment:
    tools: [rlhf.tools:calculator]
    max_turns: 3
