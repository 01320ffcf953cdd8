seed: 0
output_dir: run
trackers: []
model:
  name: model
  dtype: float32
  lora: null
  unlisted: false
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
data:
  train:
  - path: prompts.jsonl
    weight:
      '1': 3.0
      '4': 1.0
  - path: others.jsonl
    weight: 2.0
    max_new_tokens: 4
  eval: prompts.jsonl
  prompt_key: prompt
  answer_key: answer
  prompt_template: null
  system_prompt: null
  chat_template_kwargs: {}
  chat_template: null
  shuffle: true
  max_prompt_tokens: null
  sampling: informative
rewards:
- verifier: null
  url: null
  function: reward.py:low_words
  name: null
  weight: 1.0
  data_sources: []
  options: {}
  timeout: 100.0
  concurrency: 16
  process: false
  fallback_for: null
algorithm:
  name: grpo
  plugin: null
  options: {}
  credit: outcome
  norm_mean: group
  norm_std: group
  whiten_advantages: false
  reduction: sequence_mean
  token_budget: null
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  sapo_tau_pos: 1.0
  sapo_tau_neg: 1.05
  m2po_budget: 0.04
  kl_coef: 0.0
  kl_target: null
  kl_horizon: 10000
  kl_estimator: k3
  kl_in_reward: false
  log_kl: false
  reference_model: null
  entropy_coef: 0.0
  router_balance_coef: 0.0
  sampler_correction: tis
  sampler_clip_low: 0.0
  sampler_clip_high: 2.0
  seq_logprob_error_threshold: null
  force_on_policy_ratio: true
  overlong_filtering: false
  overlong_buffer: 0
  overlong_penalty: 1.0
  dynamic_sampling: false
  dynamic_sampling_max_rounds: 10
  invalid_tool_call_advantage: null
  malformed_thinking_advantage: null
  advantage_clip_low: null
  advantage_clip_high: null
  gamma: 1.0
  gae_lambda: 1.0
  value_clip: 0.2
  critic_warmup_steps: 0
  critic_model: null
  critic_lr: null
  teachers: {}
  teacher_key: data_source
  default_teacher: null
rollout:
  engine: auto
  urls: []
  replay_path: null
  prompts_per_step: 3
  samples_per_prompt: 4
  max_new_tokens: 6
  temperature: 1.0
  stop: []
  max_staleness: 0
  weight_sync: auto
  local_batch_size: auto
  vllm:
    servers: null
    tensor_parallel: 1
    gpus: null
    program: vllm
    args: []
    start_timeout: 1200.0
    timeout: 300.0
  environment: null
train:
  micro_batch_tokens: auto
  zero_stage: auto
  sequence_parallel: 1
  activation_checkpointing: null
  compile: null
  deterministic: true
  offload: none
  checkpoint_every: 50
  keep_checkpoints: 2
  keep_best: false
  fork_from: parent
  steps: 2
  epochs: null
  updates_per_step: 1
  passes_per_step: 1
eval:
  every: null
  samples_per_prompt: 1
  max_new_tokens: null
  temperature: null
  top_p: 1.0
  top_k: null
  metric: null
  endpoint: null
  endpoint_concurrency: 16
  load_weights: false
log:
  rollouts: all
  responses_to:
  - tensorboard
# Defaults that were filled in above. Each follows the keys that it came from, unless it is changed.
derived:
  algorithm.norm_mean: group
  algorithm.norm_std: group
  algorithm.whiten_advantages: false
  algorithm.reduction: sequence_mean
  algorithm.clip_low: 0.2
  algorithm.clip_high: 0.2
  algorithm.kl_in_reward: false
  algorithm.force_on_policy_ratio: true
  algorithm.overlong_buffer: 0
  algorithm.dynamic_sampling: false
