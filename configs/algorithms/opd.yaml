# On-policy distillation from a larger model with the same tokenizer. Rewards are only logged.
extends: quickstart
output_dir: runs/opd
algorithm:
  name: opd
  teachers:
    larger: HuggingFaceTB/SmolLM2-360M-Instruct
