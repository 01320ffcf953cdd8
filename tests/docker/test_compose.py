"""No Docker engine is needed: Compose resolves its file, and the commands run as plain processes."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from rlhf import cli
from rlhf.config import load_recipe
from rlhf.config.data import DataConfig
from rlhf.data.sources import TRAIN_SPLITS
from rlhf.data.table import Table
from rlhf.rewards.scorer import applies
from tests.rewards.rig import eventually

ROOT = Path(__file__).parents[2]
RIGHT_ANSWERS = {
    "math": {"response": r"\boxed{\frac{1}{2}}", "reference": "0.5"},
    "code": {"response": "```python\nprint(input())\n```", "reference": {"inputs": ["a"], "outputs": ["a"]}},
    "instructions": {"response": "Hi", "reference": {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}},
    "format": {"response": "<think>a</think><answer>b</answer>"},
}


def resolve(**variables):
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not on PATH")
    command = [program, "--file", ROOT / "docker/compose.yaml", "--profile", "*", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "REWARD_SERVER_TOKEN": "secret"} | variables
    resolved = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (resolved.returncode, resolved.stderr) == (0, "")
    return json.loads(resolved.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return resolve()


@contextmanager
def running(service, programs, folder):
    """The service on a free loopback port, from when its own health check passes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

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


def score(url, name, item, token="secret"):
    headers = {"Authorization": f"Bearer {token}"}
    route = f"{url}/v1/verifiers/{name}/score"
    return httpx.post(route, json={"items": [item]}, headers=headers, timeout=60, trust_env=False)


def check_default_services(services, programs, folder):
    assert {name for name, service in services.items() if "profiles" not in service} == RIGHT_ANSWERS.keys()
    for name, item in RIGHT_ANSWERS.items():
        with running(services[name], programs, folder) as url:
            assert score(url, name, item).json()["results"][0]["reward"] == 1
            assert score(url, name, item, token="wrong").status_code == 401


def test_each_default_service_runs_and_scores(services, tmp_path):
    check_default_services(services, Path(sys.executable).parent, tmp_path)


def test_services_are_limited_and_reachable_only_from_this_machine(services):
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert "build" not in service or (ROOT / service["build"]["dockerfile"]).is_file()
        if name in ("vllm", "trainer"):
            assert service["profiles"] == ["gpu"] and "ports" not in service
        else:
            assert service["healthcheck"]["test"] and service["deploy"]["resources"]["limits"]["memory"]


def test_the_trainers_recipe_points_at_its_services(services):
    program, *arguments = services["trainer"]["entrypoint"]
    options = cli._parse(arguments)
    [gpus] = services["trainer"]["deploy"]["resources"]["reservations"]["devices"]
    assert program == "rlhf" and options.gpus == len(gpus["device_ids"])  # the front passes `docker stop` on
    recipe = load_recipe(options.recipe, options.overrides)
    urls = [httpx.URL(url) for url in (*recipe.rollout.urls, *(url for entry in recipe.rewards for url in entry.url))]
    assert {url.host for url in urls} == services["trainer"]["depends_on"].keys()
    for url in urls:
        assert f"--port={url.port}" in services[url.host]["entrypoint"] + services[url.host]["command"]
    for entry in recipe.rewards:
        assert f"--verifiers={entry.verifier}" in services[httpx.URL(entry.url[0]).host]["command"]
    assert recipe.model.name == services["vllm"]["command"][0]
    prompt = Table(recipe.data.train[0], DataConfig(), TRAIN_SPLITS, True).prompt(0, None)
    assert [entry.verifier for entry in recipe.rewards if applies(entry, prompt)] == ["math"]


class Grader(BaseHTTPRequestHandler):
    """Stands in for the judge's language model."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        choice = {"message": {"content": "Score: 7"}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    do_GET = do_POST


def install_reward_image(folder):
    """Follows the Dockerfile's first stage, on the files that .dockerignore lets through."""
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    text = (ROOT / "docker/reward-server.Dockerfile").read_text().replace("\\\n", "").replace("/opt/", f"{folder}/")
    work, programs = folder / "src", folder / "venv/bin"
    work.mkdir()
    environment = os.environ | {"PATH": f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for instruction, _, rest in (line.partition(" ") for line in text.split("\nFROM ")[1].splitlines()):
        if instruction == "COPY":
            *sources, target = shlex.split(rest)
            assert set(sources) <= set(allowed)
            for source in sources:
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, work / target)
        elif instruction == "RUN":
            subprocess.run(rest, shell=True, check=True, cwd=work, env=environment)
    shutil.rmtree(work)
    return programs


@pytest.mark.slow
def test_the_reward_images_install_steps_give_working_services_without_torch(services, tmp_path):
    programs = install_reward_image(tmp_path)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    check_default_services(services, programs, tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as grader:
        threading.Thread(target=grader.serve_forever, daemon=True).start()
        judge = resolve(JUDGE_URL=f"http://127.0.0.1:{grader.server_port}/v1", JUDGE_MODEL="m")["judge"]
        with running(judge, programs, tmp_path) as url:
            assert score(url, "judge", {"response": "Hi"}).json()["results"][0]["reward"] == 0.7
        grader.shutdown()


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
        assert score(url, "reward_model", {"prompt": "a", "response": "b"}).json()["results"][0]["status"] == "ok"
