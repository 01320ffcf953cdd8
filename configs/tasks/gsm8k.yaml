# GSM8K: `question`, and a worked `answer` that ends in `#### 72`.
#   rlhf train tasks/gsm8k data.train=train.jsonl data.eval=test.jsonl
extends: base
output_dir: runs/gsm8k
data:
  train: {path: openai/gsm8k, subset: main}
  prompt_template: |-
    {{ question }}
    Reason step by step, and put the final answer in \boxed{}.
rewards:
  - verifier: math
rollout:
  max_new_tokens: 512
