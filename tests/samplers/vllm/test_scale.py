"""Many episodes on a server that answers as vLLM does, with tokens that follow from the seed. No vLLM is needed."""

import asyncio
import contextlib
import resource
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from aiohttp import web

import rlhf
from rlhf.episodes import rollouts as episodes
from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.models.pretrained import open_pretrained
from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import EventLoop
from rlhf.samplers.vllm import engine as engine_module
from rlhf.samplers.vllm import router
from rlhf.types import Prompt, Task
from tests.support.engines import generate
from tests.support.vllm_servers import END, recipe_for, request, vllm_engine, wait_for

LOGPROB = -0.5
WEIGHTS = SimpleNamespace(
    save=lambda *_, **__: None, predict=lambda samples: [torch.full([one.length], LOGPROB) for one in samples]
)


def tokens_of(seed, length):
    return [4 + (seed + place) % 50 for place in range(length)]


class Server:
    def __init__(self):
        self.version, self.asked, self.authorizations = "default", [], set()
        self.running = self.most_running = 0
        self.open = asyncio.Event()
        self.open.set()
        self.spoil = lambda choice: choice

    async def start(self):
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self.complete), web.route("*", "/{route:.*}", self.manage)])
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def complete(self, call):
        self.asked.append(asked := await call.json())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await self.open.wait()
        self.running -= 1
        choices = []
        for index in reversed(range(asked["n"])):
            seed = asked["seed"] + index
            tokens = [*tokens_of(seed, 2), END] if asked["stop_token_ids"] else tokens_of(seed, asked["max_tokens"])
            choice = {"index": index, "token_ids": tokens, "logprobs": {"token_logprobs": [LOGPROB] * len(tokens)}}
            choice |= {"finish_reason": "stop", "weight_versions": [{"version": self.version}]}
            choices.append(self.spoil(choice))
        return web.json_response({"choices": choices})

    async def manage(self, call):
        self.authorizations.add(call.headers.get("Authorization"))
        if call.path == "/update_weight_version":
            self.version = (await call.json())["new_version"]
        model = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "max_model_len": 512}
        config = {"model_config": model, "lora_config": None, "weight_transfer_config": None}
        return web.json_response({"weight_version": self.version, "vllm_config": config, "world_size": 1})


@pytest.fixture
def server():
    with contextlib.closing(EventLoop("server")) as loop:
        server = Server()
        server.call = loop.call
        loop.call(server.start)
        yield server
        loop.call(server.runner.cleanup)


@pytest.fixture
def connect(model, server, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(url=server.url, **rollout):
            recipe = recipe_for(model, tmp_path, [url], **rollout)
            engine = stack.enter_context(vllm_engine(recipe, WEIGHTS))
            engine.load(0)
            server.asked.clear()
            return engine, EpisodeRunner(recipe, open_pretrained(str(model), "model"))

        yield start


@contextlib.contextmanager
def descriptors(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def tasks(groups, members):
    prompts = [Prompt(content="", token_ids=np.int32([5] * (1 + group % 7))) for group in range(groups)]
    return [
        Task(group=group, member=member, prompt=prompt, temperature=1, max_tokens=20)
        for group, prompt in enumerate(prompts)
        for member in range(members)
    ]


def test_a_group_is_one_request_and_each_member_gets_the_sample_of_its_own_seed(connect, server):
    engine, runner = connect()
    samples = runner.play(engine, tasks(9, 4), lambda _: None)()
    assert [sample.group for sample in samples] == [group for group in range(9) for _ in range(4)]
    assert [asked["n"] for asked in server.asked] == [4] * 9
    expected = [[[*tokens_of(asked["seed"] + member, 2), END] for member in range(4)] for asked in server.asked]
    got = [sample.sequences[0].response.tolist() for sample in samples]
    assert sorted(got[start : start + 4] for start in range(0, 36, 4)) == sorted(expected)


def test_two_rounds_of_dialogues_keep_within_their_descriptors_and_threads(connect, server, monkeypatch, caplog):
    monkeypatch.setattr(episodes, "SERVER_THREADS", 8)
    with monkeypatch.context() as patch:  # not a real limit: this process holds the server's and other tests' sockets
        patch.setattr(resource, "getrlimit", lambda _: (256, 256))
        engine, runner = connect(environment={"factory": "tests.samplers.vllm.user_code:ThreeTurns"})
    server.call(server.open.clear)
    before, threads = threading.active_count(), []
    rounds = [runner.play(engine, tasks(80, 2), lambda _: threads.append(threading.active_count())) for _ in range(2)]
    wait_for(lambda: server.running == 128)
    server.call(server.open.set)
    assert [len(sample.turns) for wait in rounds for sample in wait()] == [3] * 320
    assert server.most_running == 128 and max(threads) <= before + 2 * 8  # a thread outlasts its call for a moment
    assert "Leaving out" not in caplog.text and caplog.text.count("get 128 requests at once") == 1


def test_episodes_start_in_order_and_a_bounded_number_at_once(connect, monkeypatch):
    monkeypatch.setattr(router, "EPISODES_PER_SERVER", 5)
    engine, _ = connect()
    started, live = [], set()

    def episode(number):
        async def play(sampler):
            started.append(number)
            live.add(number)
            others = len(live)
            await sampler.sample(request(seed=10 * number))
            live.remove(number)
            return others

        return play

    rounds = [engine.play([episode(number) for number in range(start, start + 20)]) for start in (0, 20)]
    assert max(most for wait in rounds for most in wait()) == 5
    assert started == list(range(40))


def test_ctrl_c_ends_the_episodes_that_were_waited_for(connect, monkeypatch):
    engine, _ = connect()
    began, ended = threading.Event(), threading.Event()

    async def endless(sampler):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    def interrupted(future):
        began.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(engine_module, "wait_for", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.play([endless])()
    wait_for(ended.is_set)


def test_the_trainers_own_lack_of_descriptors_is_not_the_servers_fault(connect, caplog):
    engine, _ = connect()
    with descriptors(3), pytest.raises(RunError, match="too many open files"):
        generate(engine, request())
    assert generate(engine, request(seed=3))[0].tokens.tolist() == tokens_of(3, 12)
    assert "Leaving out" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": None}, "does not answer as vLLM"),
        ({"logprobs": {"token_logprobs": [0]}}, "12 tokens with 1 logprobs"),
        ({"finish_reason": "abort"}, "ended a sample with 'abort'"),
    ],
)
def test_a_spoilt_answer_is_asked_for_again_and_then_costs_the_server(connect, server, change, message):
    engine, _ = connect()
    server.spoil = lambda choice: choice | change
    with pytest.raises(RunError, match=f"No vLLM server is left.\n.*{message}"):
        generate(engine, request(), count=2)
    assert len(server.asked) == 3


@pytest.mark.parametrize(("user", "expected"), [("", "Bearer key"), ("me:word@", "Basic bWU6d29yZA==")])
def test_a_password_in_the_url_wins_over_the_key(connect, server, monkeypatch, user, expected):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    connect(server.url.replace("//", f"//{user}"))
    assert server.authorizations == {expected}


class LastToEnd:
    """The first episode to take a step waits until every other has ended."""

    first, ended = threading.Lock(), threading.Semaphore(0)

    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        if self.first.acquire(blocking=False):
            return rlhf.Reply(done=True, reward=sum(self.ended.acquire(timeout=60) for _ in range(39)))
        return rlhf.Reply("7", done=self.turns == 4)


def test_one_slow_episode_holds_up_no_other(connect):
    engine, runner = connect(environment={"factory": f"{__name__}:LastToEnd"})
    samples = runner.play(engine, tasks(10, 4), lambda _: LastToEnd.ended.release())()
    assert sorted((len(one.turns), one.environment_reward) for one in samples) == [(1, 39)] + [(4, 0)] * 39
