# MATH, MATH-500 and AIME: `problem`, and an `answer` or else a `solution` that boxes it.
#   rlhf train tasks/math data.train=train.jsonl data.eval=math500.jsonl
extends: base
output_dir: runs/math
data:
  train: DigitalLearningGmbH/MATH-lighteval
  answer_key: answer|solution
  prompt_template: |-
    {{ problem }}
    Reason step by step, and put the final answer in \boxed{}.
rewards:
  - verifier: math
rollout:
  max_new_tokens: 1024
