import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise, repeat

import pytest

from reward_server.protocol import MAX_BODY_BYTES
from rlhf.config import dump_recipe
from rlhf.rewards import balancing
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.errors import InputError, RunError
from tests.support.models import WORDS, weights_of, write_model
from tests.support.scoring import Proxy, Server, eventually, recipe, rewards, sample

pytestmark = pytest.mark.integration


def client(*urls, **settings):
    return Scorer(recipe({"verifier": "echo", "url": list(urls), **settings}))


def test_samples_go_out_in_batches_before_anyone_waits(server):
    samples = [sample(number) for number in range(100)]
    with Proxy(server) as proxy, client(proxy.url) as scorer:
        for one in samples:
            scorer.start(one)
        eventually(lambda: sum(len(json.loads(body)["items"]) for body in proxy.bodies) == 100)
        sent = len(proxy.bodies)
        metrics = scorer.finish(samples, 1)
        assert len(proxy.bodies) == sent < 50
    assert [one.reward for one in samples] == list(range(100))
    assert (samples[7].rewards, samples[7].details) == ({"echo": 7}, {"echo": "read 7"})
    assert metrics["reward/echo/mean"] == 49.5


def test_threads_get_their_own_scores(server):
    lists = [list(range(start, start + 37)) for start in range(0, 800, 100)]
    with client(server.url, concurrency=2) as scorer, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda numbers: rewards(scorer, numbers), lists)) == lists


def test_requests_are_bounded_and_leaving_releases_whoever_waits(server):
    with Proxy(server, repeat("hang")) as proxy, ThreadPoolExecutor(2) as threads:
        with client(proxy.url, concurrency=3) as scorer:
            waiting = [threads.submit(rewards, scorer, range(200)) for _ in range(2)]
            eventually(lambda: len(proxy.bodies) >= 3)
        assert all(isinstance(thread.exception(30), RunError) for thread in waiting)
        assert len(proxy.bodies) == 3


def test_passing_faults_are_retried_with_pauses(server):
    faults = [(503, "busy"), (503, "busy"), "drop", (429, "full", {"Retry-After": "1"})]
    with Proxy(server, faults) as proxy, client(proxy.url) as scorer:
        assert rewards(scorer, [1]) == [1]
    pauses = [later - earlier for earlier, later in pairwise(proxy.arrivals)]
    assert all(pause >= least for pause, least in zip(pauses, (0.05, 0.1, 0.2, 1), strict=True))


def test_a_refusal_is_shown_and_not_retried(server):
    with Proxy(server, [(422, "no such field")]) as proxy, client(proxy.url) as scorer:
        with pytest.raises(RunError, match=f"{proxy.url} answers 422 'no such field'"):
            rewards(scorer, [1])
        assert len(proxy.bodies) == 1


@pytest.mark.parametrize("fault", ["hang", "drop", (500, "oops"), (429, "full", {"Retry-After": "9999"})])
def test_a_lasting_outage_names_the_url_without_its_password(fault, server, caplog):
    with Proxy(server, repeat(fault)) as proxy, client(proxy.url.replace("//", "//me:secret@"), timeout=1) as scorer:
        with pytest.raises(RunError, match=f"{proxy.url} has answered nothing for 1 s") as raised:
            rewards(scorer, range(40))
        assert "secret" not in str(raised.value) + caplog.text


@pytest.mark.slow
def test_by_default_a_silent_service_stops_the_run_within_two_minutes(server):
    with Proxy(server, repeat("hang")) as proxy, ThreadPoolExecutor(1) as threads, client(proxy.url) as scorer:
        assert proxy.url in str(threads.submit(rewards, scorer, range(300)).exception(120))


def test_a_service_that_answers_only_errors_is_an_outage(server):
    with client(server.url, timeout=1) as scorer, pytest.raises(RunError, match=f"{server.url} has failed on every"):
        eventually(lambda: any(rewards(scorer, ["no number"] * 8)))


def test_a_batch_that_is_slower_than_the_timeout_is_no_outage(server):
    samples = [sample(number, reference=0.4) for number in range(12)]
    with client(server.url, timeout=2) as scorer:
        scorer.finish(samples, 1)
    assert [one.reward for one in samples] == list(range(12))


def test_a_failed_item_is_unscored_and_not_wrong(server, caplog):
    samples = [sample(0), sample("no number"), sample(1), sample("1" + " " * MAX_BODY_BYTES)]
    with client(server.url) as scorer:
        metrics = scorer.finish(samples, 1)
    assert [one.reward for one in samples] == [0, None, 1, None]
    assert [one.failure for one in samples] == [None, "response", None, "outage"]
    assert "ValueError" in samples[1].details["echo"]
    assert (metrics["reward/echo/errors"], metrics["reward/echo/mean"]) == (2, 0.5)
    assert "a.jsonl, line 3 is unscored" in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        '{"results": []}',
        '{"results": [{"reward": NaN, "status": "ok"}]}',
        '{"results": [{"reward": null, "status": "ok"}]}',
        '{"results": [{"reward": 0, "status": "error"}]}',
        "<html>",
        "[1]",
    ],
)
def test_a_reply_without_a_usable_score_is_an_error(body, server):
    with Proxy(server, [(200, body)]) as proxy, client(proxy.url) as scorer:
        one = sample(1)
        assert scorer.finish([one], 1)["reward/echo/errors"] == 1
    assert one.reward is None


def test_a_batch_too_large_for_a_proxy_is_split(server):
    with Proxy(server, [(413, "too large")]) as proxy, client(proxy.url) as scorer:
        assert rewards(scorer, range(8)) == list(range(8))


@pytest.mark.parametrize("fault", [None, "hang", "drop"])
def test_replicas_share_the_work_and_cover_for_each_other(fault, server):
    with Proxy(server, repeat(fault)) as first, Proxy(server) as second:
        with client(first.url, second.url, timeout=3) as scorer:
            assert rewards(scorer, range(100)) == list(range(100))
            asked = len(first.bodies)
            assert rewards(scorer, range(100)) == list(range(100))
        assert asked and second.bodies
        assert fault != "hang" or len(first.bodies) == asked


def test_a_restart_in_the_middle_changes_no_score():
    samples = [sample(number, reference=0.02) for number in range(96)]
    with Server() as first, client(first.url) as scorer:
        for one in samples:
            scorer.start(one)
        scorer.finish(samples[:1], 1)
        first.process.kill()
        first.process.wait()
        with Server(first.port):
            scorer.finish(samples[1:], 1)
    assert [one.reward for one in samples] == list(range(96))


@pytest.mark.parametrize("listens", [False, True])
def test_a_dead_url_is_an_error_at_start_up(listens, server):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        with pytest.raises(InputError, match=rf"rewards\.0\.url: nothing answers at {url}"):
            client(server.url, url, timeout=1).__enter__()


def test_a_verifier_that_is_not_served_is_an_error_at_start_up(server):
    with pytest.raises(InputError, match=r"rewards\.0\.verifier: .* does not serve 'math', only \['echo'\]"):
        Scorer(recipe({"verifier": "math", "url": server.url})).__enter__()


def test_the_token_comes_from_the_environment_or_the_url(monkeypatch):
    with Server(token="s@cret") as guarded:
        monkeypatch.delenv("REWARD_SERVER_TOKEN", raising=False)
        with pytest.raises(InputError, match=r"401.*Set REWARD_SERVER_TOKEN"):
            client(guarded.url).__enter__()
        with client(guarded.url.replace("//", "//:s%40cret@")) as scorer:
            assert rewards(scorer, [1]) == [1]
        monkeypatch.setenv("REWARD_SERVER_TOKEN", "s@cret")
        with client(guarded.url + "/") as scorer:
            assert rewards(scorer, [2]) == [2]


ADDRESSES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.fixture
def scaled(server, monkeypatch):
    """`scaled(*faults)` gives a scorer for one name, and a proxy on each of its first addresses."""
    resolve = socket.getaddrinfo

    def resolve_the_name(host, *arguments, **options):
        hosts = ADDRESSES if host in ("scaled.localhost", b"scaled.localhost") else [host]
        return [entry for each in hosts for entry in resolve(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_the_name)
    with ExitStack() as stack:

        def start(*faults, **settings):
            proxies = []
            for address, own in zip(ADDRESSES, faults, strict=False):
                port = proxies[0].server_port if proxies else 0
                proxies.append(stack.enter_context(Proxy(server, own, (address, port))))
            entry = {"verifier": "echo", "url": f"http://scaled.localhost:{proxies[0].server_port}", **settings}
            return stack.enter_context(Scorer(recipe(entry))), proxies

        yield start


def score_one_by_one(scorer, count):
    assert [rewards(scorer, [number]) for number in range(count)] == [[number] for number in range(count)]


def test_each_address_gets_an_equal_share(scaled):
    scorer, proxies = scaled((), (), ())
    score_one_by_one(scorer, 12)
    assert [len(proxy.bodies) for proxy in proxies] == [4, 4, 4]


def test_a_lookup_that_hangs_keeps_the_old_addresses(scaled, monkeypatch):
    monkeypatch.setattr(balancing, "_RESOLVE_EVERY_SECONDS", 0)
    scorer, proxies = scaled((), (), (), timeout=10)
    resolve, released = socket.getaddrinfo, threading.Event()

    def hang_on_the_name(host, *arguments, **options):
        if host == "scaled.localhost":
            released.wait()
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", hang_on_the_name)
    monkeypatch.setattr(balancing, "_RESOLVE_TIMEOUT_SECONDS", 0.05)
    try:
        score_one_by_one(scorer, 3)
    finally:
        released.set()
    assert [len(proxy.bodies) for proxy in proxies] == [1, 1, 1]


def test_an_address_that_does_not_listen_costs_no_failure(scaled, caplog):
    scorer, proxies = scaled((), ())
    score_one_by_one(scorer, 12)
    assert all(len(proxy.bodies) >= 5 for proxy in proxies) and not caplog.records


@pytest.mark.parametrize("fault", ["drop", "hang", (503, "stopping")])
def test_a_failing_address_is_left_out(scaled, fault):
    scorer, (_, failing, _) = scaled((), repeat(fault), (), timeout=4)
    for _ in range(6):
        assert rewards(scorer, [1, 2]) == [1, 2]
    assert 1 <= len(failing.bodies) <= 2


@pytest.mark.slow
def test_a_run_whose_service_is_restarted_ends_with_the_same_weights(tmp_path):
    model = write_model(tmp_path / "model", words=[word.removeprefix("w") for word in WORDS])
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "7", "answer": 0.05}))

    def train(name, url):
        settings = recipe(
            {"verifier": "echo", "url": url},
            model={"name": str(model)},
            output_dir=name,
            rollout={"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 1},
            optimizer={"lr": 1e-3},
            train={"steps": 8},
        )
        (tmp_path / f"{name}.yaml").write_text(dump_recipe(settings))
        with (tmp_path / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "rlhf", "train", f"{name}.yaml"]
            return subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)

    def has(file, text):
        assert trainer.poll() is None, (tmp_path / "disturbed.log").read_text()
        return (tmp_path / file).exists() and text in (tmp_path / file).read_text()

    with Server() as server:
        assert train("calm", server.url).wait(300) == 0, (tmp_path / "calm.log").read_text()
        trainer = train("disturbed", server.url)
        eventually(lambda: has("disturbed/metrics.jsonl", "\n"), 300)
        server.process.kill()
        eventually(lambda: has("disturbed.log", "trying"))
    with Server(server.port):
        assert trainer.wait(300) == 0
    calm, disturbed = (weights_of(tmp_path / name / "model") for name in ("calm", "disturbed"))
    assert calm.equal(disturbed) and not calm.equal(weights_of(model))
