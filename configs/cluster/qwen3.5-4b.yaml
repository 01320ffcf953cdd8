# Eight 80 GB GPUs: four train while four generate a step ahead. Not run on a GPU.
# Install flash-linear-attention and causal-conv1d, or the recurrent layers run in plain PyTorch, which is far slower.
#   rlhf train cluster/qwen3.5-4b --gpus 4
extends: cluster/7b-8gpu
output_dir: runs/qwen3.5-4b
model:
  name: Qwen/Qwen3.5-4B
data:
  chat_template_kwargs: {enable_thinking: false} # its thinking would not fit rollout.max_new_tokens
train:
  micro_batch_tokens: 16384 # its layers keep so much that `auto` would choose passes too short to fill a GPU
