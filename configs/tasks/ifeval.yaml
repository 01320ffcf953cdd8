# IFEval: `prompt`, `instruction_id_list` and `kwargs`. A model that trains on a benchmark can no longer be measured by it.
#   rlhf train tasks/ifeval data.train=input_data.jsonl
extends: base
output_dir: runs/ifeval
data:
  train: google/IFEval
rewards:
  - verifier: instructions
rollout:
  max_new_tokens: 1024
