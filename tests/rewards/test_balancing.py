"""One URL whose host has several addresses, as a scaled Compose service has."""

import socket
import threading
from contextlib import ExitStack
from itertools import repeat

import pytest

from rlhf.rewards import Scorer, balancing
from tests.support.scoring import Proxy, recipe, rewards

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
