# docker compose -f docker/compose.yaml up -d --wait            the reward services that need no model
# docker compose -f docker/compose.yaml run --rm trainer        those, vLLM and a training run, on two GPUs
# docker compose -f docker/compose.yaml run --rm trainer-cpu    those and a training run, without a GPU
# docker compose -p rlhf down                                   stops every service, but no trainer that `run` started
name: rlhf

x-token: &token
  REWARD_SERVER_TOKEN: ${REWARD_SERVER_TOKEN:?export a secret, or write it in docker/.env}

x-logging: &logging
  driver: json-file
  options: {max-size: 10m, max-file: "3"}

# A container that runs once, and must succeed before a service starts.
x-step: &step
  pull_policy: never
  entrypoint: ["true"]
  network_mode: none
  healthcheck: {disable: true}
  logging: *logging

x-succeeded: &succeeded {condition: service_completed_successfully}

x-reward: &reward
  image: &reward-image ${REWARD_IMAGE:-rlhf-reward-server}
  pull_policy: never
  depends_on: {reward-image: *succeeded}
  entrypoint: [reward-server, --host=0.0.0.0, --port=8000]
  environment: *token
  logging: *logging
  init: true
  restart: unless-stopped
  stop_grace_period: 40s  # the server takes up to 30 s to answer what it has accepted
  read_only: true
  tmpfs: ["/tmp:size=512m,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck: &health
    test:
      - CMD
      - python3
      - -c
      - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:8000/health")
    interval: 5s
    timeout: 5s
    start_period: 60s
  # Each command sets --workers to match `cpus`: by default the server counts the host's cores.
  deploy:
    resources:
      limits: {cpus: "2", memory: 3g, pids: 256}

x-vllm-key: &vllm-key
  VLLM_API_KEY: ${VLLM_API_KEY:-${REWARD_SERVER_TOKEN:-}}

x-volumes:
  - &models models:/root/.cache/huggingface
  - &data ${DATA:-../data}:/work/data:ro
  - &runs ${RUNS:-../runs}:/work/runs  # at one path in the trainer and in vLLM, for rollout.weight_sync=folder

x-trainer: &trainer
  pull_policy: never
  environment:
    <<: [*token, *vllm-key]
    HF_TOKEN:
  logging: *logging
  init: true
  stop_grace_period: 10m  # to write a checkpoint
  volumes: [*models, *data, *runs]
  depends_on: &rewards-are-ready
    math: {condition: service_healthy}
    code: {condition: service_healthy}
    instructions: {condition: service_healthy}

services:
  # These two build the images that several services share.
  reward-image:
    <<: *step
    image: *reward-image
    build:
      context: ..
      dockerfile: docker/reward-server.Dockerfile
      args: {PACKAGES: "${REWARD_PACKAGES:-}"}

  trainer-image:
    <<: *step
    profiles: [gpu, reward-model]
    image: &trainer-image rlhf-trainer
    build: {context: .., dockerfile: docker/trainer.Dockerfile}

  # Compose prints the name of a step that fails. A variable with `:?` would be required for every other service too.
  check-that-JUDGE_URL-and-JUDGE_MODEL-are-set:
    <<: *step
    profiles: [judge]
    image: *reward-image
    depends_on: {reward-image: *succeeded}
    entrypoint: [test, "${JUDGE_URL:+1}${JUDGE_MODEL:+1}", "=", "11"]

  check-that-REWARD_MODEL-is-set:
    <<: *step
    profiles: [reward-model]
    image: *trainer-image
    depends_on: {trainer-image: *succeeded}
    entrypoint: [test, "${REWARD_MODEL:+1}", "=", "1"]

  math:
    <<: *reward
    command: [--verifiers=math, --workers=2]
    ports: ["127.0.0.1:${MATH_PORT:-8101}:8000"]

  code:
    <<: *reward
    command: [--verifiers=code, --workers=2]
    ports: ["127.0.0.1:${CODE_PORT:-8102}:8000"]
    deploy:
      resources:
        limits: {cpus: "2", memory: 6g, pids: 512}  # each worker runs a program and its examiner, of 1 GB each

  instructions:
    <<: *reward
    command: [--verifiers=instructions, --workers=2]
    ports: ["127.0.0.1:${INSTRUCTIONS_PORT:-8103}:8000"]

  format:
    <<: *reward
    command: [--verifiers=format, --workers=2]
    ports: ["127.0.0.1:${FORMAT_PORT:-8104}:8000"]

  reward-model:
    <<: *reward
    profiles: [reward-model]
    image: *trainer-image  # it needs torch
    depends_on: {check-that-REWARD_MODEL-is-set: *succeeded}
    command: [--verifiers=reward_model, "--option=reward_model.model=${REWARD_MODEL:-}"]
    ports: ["127.0.0.1:${REWARD_MODEL_PORT:-8105}:8000"]
    environment:
      <<: *token
      HF_TOKEN:
    read_only: false
    volumes: ["reward-models:/root/.cache/huggingface"]
    healthcheck: {<<: *health, start_period: 20m}
    deploy:
      resources:
        limits: {memory: "${REWARD_MODEL_MEMORY:-32g}"}
        reservations:
          devices: [{driver: nvidia, device_ids: ["${REWARD_MODEL_GPU:-2}"], capabilities: [gpu]}]

  judge:
    <<: *reward
    profiles: [judge]
    depends_on: {check-that-JUDGE_URL-and-JUDGE_MODEL-are-set: *succeeded}
    command: [--verifiers=judge, "--option=judge.url=$${env:JUDGE_URL}", "--option=judge.model=${JUDGE_MODEL:-}"]
    ports: ["127.0.0.1:${JUDGE_PORT:-8106}:8000"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    environment:
      <<: *token
      JUDGE_URL: ${JUDGE_URL:-}  # not an argument, as it may hold a password
      REWARD_JUDGE_API_KEY:

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.35.0
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8000
      - --middleware=rlhf_guard.Guard  # vLLM's own check of the key leaves the routes for weights open
      - --dtype=bfloat16
      - --gpu-memory-utilization=0.9  # NCCL and the buckets of weights need the rest
      - --max-model-len=-1  # the model's whole context, or as much of it as the cache holds
      - --generation-config=vllm
      - --logprobs-mode=processed_logprobs
      - '--weight-transfer-config={"backend": "nccl"}'
    environment:
      <<: *vllm-key
      PYTHONPATH: /opt/rlhf-plugin
      VLLM_SERVER_DEV_MODE: "1"
      HF_TOKEN:
    logging: *logging
    ipc: host
    volumes: [*models, *data, *runs, "../rlhf/samplers/vllm/plugin:/opt/rlhf-plugin:ro"]
    healthcheck: {<<: *health, start_period: 20m}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${VLLM_GPU:-1}"], capabilities: [gpu]}]

  trainer:
    <<: *trainer
    profiles: [gpu]
    image: *trainer-image
    entrypoint:
      - rlhf
      - train
      - ${RECIPE:-compose}
      - --gpus=1  # as many as its device_ids
      - model.name=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    ipc: host
    depends_on:
      <<: *rewards-are-ready
      vllm: {condition: service_healthy}
      trainer-image: *succeeded
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${TRAINER_GPU:-0}"], capabilities: [gpu]}]

  trainer-cpu:
    <<: *trainer
    profiles: [cpu]
    image: rlhf-trainer-cpu
    build:
      context: ..
      dockerfile: docker/trainer-cpu.Dockerfile
      args: {TORCH_INDEX_URL: "${TORCH_INDEX_URL:-}"}
    entrypoint:
      - rlhf
      - train
      - ${RECIPE:-compose}
      - --gpus=1  # one rank, on the CPU
      - model.name=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - rollout.engine=local
      - rollout.urls=[]

volumes:
  models:
  reward-models:
