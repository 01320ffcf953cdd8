# One 80 GB GPU, which the trainer and vLLM take turns to use. Not run on a GPU.
#   rlhf train cluster/1.5b-1gpu
extends: tasks/gsm8k
output_dir: runs/1.5b
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  eval: {path: openai/gsm8k, subset: main}
  max_prompt_tokens: 1024
algorithm:
  name: dr_grpo
rollout:
  engine: vllm
  prompts_per_step: 64
  max_new_tokens: 1024
  vllm:
    args: [--max-model-len=2048]
train:
  steps: 200
eval:
  every: 50
