# For the `trainer` service of docker/compose.yaml: these hosts are its other services.
# A row's `data_source` picks its verifier. For a file without that column:
#   data.train='{path: data/train.jsonl, data_source: code}'
extends: base
output_dir: runs/compose
data:
  train: {path: "${here}/arithmetic/train.jsonl", data_source: math}
rewards:
  - {verifier: math, url: "http://math:8000", data_sources: ["*math*", "*gsm8k", "aime*"]}
  - {verifier: code, url: "http://code:8000", data_sources: [code, apps, taco, codecontests]}
  - {verifier: instructions, url: "http://instructions:8000", data_sources: [instructions, "*ifeval"]}
rollout:
  engine: vllm
  urls: ["http://vllm:8000"]
