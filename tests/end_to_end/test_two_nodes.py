"""Runs on two nodes, for which two network namespaces stand."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import vllm_servers as rig
from tests.support.models import update_error
from tests.support.namespaces import ADDRESSES, nodes  # noqa: F401
from tests.support.runs import PROGRAMS, finish, live_settings, merge, read_rows, start, train, write_recipe

# Holds the run in its last step until the test has looked at its servers.
REWARD = """
import os, time

def even_tokens(completion_ids, trainer_state, **columns):
    if trainer_state.global_step == 2:
        open({folder!r} + "/waiting", "w").close()
        while not os.path.exists({folder!r} + "/go"):
            time.sleep(0.1)
    return [sum(token % 2 == 0 for token in tokens) for tokens in completion_ids]
"""
ASK = """
import httpx, json, sys
replies = [httpx.request(*each[:2], headers=each[2], trust_env=False, timeout=60) for each in json.loads(sys.argv[1])]
print(json.dumps([[reply.status_code, reply.text] for reply in replies]))
"""


def launch(namespaces, recipe):
    hostfile = Path(recipe).with_name("hostfile")
    hostfile.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    launcher = [str(PROGRAMS / "deepspeed"), f"--hostfile={hostfile}", "--no_ssh", f"--master_addr={ADDRESSES[0]}"]
    return [
        start(
            ["ip", "netns", "exec", name, *launcher, f"--node_rank={rank}", "--module", "rlhf.train", recipe],
            env={"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"},
        )
        for rank, name in enumerate(namespaces)
    ]


@pytest.mark.slow
def test_two_nodes_give_the_weights_of_one(tiny, tmp_path, nodes):  # noqa: F811
    rewards = [{"function": "tests.support.rewards:low_words"}, {"verifier": "math"}]
    settings = live_settings(
        tiny(), tmp_path, rewards=rewards, optimizer={"name": "sgd", "lr": 0.1}, train={"steps": 3}
    )
    path = write_recipe(tmp_path / "recipe.yaml", merge(settings, {"train": {"sequence_parallel": 2}}))
    for status, output in map(finish, launch(nodes, path)):
        assert status == 0, output
    train(merge(settings, {"output_dir": str(tmp_path / "alone")}))
    assert update_error(tiny(), tmp_path / "alone/model", tmp_path / "run/model") < 1e-4


def ask_from(node, url, routes, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    requests = [[method, url + route, headers] for method, route in map(str.split, routes)]
    command = ["ip", "netns", "exec", node, sys.executable, "-c", ASK, json.dumps(requests)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
@pytest.mark.vllm
def test_each_node_generates_on_a_server_that_only_the_run_can_use(tmp_path, nodes):  # noqa: F811
    (tmp_path / "reward.py").write_text(REWARD.format(folder=str(tmp_path)))
    settings = live_settings(
        rig.write_model(tmp_path / "model"),
        tmp_path,
        rewards=[{"function": f"{tmp_path}/reward.py:even_tokens"}],
        rollout={"engine": "vllm", "vllm": {"program": rig.PROGRAM, "args": ["--kv-cache-memory-bytes=50000000"]}},
        train={"steps": 3},
    )
    launchers = launch(nodes, write_recipe(tmp_path / "recipe.yaml", settings))
    try:
        deadline = time.monotonic() + 900
        while not (tmp_path / "waiting").exists():
            assert all(each.poll() is None for each in launchers) and time.monotonic() < deadline
            time.sleep(0.1)
        families = [psutil.Process(launcher.pid).children(recursive=True) for launcher in launchers]
        for family, address in zip(families, ("127.0.0.1", ADDRESSES[1]), strict=True):
            server = next(member for member in family if "serve" in member.cmdline())
            *_, host, port = server.cmdline()
            assert host == f"--host={address}"
            url, key = f"http://{address}:{port.removeprefix('--port=')}", server.environ()["VLLM_API_KEY"]
            routes = ["POST /collective_rpc", "POST /update_weights", "POST /pause", "POST /v1/completions"]
            routes += ["GET /server_info", "GET /health/", "OPTIONS /pause"]
            for wrong in (None, key[:-1]):
                assert {status for status, _ in ask_from(nodes[0], url, routes, wrong)} == {401}
            [(_, metrics), (_, weights)] = ask_from(nodes[0], url, ["GET /metrics", "GET /weight_info"], key)
            [sampled] = re.findall(r"^vllm:generation_tokens_total\S* (\S+)", metrics, re.MULTILINE)
            assert float(sampled) > 64 + 30  # the probe takes 64, and the three steps about 280 in all
            assert json.loads(weights)["weight_version"].endswith("-2")
    finally:
        (tmp_path / "go").touch()
        results = list(map(finish, launchers))
        print(*(output for _, output in results))
    assert [status for status, _ in results] == [0, 0]
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert len(rows) == 3 and all(row["grad_norm"] > 0 and row["max_seq_mult_prob_error"] < 1.001 for row in rows)
    assert all(rig.is_gone(member.pid) for family in families for member in family)
    assert not any(key.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
