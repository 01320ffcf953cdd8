seed: 0
output_dir: run
model:
  name: model
  dtype: float32
  lora: null
  unlisted: false
data:
  train: rows.jsonl
  eval: null
  prompt_key: prompt
  answer_key: completion|response
  prompt_template: null
  system_prompt: null
  chat_template_kwargs: {}
  chat_template: null
  shuffle: true
  max_tokens: null
  min_reward: null
algorithm:
  name: dpo
  train_on: assistant
  loss: sigmoid
  beta: 0.1
  label_smoothing: 0.0
  sft_coef: 0.0
  reference_model: null
  center_coef: 0.0
  router_balance_coef: 0.0
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
train:
  micro_batch_tokens: 4096
  zero_stage: 3
  sequence_parallel: 1
  activation_checkpointing: null
  compile: null
  offload: none
  checkpoint_every: 50
  keep_checkpoints: 2
  steps: 2
  epochs: null
  batch_size: 3
eval:
  every: null
trackers: []
