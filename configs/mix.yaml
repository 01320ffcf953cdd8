# Math, code with a tool, and instructions in one run, each with its own length. The mix moves from math to code.
# The rows are few, and only show the layout: rlhf train mix data.train.1.path=code.jsonl
extends: base
output_dir: runs/mix
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train:
    - path: ${here}/arithmetic/train.jsonl
      data_source: math
      weight: {1: 6, 60: 1}
      max_new_tokens: 64
    - path: ${here}/mix/code.jsonl
      data_source: code
      weight: {1: 1, 60: 4}
      max_new_tokens: 384
      system_prompt: Try your function with the tool, then reply with one Python code block.
      environment:
        tools: [rlhf.tools:python]
        max_turns: 3
        max_reply_tokens: 128
    - path: ${here}/mix/instructions.jsonl
      data_source: instructions
      weight: 1
      max_new_tokens: 160
rewards:
  - {verifier: math, data_sources: [math]}
  - {verifier: code, data_sources: [code]}
  - {verifier: instructions, data_sources: [instructions]}
