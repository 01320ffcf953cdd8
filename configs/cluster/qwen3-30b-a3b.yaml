# Two nodes of eight 80 GB GPUs, which the trainer and vLLM take turns to use. Not run on a GPU.
# A node needs 500 GB of host memory while its ranks load the experts. A checkpoint takes 366 GB.
#   rlhf train cluster/qwen3-30b-a3b --gpus 8 --nodes 2 --node-rank 0 --master-addr node1
extends: cluster/7b-8gpu
output_dir: runs/qwen3-30b-a3b
model:
  name: Qwen/Qwen3-30B-A3B
data:
  chat_template_kwargs: {enable_thinking: false} # its thinking would not fit rollout.max_new_tokens
rollout:
  max_staleness: 0
  vllm:
    gpus: null
    tensor_parallel: 2
train:
  micro_batch_tokens: 16384 # every pass gathers all experts, so fewer passes with recomputed layers are faster
  keep_checkpoints: 1
