# Eight 80 GB GPUs: four train while four generate a step ahead. Not run on a GPU.
#   rlhf train cluster/7b-8gpu --gpus 4
extends: tasks/math
output_dir: runs/7b
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  eval: HuggingFaceH4/MATH-500
  max_prompt_tokens: 2048
algorithm:
  name: dr_grpo
rollout:
  engine: vllm
  prompts_per_step: 128
  max_new_tokens: 4096
  max_staleness: 1
  vllm:
    gpus: [4, 5, 6, 7]
    args: [--max-model-len=6144]
train:
  steps: 400
eval:
  every: 50
