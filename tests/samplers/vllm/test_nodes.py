"""Servers on several nodes: where they go, and what each node does when another's fails.

The ranks are pretended here. tests/end_to_end/test_two_nodes.py has the launcher and a network.
"""

import shutil
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch

from rlhf.memory.vllm_budget import BOTH_MOVE, Sharing
from rlhf.runtime.errors import InputError, RunError
from rlhf.samplers.vllm import launch
from rlhf.samplers.vllm.launch import OwnServers, Placement, find_nodes
from tests.support.vllm_servers import (
    PROGRAM,
    SMALL,
    PlainWeights,
    PretendedRanks,
    is_asleep,
    is_gone,
    recipe_for,
    stand_in,
    vllm_engine,
)

# Stands in for a healthy server, on the --host and --port that end its arguments.
SERVER = """exec {python} -c '
import http.server, os, sys
class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({other_routes} if self.path != "/health" else 200)
        self.end_headers()
print("GPUs", os.environ["CUDA_VISIBLE_DEVICES"], "key", os.environ["VLLM_API_KEY"], flush=True)
http.server.HTTPServer((sys.argv[-2][7:], int(sys.argv[-1][7:])), Answer).serve_forever()' "$@"
"""


@pytest.fixture(autouse=True)
def nodes(monkeypatch):
    """Node a has the address 127.0.0.1, b has 127.0.0.2, and c has 127.0.0.3."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: PretendedRanks.node)
    monkeypatch.setattr(launch, "address_toward", lambda host: f"127.0.0.{1 + 'abc'.index(PretendedRanks.node)}")
    # GPU 0 has 75 of its 80 GiB free, and GPU 1 has 60.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((75, 60)[device.index] * 2**30, 80 * 2**30))


def started(folder, places, script, sharing=BOTH_MOVE, **config):
    recipe = recipe_for("model", folder, vllm={"program": stand_in(folder, script), **config})
    with ExitStack() as cleanup:
        own = OwnServers(recipe, PretendedRanks(places, cleanup), sharing)
        own.start("bfloat16", folder)
    return own


EVEN = "a:cuda:0 a:cuda:1 b:cuda:0 b:cuda:1"


@pytest.mark.parametrize(
    ("ranks", "config", "expected", "idle"),
    [  # each server's node, GPUs, and ranks that hand it buffers
        (EVEN, {}, [(1, "0", [0]), (1, "1", [1]), (2, "0", [2]), (2, "1", [3])], False),
        (EVEN, {"tensor_parallel": 2}, [(1, "0,1", [0, 1]), (2, "0,1", [2, 3])], False),
        (EVEN, {"gpus": [7]}, [(1, "7", []), (2, "7", [])], False),
        ("a:cpu a:cpu b:cpu c:cpu", {}, [(1, "", []), (2, "", []), (3, "", [])], False),
        ("a:cuda:0 b:cuda:0 b:cuda:1 c:cuda:0", {"gpus": [1]}, [(1, "1", []), (3, "1", [])], True),
        ("a:cuda:0 a:cuda:1 b:cuda:0", {"tensor_parallel": 2}, [(1, "0,1", [0, 1])], True),
    ],
)
def test_every_node_that_has_the_gpus_starts_servers(tmp_path, caplog, ranks, config, expected, idle):
    script = SERVER.format(python=sys.executable, other_routes=401)
    own = started(tmp_path, ranks, script, **config)
    servers, key = own.servers, own.key
    assert len(key) > 40
    assert [server.log.name for server in servers] == [f"server-{number}.log" for number in range(len(expected))]
    assert [
        (server.url.rpartition(":")[0], server.log.read_text().split("\n")[0], server.ranks) for server in servers
    ] == [(f"http://127.0.0.{node}", f"GPUs {gpus} key {key}", sharing) for node, gpus, sharing in expected]
    assert caplog.text.count("No vLLM server starts on b,") == idle


@pytest.mark.parametrize(
    ("config", "shares"), [({}, [0.79, 0.6]), ({"tensor_parallel": 2}, [0.6]), ({"gpus": [7]}, [0.9])]
)
def test_a_server_takes_what_is_free_on_the_fullest_gpu_that_it_shares(tmp_path, config, shares):
    script = 'echo "$@"; ' + SERVER.format(python=sys.executable, other_routes=401)
    for server, share in zip(started(tmp_path, "a:cuda:0 a:cuda:1", script, **config).servers, shares, strict=True):
        assert f"--gpu-memory-utilization={share} " in server.log.read_text()


@pytest.mark.parametrize("sleeps", [False, True])
def test_beside_a_trainer_that_stays_a_server_takes_only_its_planned_memory(tmp_path, sleeps):
    script = 'echo "$@"; ' + SERVER.format(python=sys.executable, other_routes=401)
    sharing = Sharing(vllm_sleeps=sleeps, trainer_offloads=False, server_bytes=20 * 2**30)
    commands = [server.log.read_text() for server in started(tmp_path, "a:cuda:0 a:cuda:1", script, sharing).servers]
    assert ["--gpu-memory-utilization=0.25 " in command for command in commands] == [True, True]
    assert ["--enable-sleep-mode" in command for command in commands] == [sleeps, sleeps]


def test_a_failure_on_one_node_ends_the_wait_on_all(tmp_path):
    script = 'case "$*" in *127.0.0.2*) echo no such GPU; exit 3;; *) exec sleep 600;; esac'
    children = psutil.Process().children(recursive=True)
    with pytest.raises(RunError, match=r"(?s)^On b \(node 1\): .*status 3.*server-1.log.*no such GPU"):
        started(tmp_path, "a:cpu b:cpu b:cpu", script)
    assert psutil.Process().children(recursive=True) == children


def test_a_node_without_vllm_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program, path: program if PretendedRanks.node == "a" else None)
    with pytest.raises(InputError, match=r"^On b \(node 1\): rollout.vllm.program=.*vllm-stand-in is not a program"):
        started(tmp_path, "a:cpu b:cpu", "exec sleep 600")


def test_a_server_that_asks_for_no_key_is_ended(tmp_path):
    children = psutil.Process().children(recursive=True)
    with pytest.raises(RunError, match="did not refuse a request that had no key"):
        started(tmp_path, "a:cpu b:cpu", SERVER.format(python=sys.executable, other_routes=200))
    assert psutil.Process().children(recursive=True) == children


def test_nodes_of_one_name_differ_by_address_and_the_first_stays_on_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "trainer")
    monkeypatch.setattr(launch, "address_toward", lambda host: f"address of {PretendedRanks.node}")
    nodes = find_nodes(PretendedRanks("a:cpu a:cpu b:cpu", ExitStack()))
    assert [(node.address, list(node.gpus)) for node in nodes] == [("127.0.0.1", [0, 1]), ("address of b", [2])]


@pytest.mark.vllm
@pytest.mark.slow
def test_on_shared_gpus_every_nodes_server_sleeps_and_one_that_fails_is_ended(model, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: Placement([[]], shared=True))
    recipe = recipe_for(model, tmp_path, vllm={"program": PROGRAM, "args": SMALL})
    weights, children = PlainWeights(recipe), psutil.Process().children()
    with vllm_engine(recipe, weights, "a:cpu b:cpu") as engine:
        own = engine._own
        started = [child for child in psutil.Process().children() if child not in children]
        pids = {child.cmdline()[-2]: child.pid for child in started if "serve" in child.cmdline()}
        assert [is_asleep(server.url, own.key) for server in own.servers] == [True, True]
        engine.load(0)
        assert [is_asleep(server.url, own.key) for server in own.servers] == [False, False]
        assert weights.worst_gap(engine) < 1e-3
        engine._loop.call(engine._router.servers[1].drop, "it hangs")
        engine.release()
        assert [is_gone(pids[f"--host=127.0.0.{node}"]) for node in (1, 2)] == [False, True]
        engine.load(1)
        assert weights.worst_gap(engine) < 1e-3
