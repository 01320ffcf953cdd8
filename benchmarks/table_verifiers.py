"""The sides of the table's verifier rows: `reward-server`, and a plain route, sent the same items over REST."""

import json
import os
import random
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
import psutil
from table_inputs import Case
from table_processes import peak_gib
from table_verdicts import ITEMS

from rlhf.runtime.processes import ChildProcess

BATCH, CONNECTIONS = 16, 8
PHASE_SECONDS = 1.0  # at least, to warm up and to time, since one round may take only milliseconds


@contextmanager
def serving(arguments: list[str], **variables: str) -> Iterator[tuple[str, int]]:
    """Run a Python module that serves on an inherited socket, and yield its URL and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn omits it on an inherited socket
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", *arguments, "--fd", str(listener.fileno())]
        server = ChildProcess(command, pass_fds=[listener.fileno()], env=os.environ | variables)
    try:
        yield url, server.process.pid
    finally:
        server.stop(grace_seconds=5)


def uvicorn(app: str, workers: int = 1) -> list[str]:
    flags = ["--app-dir", str(Path(__file__).parent), "--log-level", "warning", "--workers", str(workers)]
    return ["uvicorn", "--factory", f"plain_routes:{app}", *flags]


def options_of(verifier: str, case: Case, stack: ExitStack) -> dict[str, str]:
    """Return the options that both sides' servers get. A judge's stand-in model is started on `stack`."""
    if verifier == "judge":
        url, _ = stack.enter_context(serving(uvicorn("judge_app")))
        return {"url": f"{url}/v1", "model": "stand-in"}
    return {"model": case.model} if verifier == "reward_model" else {}


def reward_server(case: Case, verifier: str) -> dict:
    with ExitStack() as stack:
        flags = [f"--option={verifier}.{key}={value}" for key, value in options_of(verifier, case, stack).items()]
        url, pid = stack.enter_context(serving(["reward_server", "--verifiers", verifier, *flags]))
        return time_scoring(case, verifier, url, pid, checks=verifier != "reward_model")


def plain_route(case: Case, verifier: str, scorer: str) -> dict:
    """Time one of `plain_routes.SCORERS` on the verifier's items, with a process for each core if it needs them."""
    workers = len(os.sched_getaffinity(0)) if scorer in ("math", "reasoning_gym") else 1
    with ExitStack() as stack:
        route = json.dumps([scorer, options_of(verifier, case, stack)])
        url, pid = stack.enter_context(serving(uvicorn("scoring_app", workers), PLAIN_ROUTE=route))
        return time_scoring(case, verifier, url, pid, checks=scorer not in ("empty", "reward_model"))


def time_scoring(case: Case, verifier: str, url: str, pid: int, checks: bool) -> dict:
    """Time rounds of new items, so that no verdict comes from a cache. If it `checks`, every verdict must be right."""

    def time_round(name: str) -> float:
        rng = random.Random(f"{case.seed} {name}")
        labels = [rng.random() < 0.5 for _ in range(case.size.count)]
        items = [ITEMS[verifier](rng, case.size, label) for label in labels]
        started = time.perf_counter()
        given = rewards(client, verifier, items)
        seconds = time.perf_counter() - started
        for item, label, reward in zip(items, labels, given, strict=True):
            if reward is None or (checks and reward != label):
                raise RuntimeError(f"the reward is {reward} for {item}")
        return seconds

    def time_phase(name: str, at_least: int) -> list[float]:
        seconds, end = [], time.monotonic() + PHASE_SECONDS
        while len(seconds) < at_least or time.monotonic() < end:
            seconds.append(time_round(f"{name} {len(seconds)}"))
        return seconds

    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        client.get("/health")  # any answer shows that the server has started
        time_round("first")  # workers import on their first items
        time_phase("warm-up", 1)
        seconds = time_phase("timed", case.steps - 1)
    return {"seconds": median(seconds), "peak_gib": peak_of_family(pid), "rounds": seconds}


def rewards(client: httpx.Client, verifier: str, items: list[dict]) -> list[float | None]:
    def post(start: int) -> list[dict]:
        reply = client.post(f"/v1/verifiers/{verifier}/score", json={"items": items[start : start + BATCH]})
        return reply.raise_for_status().json()["results"]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [result["reward"] for results in pool.map(post, range(0, len(items), BATCH)) for result in results]


def peak_of_family(pid: int) -> float:
    """Add up the peak memory of a process and its live descendants. Pages that they share count in each."""
    total = peak_gib(pid)
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(OSError, TypeError):  # it has just ended
            total += peak_gib(child.pid)
    return total
