# Eight 80 GB GPUs, which the trainer and vLLM take turns to use. Not run on a GPU. A checkpoint takes 251 GB.
# The published weights are MXFP4, so the first command widens them.
#   rlhf export openai/gpt-oss-20b gpt-oss-20b-bf16
#   rlhf train cluster/gpt-oss-20b --gpus 8
extends: cluster/7b-8gpu
output_dir: runs/gpt-oss-20b
model:
  name: gpt-oss-20b-bf16
data:
  chat_template_kwargs: {reasoning_effort: low}
rollout:
  max_staleness: 0
  vllm:
    gpus: null
    tensor_parallel: 2
train:
  micro_batch_tokens: 16384 # every pass gathers all experts, so fewer passes with recomputed layers are faster
  keep_checkpoints: 1
