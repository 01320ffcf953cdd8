"""Verdicts per second of reward-server, beside math-verify behind a plain FastAPI route.

    python benchmarks/verifiers.py FILE.jsonl [FILE.jsonl ...]

A row has `verifier`, `prompt`, `response`, `reference` and `correct`. Every round starts new servers, so that no
answer comes from a cache, and sends them a little other work first.
"""

import argparse
import json
import logging
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

BATCH, CONNECTIONS = 16, 8
WARM_UP = {
    "math": {"response": r"\boxed{\frac{\sqrt{97}}{89}}", "reference": "97"},
    "code": {"response": "def f(): return 97", "reference": {"asserts": ["assert f() == 97"]}},
}
Row = dict[str, Any]


def baseline() -> Any:
    """Build an app that scores with math-verify. Its route is async, as the time limits need the main thread."""
    from fastapi import FastAPI
    from math_verify import parse, verify

    logging.disable(logging.WARNING)
    app = FastAPI()

    @app.post("/v1/verifiers/math/score")
    async def score(request: dict[str, list[Row]]) -> dict[str, list[Row]]:
        def is_right(item: Row) -> bool:
            reference = str(item["reference"]).rpartition("####")[2].strip()
            return verify(parse(f"${reference}$"), parse(item["response"]))

        return {"results": [{"reward": float(is_right(item))} for item in request["items"]]}

    return app


@contextmanager
def serving(arguments: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn omits it on an inherited socket
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", *arguments, "--fd", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            yield client
    finally:
        server.terminate()
        server.wait()


def rewards(client: httpx.Client, verifier: str, rows: list[Row]) -> list[float | None]:
    def post(start: int) -> list[Row]:
        items = [{key: row.get(key) for key in ("prompt", "response", "reference")} for row in rows[start:][:BATCH]]
        return (
            client.post(f"/v1/verifiers/{verifier}/score", json={"items": items}).raise_for_status().json()["results"]
        )

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [result["reward"] for results in pool.map(post, range(0, len(rows), BATCH)) for result in results]


def measure(arguments: list[str], verifier: str, rows: list[Row]) -> tuple[float, float]:
    """Start a server, and return its verdicts per second and the share of them that agree with the labels."""
    with serving(arguments) as client:
        rewards(client, verifier, [WARM_UP.get(verifier, rows[0])] * BATCH * CONNECTIONS)
        started = time.perf_counter()
        given = rewards(client, verifier, rows)
        rate = len(rows) / (time.perf_counter() - started)
    return rate, statistics.fmean(reward == row["correct"] for reward, row in zip(given, rows, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--baseline-workers", type=int, default=1, help="uvicorn processes for the baseline")
    args = parser.parse_args()
    plain_route = ["uvicorn", "--factory", f"{Path(__file__).stem}:baseline", "--app-dir", str(Path(__file__).parent)]
    plain_route += ["--log-level", "warning", "--workers", str(args.baseline_workers)]

    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    for path in args.files:
        rows = list(map(json.loads, path.read_bytes().splitlines()))
        verifier = rows[0]["verifier"]
        servers = [["reward_server", "--verifiers", verifier], *([plain_route] if verifier == "math" else [])]
        rounds = [[measure(server, verifier, rows) for server in servers] for _ in range(args.rounds)]
        ours, *theirs = (tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
        line = f"{path.name}: {ours[0]:.0f}/s, {ours[1]:.1%} agree"
        for rate, agreement in theirs:
            line += f"; math-verify {rate:.0f}/s, {agreement:.1%} agree; {ours[0] / rate:.1f}×"
        print(line, flush=True)


if __name__ == "__main__":
    main()
