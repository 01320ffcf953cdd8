# MBPP: `test_list`, and `prompt` (sanitized) or `text` (full).
#   rlhf train tasks/mbpp data.train=sanitized-mbpp.json
extends: base
output_dir: runs/mbpp
data:
  train: google-research-datasets/mbpp
  # One test names the function. Showing them all would pay for a table of their answers.
  prompt_template: |-
    {{ prompt | default(text, true) }}
    Reply with one Python code block. It must pass tests like this one:
    {{ test_list[0] }}
rewards:
  - verifier: code
rollout:
  max_new_tokens: 512
