"""A secret stays where the user put it: in no file, message, process argument or tracker."""

import ipaddress
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.parse import quote

import httpx
import psutil
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from tests.support.commands import run_command
from tests.support.runs import (
    PROGRAMS,
    ROOT,
    command,
    finish,
    free_port,
    launcher,
    live_settings,
    read_rows,
    start,
    write_recipe,
)

SECRET = "zq7plantedXv93"
NOWHERE = f"user:{SECRET}@127.0.0.1:{free_port()}"

# `$` is the secret.
PLACES = [
    "rewards.0.url=http://user:$@host:8000",
    "rewards.0.url=[http://a:1, 'https://$@b', 'https://$:@c']",
    "rewards.0.options.api_key=$",
    "rewards.0.options.judgeToken=$",
    "rewards.0.options.client_secret=two $ words",
    "rewards.0.options={db: {password: $}, keys: [{x-api-key: $}], api_keys: [$]}",
    "rewards.0.options.headers.Authorization=Bearer $",
    "rewards.0.options.headers=['X-Api-Key: $']",
    "rewards.0.options.url=https://host/v1?api-version=1&key=$",
    "rewards.0.options.database=postgresql://me:a/$@host/db",
    "rewards.0.options.url=https://host/rows?sv=1&X-Amz-Signature=$",
    "rewards.0.options={eval: {api_key: $}, teachers: {password: $}}",
    "rewards.0.options.dsn=host=db password=$",
    "rollout.urls=['http://user:$@[::1]:8000']",
    "rollout.vllm.args=[--api-key, $, $]",
    "rollout.vllm.args=[--hf-token=$]",
    "eval.endpoint=https://user:$@host/v1",
    "rollout.environment.openenv=wss://user:$@host",
    "data.train=https://user:$@host/rows.jsonl",
    "data.eval={near: 's3://user:$@bucket/rows.jsonl'}",
    "data.train={path: 'reasoning-gym:x', options: {access_token: $}}",
    "data.system_prompt=Ask http://user:$@host for help.",
    "model.name=https://user:$@host/model",
]
MISTAKES = [
    "rewards.0.url=htp://user:$@host",
    "rewards.0.url=user:$@host:8000",
    "rewards.0.url=http://user:a/$@host",
    "rewards.0.url=http://user:$@host:port",
    "rewards.0.url=http://host?token=$",
    "rewards=[{options: {api_key: $}}]",
    "rewards=[{verifier: math, url: 'http://u:$@h', options: {api_key: $}}]",
    "rewards={verifier: math, options: {api_key: $}}",
    "rewards.0.options=[{api_key: $}]",
    "rewards.0.options={api_key: $",
    "rewards.0.options.api_key=*$",
    "rewards.0.api_key=$",
    "rollout.urls=http://user:$@host",
    "rollout={engine: local, urls: ['http://user:$@host']}",
    "rollout.vllm.args=--api-key $",
    "rollout.vllm.args=[--otlp-traces-endpoint, 'http://user:$@host']",
    "eval.endpoint=ftp://user:$@host",
    "http://user:$@host",
    "--api-key=$",
    "--rewards.0.options.api_key=$",
]


def leaks(folder):
    return [str(path) for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("override", PLACES)
def test_check_masks_a_secret_and_what_it_prints_points_to_a_variable(override, tmp_path):
    status, output = run_command("check", "quickstart", override.replace("$", SECRET))
    assert status == 0 and SECRET not in output
    (tmp_path / "stored.yaml").write_text(output)
    for name in ("check", "train"):
        status, output = run_command(name, tmp_path / "stored.yaml")
        assert status == 2 and "${env:" in output and override.partition(".")[0] in output


@pytest.mark.parametrize("override", PLACES)
def test_a_variable_is_stored_as_written(override, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    key, _, text = override.replace("$", "PLACE").partition("=")
    value = yaml.safe_dump(yaml.safe_load(text), default_style='"', default_flow_style=True)
    status, output = run_command("check", "quickstart", f"{key}={value.replace('PLACE', '${env:MINE}')}")
    assert status == 0 and SECRET not in output and output.count("${env:MINE}") == override.count("$")
    (tmp_path / "stored.yaml").write_text(output)
    assert run_command("check", tmp_path / "stored.yaml") == (0, output)
    assert str(rlhf.load_recipe(tmp_path / "stored.yaml").model_dump()).count(SECRET) == override.count("$")
    monkeypatch.delenv("MINE")
    status, output = run_command("check", tmp_path / "stored.yaml")
    assert status == 2 and "MINE" in output


@pytest.mark.parametrize("override", MISTAKES)
def test_a_mistake_is_reported_without_its_secret(override):
    secret = f"only{MISTAKES.index(override)}here"  # so that no earlier test has made it known
    status, output = run_command("check", "quickstart", override.replace("$", secret))
    assert status == 2 and secret not in output


@pytest.mark.integration
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(st.characters(min_codepoint=33, max_codepoint=1000, categories="LNPS"), max_size=8))
def test_any_password_is_masked(tail):
    password = f"{SECRET}{tail}"
    options = {"password": password, "db": f"redis://:{password}@host/0"}
    rewards = [
        {"verifier": "math", "options": options},
        {"verifier": "math", "url": f"http://u:{quote(password, '')}@h"},
    ]
    status, output = run_command("check", "quickstart", f"rewards={yaml.safe_dump(rewards, default_flow_style=True)}")
    assert status == 0 and SECRET not in output and output.count("***") == 3


def test_what_only_looks_like_a_secret_stays(tmp_path):
    options = {
        "max_tokens": 9, "answer_key": "a", "eos_token": "</s>", "think_token": "<think>", "required_keys": ["a"],
        "token_level": "word", "monkey": "b", "api_key": None, "rule": "***", "template": '{"key": "{{ x }}"}',
        "url": "http://host:8000/@me?api-version=1", "target_key": "gold", "max_token": 4096, "yes_token": "Yes",
        "split_token": "####", "first_token": "[CLS]", "signature": "def f(x)", "judge_key": "EMPTY", "use_auth": False,
        "rubric": ["Uses key=value pairs"], "pattern": "token=(.+)",
    }  # fmt: skip
    data = {
        "train": "hf://datasets/me/set@main", "eval": {"secret": "rows.jsonl"}, "prompt_key": "question",
        "system_prompt": "See http://host:8000/help, or write to me@example.com. Use key=value.\n***",
    }  # fmt: skip
    typed = {"extends": "algorithms/opd", "data": data, "rewards": [{"verifier": "math", "options": options}]}
    status, output = run_command("check", write_recipe(tmp_path / "a.yaml", typed), "algorithm.teacher_key=topic")
    shown = yaml.safe_load(output)
    assert status == 0 and shown["rewards"][0]["options"] == options and shown["algorithm"]["teacher_key"] == "topic"
    assert all(shown["data"][key] == data[key] for key in ("train", "prompt_key", "system_prompt"))
    assert "rows.jsonl" in str(shown["data"]["eval"])
    (tmp_path / "stored.yaml").write_text(output)
    assert run_command("check", tmp_path / "stored.yaml") == (0, output)


@pytest.mark.parametrize(
    ("options", "word", "is_shown"),
    [
        ("{use_auth: false, needs_key: true}", "false-true", True),
        ("{api_key: EMPTY}", "EMPTY", True),
        ("{lookup_key: ordinary}", "ordinary", True),
        ("{url: 'http://alice@host'}", "alice", True),
        ("{url: 'http://bobby:zq7other@host'}", "bobby", True),
        ("{url: 'http://host?key=colour'}", "colour", True),
        ("{password: swordfish}", "swordfish", False),
        ("{api_key: letmein}", "letmein", False),
        ("{token: mytoken}", "mytoken", False),
        ("{lookup_key: zq7lookup}", "zq7lookup", False),
        ("{url: 'http://key:opensesame@host'}", "opensesame", False),
        ("{url: 'http://zq7token_for_a_user@host'}", "zq7token_for_a_user", False),
    ],
)
def test_other_text_loses_a_secret_and_keeps_ordinary_words(options, word, is_shown):
    status, output = run_command("check", "quickstart", f"rewards.0.options={options}", f"seed={word}")
    assert status == 2 and f"seed={word if is_shown else '***'}:" in output


def test_a_variable_takes_its_keys_type(monkeypatch):
    for name, value in {"LR": "3e-5", "NAME": "dapo", "N": "7", "PIN": "1234"}.items():
        monkeypatch.setenv(name, value)
    keys = {"optimizer.lr": "LR", "algorithm.name": "NAME", "rewards.0.options.n": "N", "rewards.0.options.key": "PIN"}
    recipe = rlhf.load_recipe("tasks/gsm8k", [f"{key}=${{env:{name}}}" for key, name in keys.items()])
    assert (recipe.optimizer.lr, recipe.algorithm.clip_high) == (3e-5, 0.28)
    assert recipe.rewards[0].options == {"n": 7, "key": "1234"}
    assert rlhf.load_recipe("quickstart", ["seed=${env:UNSET}", "seed=1"]).seed == 1


CHECKS_ITS_KEY = """
import os

def reward(completions, api_key, scale=1, **_):
    assert api_key == os.environ["EXPECTED"]
    return [scale * len(text) for text in completions]
"""


@pytest.mark.integration
def test_a_rotated_secret_is_the_same_run_and_another_variable_is_not(tiny, tmp_path, monkeypatch):
    (tmp_path / "keyed.py").write_text(CHECKS_ITS_KEY)
    options = {"api_key": "${env:EXPECTED}", "scale": "${env:SCALE}"}
    typed = live_settings(
        "${env:MODEL}", tmp_path, optimizer={"lr": "${env:LR}"}, train={"steps": 1},
        rewards=[{"function": f"{tmp_path / 'keyed.py'}:reward", "options": options}],
    )  # fmt: skip
    for name, value in {"EXPECTED": SECRET, "SCALE": "2", "LR": "0.01", "MODEL": str(tiny())}.items():
        monkeypatch.setenv(name, value)
    run = rlhf.train(typed)
    assert not leaks(run)
    for path in run.rglob("config.yaml"):
        assert yaml.safe_load(path.read_text())["optimizer"]["lr"] == "${env:LR}"

    monkeypatch.setenv("EXPECTED", f"{SECRET}-rotated")
    assert run_command("train", run / "config.yaml")[0] == 0
    assert run_command("train", run / "config.yaml", f"rewards.0.options.api_key={SECRET}-rotated")[0] == 0
    for name, value, key in (("LR", "0.02", "optimizer.lr"), ("SCALE", "3", "rewards")):
        with monkeypatch.context() as changed, pytest.raises(rlhf.InputError, match=key) as refusal:
            changed.setenv(name, value)
            rlhf.train(typed)
        assert SECRET not in str(refusal.value)
    monkeypatch.delenv("MODEL")
    assert run_command("export", run, tmp_path / "exported")[0] == 0
    assert not leaks(tmp_path)


def test_a_released_run_that_stored_its_secret_resumes_with_another(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-1", tmp_path / "copy"))
    for path in (tmp_path / "copy/run").rglob("config.yaml"):
        path.write_text(path.read_text().replace("options: {}", f"options: {{api_key: {SECRET}}}"))
    status, output = run_command("train", "run/config.yaml", "rewards.0.options.api_key=another-one", "train.steps=3")
    assert status == 0 and SECRET not in output and "another-one" not in output, output
    assert leaks(tmp_path) == [str(tmp_path / "copy/run/checkpoints/step-000002/config.yaml")]


@pytest.mark.parametrize(
    "overrides",
    [
        [f"rewards=[{{verifier: math, url: 'http://{NOWHERE}'}}]"],
        ["rollout.engine=vllm", f"rollout.urls=['http://{NOWHERE}']"],
        [f"rollout.environment.openenv=http://{NOWHERE}"],
        [f"rewards=[{{verifier: judge, options: {{url: 'http://{NOWHERE}', x-api-key: {SECRET}}}}}]"],
    ],
)
def test_a_service_that_fails_is_named_without_its_password(overrides, tiny, tmp_path):
    status, output = run_command(
        "train", write_recipe(tmp_path / "a.yaml", live_settings(tiny(), tmp_path)), *overrides
    )
    assert status in (1, 2) and SECRET not in output and not leaks(tmp_path)


@pytest.mark.integration
def test_vllm_gets_its_keys_in_variables(tiny, tmp_path):
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho "arguments: $*"\n[ "$HF_TOKEN" = "h$VLLM_API_KEY" ] && echo both keys\n')
    program.chmod(0o755)
    recipe = write_recipe(tmp_path / "a.yaml", live_settings(tiny(), tmp_path, rollout={"engine": "vllm"}))
    arguments = f"rollout.vllm.args=[--api-key, {SECRET}, --hf_token=h{SECRET}, --seed, '1']"
    status, output = run_command("train", recipe, f"rollout.vllm.program={program}", arguments)
    assert status == 1 and "both keys" in output and "--seed 1" in output
    assert SECRET not in output and not leaks(tmp_path)


@pytest.mark.vllm
def test_a_real_vllm_server_takes_the_key_shows_it_nowhere_and_listens_on_loopback(tiny, tmp_path):
    vllm = {"program": os.environ.get("RLHF_VLLM", "vllm"), "args": ["--api-key", "${env:MINE}"]}
    model = tiny(hidden_size=64, num_attention_heads=2, num_key_value_heads=2, head_dim=32)
    typed = live_settings(model, tmp_path, rollout={"engine": "vllm", "vllm": vllm}, train={"steps": 1})
    with (tmp_path / "console").open("w") as console:
        process = start(
            command("train", write_recipe(tmp_path / "a.yaml", typed)), env={"MINE": SECRET}, stdout=console
        )
        looks, addresses = watch(process, lambda: False)
    assert finish(process)[0] == 0, (tmp_path / "console").read_text()
    assert SECRET not in str(looks) and not leaks(tmp_path) and is_loopback(addresses), addresses


@contextmanager
def reward_server(*arguments, token):
    port = free_port()
    words = [PROGRAMS / "reward-server", "--workers=1", f"--port={port}", *arguments]
    with subprocess.Popen(words, env=os.environ | {"REWARD_SERVER_TOKEN": token}) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()


def watch(process, until):
    """The arguments of the family's processes at each look, and the addresses on which any of them listened."""
    looks, addresses = [], set()
    while process.poll() is None and not until():
        look = {}
        with suppress(psutil.Error):
            top = psutil.Process(process.pid)
            for member in (top, *top.children(recursive=True)):
                with suppress(psutil.Error):
                    look[member.pid] = " ".join(member.cmdline())
                    addresses |= {one.laddr.ip for one in member.net_connections() if one.status == "LISTEN"}
        looks.append(look)
        time.sleep(0.3)
    return looks, addresses


def is_loopback(addresses):
    return addresses and all(ipaddress.ip_address(one.removeprefix("::ffff:")).is_loopback for one in addresses)


KEYED = f"""
def verify(response, api_key):
    assert api_key[::-1] == {SECRET[::-1]!r}
    if len(response) % 5 == 0:
        raise ConnectionError(f"the database refused {{api_key!r}}")
    return len(response) % 3

def fails(completions, password, trainer_state, **_):
    if trainer_state.global_step >= 2:
        raise ConnectionError(f"the database refused {{password!r}}")
    return [0.0] * len(completions)
"""


@pytest.mark.integration
def test_two_ranks_show_a_planted_secret_nowhere_and_listen_on_loopback(tiny, tmp_path):
    (tmp_path / "keyed.py").write_text(KEYED)
    typed = live_settings(tiny(), tmp_path, trackers=["wandb", "tensorboard"], train={"steps": 4})
    typed["data"] |= {"eval": typed["data"]["train"], "system_prompt": "w31 w32 w33"}
    typed["eval"] = {"samples_per_prompt": 0}
    recipe = write_recipe(tmp_path / "a.yaml", typed)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "DATA", "CONFIG")}
    with reward_server("--verifiers=format", token=SECRET) as (_, port), (tmp_path / "console").open("w") as console:
        rewards = [
            {"verifier": "format", "url": f"http://any:{SECRET}@127.0.0.1:{port}"},
            {"verifier": f"own={tmp_path}/keyed.py:verify", "options": {"api_key": SECRET}},
            {"function": f"{tmp_path}/keyed.py:fails", "options": {"password": SECRET}},
        ]
        words = command("train", recipe, f"rewards={yaml.safe_dump(rewards, default_flow_style=True)}", "--gpus", 2)
        process = start(words, env=variables, stdout=console)
        deadline = time.monotonic() + 800
        looks, addresses = watch(process, lambda: time.monotonic() > deadline)
        assert finish(process, 1)[0] == 1
    assert "the database refused '***'" in (tmp_path / "console").read_text()

    started = [line for look in looks if len(look) > 1 for line in look.values()]
    assert any("reward_server" in line for line in started) and not [line for line in started if SECRET in line]
    assert is_loopback(addresses), addresses
    assert any("refused '***'" in str(row) for row in read_rows(tmp_path / "run/rollouts.jsonl"))
    assert run_command("report", tmp_path / "run", "--out", tmp_path / "report.html")[0] == 0
    assert not leaks(tmp_path)
    sent = b"".join(path.read_bytes() for path in (tmp_path / "run/wandb").rglob("*") if path.is_file())
    prompts = [row["prompt"] for row in read_rows(tmp_path / "prompts.jsonl")]
    assert b"reward/mean" in sent and not [text for text in (*prompts, "w31 w32") if text.encode() in sent]


def test_a_job_leaves_no_interface_set_for_the_jobs_that_its_program_launches(tiny, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    recipe = write_recipe(tmp_path / "a.yaml", live_settings(tiny(), tmp_path, train={"steps": 1}))
    rlhf.train(recipe)
    assert run_command("train", recipe)[0] == 0 and not [name for name in os.environ if name.endswith("_IFNAME")]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 1, 2])
def test_one_process_and_deepspeeds_own_launcher_listen_on_loopback(ranks, tiny, tmp_path):
    recipe = write_recipe(tmp_path / "a.yaml", live_settings(tiny(), tmp_path, train={"steps": 20}))
    process = start(launcher(ranks, "rlhf.train", recipe) if ranks else command("train", recipe))
    addresses = watch(process, (tmp_path / "run/model").exists)[1]
    assert finish(process)[0] == 0 and is_loopback(addresses), addresses


@pytest.mark.slow
def test_the_doctors_ranks_listen_on_loopback(tmp_path):
    with (tmp_path / "console").open("w") as console:
        process = start(command("doctor", "--gpus", 2), cwd=tmp_path, stdout=console)
        addresses = watch(process, lambda: "devices" in (tmp_path / "console").read_text())[1]
        process.terminate()
        finish(process)
    assert re.search(r"ok +devices", (tmp_path / "console").read_text()) and is_loopback(addresses), addresses


@pytest.mark.integration
@pytest.mark.parametrize("token", [None, " "])
def test_the_reward_server_refuses_other_machines_without_a_token(token):
    variables = {name: value for name, value in os.environ.items() if name != "REWARD_SERVER_TOKEN"}
    variables |= {"REWARD_SERVER_TOKEN": token} if token else {}
    words = [PROGRAMS / "reward-server", "--host=0.0.0.0", "--port=0", "--verifiers=code"]
    refusal = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120, check=False)
    assert refusal.returncode == 2 and "REWARD_SERVER_TOKEN" in refusal.stderr


@pytest.mark.integration
def test_the_reward_server_hides_its_options(tmp_path):
    (tmp_path / "keyed.py").write_text(KEYED)
    arguments = [f"--verifiers=own={tmp_path}/keyed.py:verify", "--option", f"own.api_key={SECRET}"]
    with reward_server(*arguments, token="") as (process, port):
        reply = httpx.post(
            f"http://127.0.0.1:{port}/v1/verifiers/own/score", json={"items": [{"response": "a"}]}, trust_env=False
        )
        assert reply.json()["results"][0]["reward"] == 1
        top = psutil.Process(process.pid)
        assert not [member for member in (top, *top.children(recursive=True)) if SECRET in " ".join(member.cmdline())]
