"""Servers on several nodes: where they go, and what each node does when another's fails.

Threads stand for the ranks here. tests/end_to_end/test_two_nodes.py has the launcher and a network.
"""

import pickle
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch

from rlhf.runtime.errors import InputError, RunError
from rlhf.samplers.vllm import VllmEngine, placement
from rlhf.samplers.vllm.cluster import Cluster
from rlhf.samplers.vllm.placement import Placement, find_nodes
from tests.support.vllm_servers import PROGRAM, SMALL, PlainWeights, is_asleep, is_gone, recipe_for, stand_in

this_rank = threading.local()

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


class Rank:
    def __init__(self, rank, device, slots, barrier):
        self.rank, self.world_size, self.is_lead, self.device = rank, len(slots), rank == 0, torch.device(device)
        self._slots, self._barrier = slots, barrier

    def gather(self, value):
        self._slots[self.rank] = pickle.dumps(value)
        self._barrier.wait()
        values = [pickle.loads(slot) for slot in self._slots]
        self._barrier.wait()
        return values

    def from_lead(self, compute):
        return self.gather(compute() if self.is_lead else None)[0]


@pytest.fixture
def on_ranks(monkeypatch):
    """`on_ranks(work, "a:cuda:0 b:cuda:0")` gives each rank's future. Node b has the address 127.0.0.2."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: this_rank.node)
    monkeypatch.setattr(placement, "address_toward", lambda host: f"127.0.0.{1 + 'abc'.index(this_rank.node)}")
    # GPU 0 has 75 of its 80 GiB free, and GPU 1 has 60.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((75, 60)[device.index] * 2**30, 80 * 2**30))

    def run(work, ranks):
        places = [word.split(":", 1) for word in ranks.split()]
        slots, barrier = [None] * len(places), threading.Barrier(len(places), timeout=600)

        def as_rank(rank):
            this_rank.node, device = places[rank]
            try:
                return work(Rank(rank, device, slots, barrier))
            except AssertionError:
                barrier.abort()
                raise

        with ThreadPoolExecutor(len(places)) as threads:
            return [threads.submit(as_rank, rank) for rank in range(len(places))]

    return run


def started(on_ranks, folder, ranks, script, **config):
    recipe = recipe_for("model", folder, vllm={"program": stand_in(folder, script), **config})

    def start(topology):
        cluster = Cluster(recipe, topology)
        with ExitStack() as stack:
            cluster.start("bfloat16", folder, stack)
        return cluster

    return on_ranks(start, ranks)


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
def test_every_node_that_has_the_gpus_starts_servers(on_ranks, tmp_path, caplog, ranks, config, expected, idle):
    script = SERVER.format(python=sys.executable, other_routes=401)
    clusters = [future.result() for future in started(on_ranks, tmp_path, ranks, script, **config)]
    servers, key = clusters[0].servers, clusters[0].key
    assert all((cluster.servers, cluster.key) == (servers, key) for cluster in clusters) and len(key) > 40
    assert [server.log.name for server in servers] == [f"server-{number}.log" for number in range(len(expected))]
    assert [
        (server.url.rpartition(":")[0], server.log.read_text().split("\n")[0], server.ranks) for server in servers
    ] == [(f"http://127.0.0.{node}", f"GPUs {gpus} key {key}", sharing) for node, gpus, sharing in expected]
    assert caplog.text.count("No vLLM server starts on b,") == idle


@pytest.mark.parametrize(
    ("config", "shares"), [({}, [0.79, 0.6]), ({"tensor_parallel": 2}, [0.6]), ({"gpus": [7]}, [0.9])]
)
def test_a_server_takes_what_is_free_on_the_fullest_gpu_that_it_shares(on_ranks, tmp_path, config, shares):
    script = 'echo "$@"; ' + SERVER.format(python=sys.executable, other_routes=401)
    cluster, _ = (future.result() for future in started(on_ranks, tmp_path, "a:cuda:0 a:cuda:1", script, **config))
    for server, share in zip(cluster.servers, shares, strict=True):
        assert f"--gpu-memory-utilization={share} " in server.log.read_text()


def test_a_failure_on_one_node_ends_the_wait_on_all(on_ranks, tmp_path):
    script = 'case "$*" in *127.0.0.2*) echo no such GPU; exit 3;; *) exec sleep 600;; esac'
    children = psutil.Process().children(recursive=True)
    for future in started(on_ranks, tmp_path, "a:cpu b:cpu b:cpu", script):
        with pytest.raises(RunError, match=r"(?s)^On b \(node 1\): .*status 3.*server-1.log.*no such GPU"):
            future.result()
    assert psutil.Process().children(recursive=True) == children


def test_a_node_without_vllm_is_named(on_ranks, tmp_path):
    def start(topology):
        program = "no-such-vllm" if topology.rank else stand_in(tmp_path, "exec sleep 600")
        with ExitStack() as stack:
            Cluster(recipe_for("model", tmp_path, vllm={"program": program}), topology).start("", tmp_path, stack)

    for future in on_ranks(start, "a:cpu b:cpu"):
        with pytest.raises(InputError, match=r"^On b \(node 1\): rollout.vllm.program=no-such-vllm"):
            future.result()


def test_a_server_that_asks_for_no_key_is_ended(on_ranks, tmp_path):
    children = psutil.Process().children(recursive=True)
    for future in started(on_ranks, tmp_path, "a:cpu b:cpu", SERVER.format(python=sys.executable, other_routes=200)):
        with pytest.raises(RunError, match="did not refuse a request that had no key"):
            future.result()
    assert psutil.Process().children(recursive=True) == children


def test_nodes_of_one_name_differ_by_address_and_the_first_stays_on_loopback(on_ranks, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "trainer")
    monkeypatch.setattr(placement, "address_toward", lambda host: f"address of {this_rank.node}")
    nodes = on_ranks(find_nodes, "a:cpu a:cpu b:cpu")[0].result()
    assert [(node.address, list(node.gpus)) for node in nodes] == [("127.0.0.1", [0, 1]), ("address of b", [2])]


@pytest.mark.vllm
@pytest.mark.slow
def test_on_shared_gpus_every_nodes_server_sleeps_and_one_that_fails_is_ended(on_ranks, model, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "place", lambda recipe, trainer: Placement([[]], shared=True))
    recipe = recipe_for(model, tmp_path, vllm={"program": PROGRAM, "args": SMALL})
    weights = PlainWeights(recipe)

    def work(topology):
        with VllmEngine(recipe, topology, weights) as engine:
            cluster = engine._cluster
            url, process = cluster.servers[topology.rank].url, cluster._processes[0].process
            assert is_asleep(url, cluster.key)
            engine.load(0)
            assert not is_asleep(url, cluster.key)
            if topology.is_lead:
                assert weights.worst_gap(engine) < 1e-3
                engine._loop.call(engine._pool.servers[1].drop, "it hangs")
            engine.release()
            assert is_gone(process.pid) == (topology.rank == 1)
            engine.load(1)
            return topology.is_lead and weights.worst_gap(engine)

    assert max(future.result() for future in on_ranks(work, "a:cpu b:cpu")) < 1e-3
