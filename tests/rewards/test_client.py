import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, repeat

import pytest

from reward_server.protocol import MAX_BODY_BYTES
from rlhf.rewards import Scorer
from rlhf.runtime.errors import InputError, RunError
from tests.support.scoring import Proxy, Server, eventually, recipe, rewards, sample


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
