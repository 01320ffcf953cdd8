# docker compose -f docker/compose.yaml up -d --wait    the reward services that need no model
# docker compose -f docker/compose.yaml run trainer     those, vLLM and a training run, on two GPUs
name: rlhf

x-logging: &logging
  driver: json-file
  options: {max-size: 10m, max-file: "3"}

x-reward: &reward
  image: &reward-image ${REWARD_IMAGE:-rlhf-reward-server}
  pull_policy: never
  depends_on: [reward-image]
  entrypoint: [reward-server, --host=0.0.0.0, --port=8000]
  environment: &token
    REWARD_SERVER_TOKEN: ${REWARD_SERVER_TOKEN:?export a secret, or write it in docker/.env}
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

x-trainer-image: &trainer-image
  context: ..
  dockerfile: docker/trainer.Dockerfile

services:
  # Builds the image that the reward services share, and starts no container.
  reward-image:
    image: *reward-image
    build:
      context: ..
      dockerfile: docker/reward-server.Dockerfile
      args: {PACKAGES: "${REWARD_PACKAGES:-}"}
    pull_policy: never
    scale: 0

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
    image: rlhf-trainer
    depends_on: []
    build: *trainer-image  # it needs torch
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
    command: [--verifiers=judge, "--option=judge.url=${JUDGE_URL:-}", "--option=judge.model=${JUDGE_MODEL:-}"]
    ports: ["127.0.0.1:${JUDGE_PORT:-8106}:8000"]
    environment:
      <<: *token
      REWARD_JUDGE_API_KEY:

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.35.0
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8000
      - --dtype=bfloat16
      - --generation-config=vllm
      - --logprobs-mode=processed_logprobs
      - '--weight-transfer-config={"backend": "nccl"}'
    # No port is published: whoever reaches the routes for weights can replace the model.
    environment:
      VLLM_SERVER_DEV_MODE: "1"
      HF_TOKEN:
    ipc: host
    volumes: &model-volumes
      - models:/root/.cache/huggingface
      - ${DATA:-../data}:/work/data:ro
      - ${RUNS:-../runs}:/work/runs  # at one path in both containers, for rollout.weight_sync=folder
    healthcheck: {<<: *health, start_period: 20m}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${VLLM_GPU:-1}"], capabilities: [gpu]}]

  trainer:
    profiles: [gpu]
    build: *trainer-image
    entrypoint:
      - rlhf
      - train
      - ${RECIPE:-compose}
      - --gpus=1  # as many as its device_ids
      - model.name=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    environment:
      <<: *token
      HF_TOKEN:
    init: true
    ipc: host
    stop_grace_period: 10m  # to write a checkpoint
    volumes: *model-volumes
    depends_on:
      math: {condition: service_healthy}
      code: {condition: service_healthy}
      instructions: {condition: service_healthy}
      vllm: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${TRAINER_GPU:-0}"], capabilities: [gpu]}]

volumes:
  models:
  reward-models:
