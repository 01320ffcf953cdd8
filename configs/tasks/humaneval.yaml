# HumanEval: `prompt`, `test` and `entry_point`. A model that trains on a benchmark can no longer be measured by it.
#   rlhf train tasks/humaneval data.train=HumanEval.jsonl.gz
extends: base
output_dir: runs/humaneval
data:
  train: openai/openai_humaneval
  prompt_template: |-
    Complete this function. Reply with all of it in one Python code block.

    ```python
    {{ prompt | trim }}
    ```
rewards:
  - verifier: code
rollout:
  max_new_tokens: 512
