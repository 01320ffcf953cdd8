# Four nodes of eight 80 GB GPUs, which the trainer and vLLM take turns to use. Not run on a GPU.
#   rlhf train cluster/32b-4node --gpus 8 --nodes 4 --node-rank 0 --master-addr node1
# Generating takes most of a step, so all 32 GPUs do it. output_dir must be on a file system that the nodes share,
# with 790 GB free and room for the logs: a checkpoint takes 393 GB, and the old one goes only once the new is whole.
extends: tasks/math
output_dir: runs/32b
model:
  name: Qwen/Qwen3-32B
data:
  # Competition problems. This model solves nearly all of MATH, and dynamic sampling discards a group that is all right.
  # If dynamic_sampling/rounds nears its limit of 10, these have become too easy as well.
  train:
    path: open-r1/DAPO-Math-17k-Processed
    subset: en
    answer_key: solution
    prompt_template: |-
      {{ prompt }}
      Reason step by step, and put the final answer in \boxed{}.
  eval: HuggingFaceH4/aime_2024
  max_prompt_tokens: 2048
algorithm:
  name: dapo
rollout:
  engine: vllm
  prompts_per_step: 64
  max_new_tokens: 32768
  vllm:
    tensor_parallel: 4
    args: [--max-model-len=36864]
train:
  steps: 400
  updates_per_step: 4
  sequence_parallel: 4
  micro_batch_tokens: 36864 # holds the longest sample
  checkpoint_every: 10
  keep_checkpoints: 1 # each further one takes 393 GB, and is something to fall back on if the newest is damaged
eval:
  every: 50
  samples_per_prompt: 16 # there are only 30 problems
