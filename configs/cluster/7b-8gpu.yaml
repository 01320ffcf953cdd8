# Eight 80 GB GPUs: four train while four generate a step ahead. Not run on a GPU.
#   deepspeed --include localhost:0,1,2,3 --module rlhf.train cluster/7b-8gpu
extends: cluster/1.5b-1gpu
output_dir: runs/7b
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  train: {path: DigitalLearningGmbH/MATH-lighteval, subset: default, answer_key: solution}
  eval: {path: HuggingFaceH4/MATH-500, subset: null}
  prompt_key: problem
rollout:
  prompts_per_step: 128
  max_new_tokens: 4096
  max_staleness: 1
  vllm:
    gpus: [4, 5, 6, 7]
    args: [--max-model-len=8192]
train:
  steps: 400
