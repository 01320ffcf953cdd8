"""The compose file as Compose resolves it, and the services that need a GPU. No Docker engine is needed."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from rlhf import cli
from rlhf.config import load_recipe
from rlhf.config.data import DataConfig
from rlhf.data.prompts import PromptTable
from rlhf.data.sources import TRAIN_SPLITS
from rlhf.rewards.scorer import applies
from tests.docker.stack import ROOT, TOKEN, Stack, free_ports
from tests.support.scoring import eventually


def resolve(**variables):
    resolved = Stack(None, **variables).compose("--profile=*", "config", "--format=json")
    assert resolved.stderr == ""
    return json.loads(resolved.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return resolve()


@contextmanager
def running(service, programs, folder):
    """The service on a free loopback port, from when its own health check passes."""
    [port] = map(str, free_ports(1))

    def local(words):
        return [word.replace("0.0.0.0", "127.0.0.1").replace("port=8000", f"port={port}") for word in words]

    variables = {name: value for name, value in service["environment"].items() if value}
    options = {"env": variables | {"PATH": str(programs)}, "cwd": folder}
    health = [word.replace("127.0.0.1:8000", f"127.0.0.1:{port}") for word in service["healthcheck"]["test"][1:]]
    assert port in health[-1]

    def is_healthy():
        assert process.poll() is None
        time.sleep(0.2)
        return subprocess.run(health, capture_output=True, **options).returncode == 0

    with subprocess.Popen(local(service["entrypoint"] + service["command"]), **options) as process:
        try:
            eventually(is_healthy, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_services_are_limited_and_reachable_only_from_this_machine(services):
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert service["logging"]["options"].keys() == {"max-size", "max-file"}
        if name in ("vllm", "trainer", "trainer-cpu"):
            assert service["profiles"] and "ports" not in service
        elif service.get("network_mode") != "none":
            assert service["environment"]["REWARD_SERVER_TOKEN"] == TOKEN
            assert service["healthcheck"]["test"] and service["deploy"]["resources"]["limits"]["memory"]


def test_each_image_is_built_by_one_service_which_its_users_wait_for(services):
    def needed(name):
        return {name}.union(*map(needed, services[name].get("depends_on", ())))

    builders = {name: service["image"] for name, service in services.items() if "build" in service}
    assert len(set(builders.values())) == len(builders)
    assert all((ROOT / services[name]["build"]["dockerfile"]).is_file() for name in builders)
    for name in services.keys() - {"vllm"}:
        assert services[name]["image"] in map(builders.get, needed(name))


def test_vllm_is_guarded_and_leaves_memory_for_nccl(services):
    vllm = services["vllm"]
    assert {"--gpu-memory-utilization=0.9", "--max-model-len=-1", "--middleware=rlhf_guard.Guard"} <= {*vllm["command"]}
    assert vllm["environment"]["VLLM_API_KEY"] == services["trainer"]["environment"]["VLLM_API_KEY"] == TOKEN
    mounts = {volume["target"]: Path(volume["source"]) for volume in vllm["volumes"]}
    assert (mounts[vllm["environment"]["PYTHONPATH"]] / "rlhf_guard.py").is_file()


def test_the_gpu_image_keeps_the_servers_vllm_and_nccl(services):
    """Only uv reads the base image's UV_OVERRIDE, which holds NCCL at the servers' version."""
    dockerfile = (ROOT / "docker/trainer.Dockerfile").read_text()
    [version] = re.findall(r"^ARG VLLM_VERSION=(.+)", dockerfile, re.MULTILINE)
    assert services["vllm"]["image"] == f"vllm/vllm-openai:v{version}"
    assert f'"vllm=={version}"' in (ROOT / "setup.py").read_text()
    assert set(re.findall(r"(\S+) pip install( --system)?", dockerfile)) == {("uv", " --system")}


def test_the_cpu_trainer_needs_no_gpu_and_no_vllm(services):
    trainer = services["trainer-cpu"]
    options = cli._parse(trainer["entrypoint"][1:])
    recipe = load_recipe(options.recipe, options.overrides)
    assert (recipe.rollout.engine, recipe.rollout.urls) == ("local", [])
    assert {httpx.URL(url).host for entry in recipe.rewards for url in entry.url} == trainer["depends_on"].keys()
    assert "deploy" not in trainer


def test_the_trainers_recipe_points_at_its_services(services):
    program, *arguments = services["trainer"]["entrypoint"]
    options = cli._parse(arguments)
    [gpus] = services["trainer"]["deploy"]["resources"]["reservations"]["devices"]
    assert program == "rlhf" and options.gpus == len(gpus["device_ids"])  # the supervisor passes `docker stop` on
    recipe = load_recipe(options.recipe, options.overrides)
    urls = [httpx.URL(url) for url in (*recipe.rollout.urls, *(url for entry in recipe.rewards for url in entry.url))]
    assert {url.host for url in urls} == services["trainer"]["depends_on"].keys() - {"trainer-image"}
    for url in urls:
        assert f"--port={url.port}" in services[url.host]["entrypoint"] + services[url.host]["command"]
    for entry in recipe.rewards:
        assert f"--verifiers={entry.verifier}" in services[httpx.URL(entry.url[0]).host]["command"]
    assert recipe.model.name == services["vllm"]["command"][0]
    prompt = PromptTable(recipe.data.train[0], DataConfig(), TRAIN_SPLITS, True).prompt(0, None)
    assert [entry.verifier for entry in recipe.rewards if applies(entry, prompt)] == ["math"]


@pytest.mark.slow
def test_the_reward_model_service_runs_and_scores(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForSequenceClassification, PreTrainedTokenizerFast

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForSequenceClassification(LlamaConfig(vocab_size=4, num_labels=1, pad_token_id=0, **sizes)).save_pretrained(
        tmp_path
    )
    core = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>").save_pretrained(tmp_path)
    with running(resolve(REWARD_MODEL=str(tmp_path))["reward-model"], Path(sys.executable).parent, tmp_path) as url:
        route, body = f"{url}/v1/verifiers/reward_model/score", {"items": [{"prompt": "a", "response": "b"}]}
        reply = httpx.post(route, json=body, auth=("", TOKEN), timeout=60, trust_env=False)
        assert reply.json()["results"][0]["status"] == "ok"
