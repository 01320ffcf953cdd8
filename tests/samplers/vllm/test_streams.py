"""Weight streams from several ranks, to stand-ins that receive over gloo as vLLM's workers do. No vLLM is needed."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from rlhf.runtime.errors import RunError
from rlhf.runtime.ranks import open_ranks
from rlhf.samplers.vllm import VllmEngine, launch, streams
from rlhf.samplers.vllm import engine as engine_module
from rlhf.samplers.vllm.transports import GlooChannel
from tests.support.engines import generate
from tests.support.vllm_servers import PretendedRanks, recipe_for, request, wait_for

LOGPROB, LAYERS = -0.5, 6
PATIENCE = timedelta(seconds=60)


class StandIn(ThreadingHTTPServer):
    """Keeps the tensors that its workers receive. `before_bucket(number)` may return a status to answer at once."""

    def __init__(self, host, workers):
        super().__init__((host, 0), Routes)
        self.url, self.workers = f"http://{host}:{self.server_port}", workers
        self.before_bucket = lambda number: None
        self.joins = self.prompts = self.buckets = 0
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def restart(self):
        self.version, self.groups, self.weights = "default", [], [{} for _ in range(self.workers)]

    def handle_error(self, request, client_address):
        pass  # the connection is cut, as by a server that dies

    def on_workers(self, function):
        with ThreadPoolExecutor(self.workers) as workers:
            return list(workers.map(function, range(self.workers)))

    def join(self, worker, info):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self.server_address[0])]
        options._timeout = PATIENCE
        store = dist.TCPStore(info["master_address"], info["master_port"], timeout=PATIENCE)
        return dist.ProcessGroupGloo(store, 1 + worker, info["world_size"], options)

    def receive(self, worker, info):
        for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
            self.weights[worker][name] = tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            self.groups[worker].broadcast(tensor, 0).wait()

    def answer(self, route, body):
        match route:
            case "/update_weight_version":
                self.version = body["new_version"]
            case "/init_weight_transfer_engine":
                self.joins += 1
                self.groups = self.on_workers(lambda worker: self.join(worker, body["init_info"]))
            case "/start_weight_update":
                self.buckets = 0
            case "/update_weights":
                self.buckets += 1
                if status := self.before_bucket(self.buckets):
                    return status, {"error": {"message": "out of memory"}}
                self.on_workers(lambda worker: self.receive(worker, body["update_info"]))
            case "/v1/completions":
                self.prompts += 1
                length = body["max_tokens"]
                choice = {"token_ids": [5] * length, "logprobs": {"token_logprobs": [LOGPROB] * length}}
                choice |= {"finish_reason": "length", "weight_versions": [{"version": self.version}]}
                return 200, {"choices": [choice | {"index": index} for index in range(body["n"])]}
        model = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "max_model_len": 512}
        config = {"model_config": model, "lora_config": None, "weight_transfer_config": {"backend": "gloo"}}
        state = {"weight_version": self.version, "world_size": self.workers, "results": ["False"] * self.workers}
        return 200, state | {"vllm_config": config}

    def sender_of(self, step):
        """Check that every worker holds the weights of `step` bit for bit, and return the rank that sent them."""
        rank = int(self.weights[0]["rank"])
        for weights in self.weights:
            torch.testing.assert_close(weights, dict(tensors_at(step, rank)), rtol=0, atol=0)
        return rank


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


def tensors_at(step, rank):
    """Each layer fills a bucket. Half are transposed views, which broke verl's buckets (verl#6919)."""
    generator = torch.Generator().manual_seed(step)
    yield "rank", torch.tensor([float(rank)])
    for layer in range(LAYERS):
        weight = torch.randn(16, 48, generator=generator)
        yield f"layer.{layer}", weight.T if layer % 2 else weight.bfloat16()


class Weights:
    def __init__(self, rank):
        self.rank, self.step = rank, 0
        self.made, self.most_held = [], 0

    def set_step(self, step):
        self.step, self.made = step, []

    def named_weights(self, merge_adapter):
        for name, tensor in tensors_at(self.step, self.rank):
            if name != "rank":
                self.made.append(StorageWeakRef(tensor.untyped_storage()))
                self.most_held = max(self.most_held, sum(not storage.expired() for storage in self.made))
            yield name, tensor


class GatheredWeights(Weights):
    """Every tensor takes a collective of all the ranks, as under ZeRO-3."""

    def __init__(self, topology):
        super().__init__(topology.rank)

    def named_weights(self, merge_adapter):
        for named in super().named_weights(merge_adapter):
            dist.all_reduce(torch.ones(1))
            yield named


def predict(sequences):
    return [torch.full([one.length], LOGPROB) for one in sequences]


class Trainer:
    def __init__(self, ranks, weights, servers, folder, timeout=60):
        recipe = recipe_for("model", folder, [server.url for server in servers], vllm={"timeout": timeout})
        self.ranks, self.weights, self.servers = ranks, weights, servers
        self.engine = VllmEngine(recipe, ranks, weights, predict)

    def sync(self, step):
        self.ranks.run(self.weights.set_step, step)
        self.engine.load(step)

    def serving(self):
        """Return which servers get prompts."""
        for server in self.servers:
            server.prompts = 0
        generate(self.engine, *(request(group) for group in range(2 * len(self.servers))))
        return [server.prompts > 0 for server in self.servers]


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(engine_module, "BUCKET_BYTES", 1000)
    monkeypatch.setattr(streams, "POLL_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def start(host="127.0.0.1", workers=1):
        server = stack.enter_context(StandIn(host, workers))
        stack.callback(server.shutdown)
        return server

    return start


@pytest.fixture
def trainer(stack, tmp_path, monkeypatch):
    """Node a has the address 127.0.0.1, b has 127.0.0.2, and c has 127.0.0.3."""
    monkeypatch.setattr(launch, "address_toward", lambda host: f"127.0.0.{1 + 'abc'.index(PretendedRanks.node)}")

    def start(nodes, servers, **options):
        ranks = PretendedRanks(" ".join(f"{node}:cpu" for node in nodes), stack)
        weights = ranks.register([Weights(rank) for rank in range(len(ranks))])
        return Trainer(ranks, weights, servers, tmp_path, **options)

    return start


@pytest.mark.parametrize(
    ("nodes", "hosts", "senders"),
    [
        ("a", [1, 1], [0, 0]),
        ("aaa", [1, 1, 1, 1], [0, 1, 2, 0]),
        ("aabb", [1, 2, 2, 2], [0, 2, 3, 2]),  # from the server's own node
        ("aab", [8, 8, 8], [0, 1, 0]),  # a loopback address means rank 0's node
        ("aabbc", [9, 9, 9, 9, 9], [0, 2, 1, 3, 0]),  # another machine, to which node c has no route
    ],
)
def test_servers_are_spread_over_the_ranks_that_reach_them(trainer, serve, monkeypatch, nodes, hosts, senders):
    def address_toward(host):
        if PretendedRanks.node == "c":
            raise OSError("Network is unreachable")
        return "192.0.2.1" if host == "127.0.0.9" else "127.0.0.1"  # only compared, and never dialled

    monkeypatch.setattr(streams, "address_toward", address_toward)
    servers = [serve(f"127.0.0.{host}") for host in hosts]
    run = trainer(nodes, servers)
    for step in range(2):
        run.sync(step)
        assert [server.sender_of(step) for server in servers] == senders
    assert [server.joins for server in servers] == [1] * len(servers)  # a second would replace the first (vime#329)


def test_servers_of_different_sizes_get_the_weights_in_every_worker(trainer, serve):
    servers = [serve(workers=workers) for workers in (1, 3, 2)]
    trainer("aa", servers).sync(4)
    assert [server.sender_of(4) for server in servers] == [0, 1, 0]


def test_a_resumed_run_takes_over_servers_that_a_crashed_one_left_connected(trainer, serve):
    """TRL's server refused a second client (trl#6651), and prime-rl sent nothing at a resume (prime-rl#3016)."""
    servers = [serve(), serve(workers=2)]
    trainer("a", servers).sync(5)
    resumed = trainer("aa", servers)
    resumed.sync(3)
    assert [server.sender_of(3) for server in servers] == [0, 1] and resumed.serving() == [True, True]


def test_all_servers_receive_at_once_while_one_more_bucket_is_gathered(trainer, serve):
    servers = [serve() for _ in range(3)]
    run, together, gathered = trainer("aa", servers), threading.Barrier(3, timeout=60), []

    def before_bucket(number):
        wait_for(lambda: len(run.weights.made) >= min(number + 1, LAYERS))
        if together.wait() == 0:
            gathered.append(len(run.weights.made))
        together.wait()

    for server in servers:
        server.before_bucket = before_bucket
    run.sync(0)
    assert gathered == [2, 3, 4, 5, 6, 6] and run.weights.most_held <= 3
    assert [server.sender_of(0) for server in servers] == [0, 1, 0]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("dies", "/update_weights failed"),
        ("fails", "answered 500: out of memory"),  # TRL stayed in its broadcast for good (trl#6797)
        ("restarts", "/update_weights failed"),
        pytest.param("hangs", "no answer", marks=pytest.mark.integration),
        pytest.param("skips", "the weight stream from rank 1 broke", marks=pytest.mark.integration),
    ],
)
def test_a_fault_in_mid_sync_costs_one_server_until_the_next(trainer, serve, stack, caplog, monkeypatch, fault, reason):
    monkeypatch.setattr(streams, "POLL_SECONDS", 1)
    servers, ended = [serve() for _ in range(4)], threading.Event()
    stack.callback(ended.set)
    run, broken = trainer("aa", servers, timeout=4 if fault in ("hangs", "skips") else 60), servers[1]

    def before_bucket(number):
        if number < 3:
            return None
        if fault == "hangs":
            ended.wait()
        if fault == "restarts":
            broken.restart()
        if fault == "dies":
            raise ConnectionResetError
        return {"fails": 500, "skips": 200}.get(fault)

    run.sync(0)
    broken.before_bucket = before_bucket
    run.sync(1)
    assert [servers[index].sender_of(1) for index in (0, 2, 3)] == [0, 0, 1]
    assert run.serving() == [True, False, True, True]
    assert caplog.text.count("Leaving out") == 1 and reason in caplog.text

    broken.before_bucket = lambda number: None
    run.sync(2)
    assert [server.sender_of(2) for server in servers] == [0, 1, 0, 1]
    assert run.serving() == [True] * 4
    assert [server.joins for server in servers] == [1, 2, 1, 1]


def test_a_broadcast_that_fails_on_another_rank_is_reported_while_its_server_still_waits(trainer, serve, monkeypatch):
    send = GlooChannel.send

    def failing_on_rank_1(channel, tensors):
        if tensors[0].tolist() == [1]:
            raise RuntimeError("unhandled system error")
        send(channel, tensors)

    monkeypatch.setattr(GlooChannel, "send", failing_on_rank_1)
    servers = [serve(), serve()]
    with pytest.raises(RunError, match=f"{servers[1].url}: the weight stream from rank 1 broke: unhandled system"):
        trainer("aa", servers).sync(0)
    assert servers[0].sender_of(0) == 0


def test_a_rank_that_cannot_open_a_stream_says_what_to_try(trainer, serve, monkeypatch):
    def without_ports(*arguments):
        raise OSError("Address already in use")

    monkeypatch.setattr(streams, "GlooChannel", without_ports)
    with pytest.raises(RunError, match=r"already in use\. Try rollout\.weight_sync=folder"):
        trainer("aa", [serve()]).sync(0)


@pytest.mark.integration
def test_real_ranks_stay_in_step_through_their_gathers_when_one_loses_its_server(serve, tmp_path):
    """TRL's ranks ran ahead of the one that sent, and hung in their gathers (trl#7103)."""
    if torch.cuda.is_available():
        pytest.skip("these weights are gathered over gloo")
    servers = [serve() for _ in range(3)]
    with open_ranks(gpus=2) as ranks:
        ranks.run(lambda: setattr(engine_module, "BUCKET_BYTES", 1000))
        run = Trainer(ranks, ranks.create(GatheredWeights, ranks.topology), servers, tmp_path)
        run.sync(0)
        servers[1].before_bucket = lambda number: 500 if number == 3 else None
        run.sync(1)
        assert [servers[index].sender_of(1) for index in (0, 2)] == [0, 0]
        assert run.serving() == [True, False, True]
        servers[1].before_bucket = lambda number: None
        run.sync(2)
        assert [server.sender_of(2) for server in servers] == [0, 1, 0]
