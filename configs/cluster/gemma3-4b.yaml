# Eight 80 GB GPUs: four train while four generate a step ahead. Not run on a GPU.
# The model is gated: accept its licence on the hub, and set HF_TOKEN.
#   rlhf train cluster/gemma3-4b --gpus 4
extends: cluster/7b-8gpu
output_dir: runs/gemma3-4b
model:
  name: google/gemma-3-4b-it
train:
  micro_batch_tokens: 16384 # its layers keep so much that `auto` would choose passes too short to fill a GPU
