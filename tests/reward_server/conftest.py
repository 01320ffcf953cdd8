import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

PROGRAM = (sys.executable, "-m", "reward_server")
MISBEHAVING = f"odd={Path(__file__).with_name('misbehaving.py')}:verify"


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client

    def score(self, verifier, *items):
        reply = self.http.post(f"/v1/verifiers/{verifier}/score", json={"items": items})
        return reply.raise_for_status().json()["results"]

    def verdicts(self, verifier, *items):
        return [(result["reward"], result["status"]) for result in self.score(verifier, *items)]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def programs(self, folder):
        """The sandboxed processes that work in or under `folder`."""
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(folder):
                    found.append(process)
        return found


@contextlib.contextmanager
def running(verifiers, *flags, options=(), env=None, cwd=None, program=PROGRAM) -> Iterator[Server]:
    """A real server, on a socket that it inherits. `odd` names the verifier in misbehaving.py."""
    names = ",".join(MISBEHAVING if name == "odd" else name for name in verifiers.split(","))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [*program, "--fd", str(listener.fileno()), "--exit-with-stdin"]
        command += ["--verifiers", names, "--workers", "2", *flags, *(f"--option={option}" for option in options)]
        inherited = {name: value for name, value in os.environ.items() if name != "REWARD_SERVER_TOKEN"}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=inherited | (env or {}), cwd=cwd
        )
    with process, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        http.get("/health").raise_for_status()
        yield Server(process, http)


@pytest.fixture(scope="session")
def serve():
    return running


@pytest.fixture(scope="session")
def server():
    options = ["code.timeout=1.5", "code.memory_mb=512", "odd.timeout=0.5", "odd.memory_mb=128", "rate.mode=pass_rate"]
    with running(
        "math,code,rate=code,patient=code,instructions,format,odd", options=options, env={"SECRET": "hunter2"}
    ) as server:
        yield server


@pytest.fixture(scope="session")
def eventually():
    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    return wait_for


@pytest.fixture(scope="session")
def refusal():
    """Runs the command, which must exit with 2, and returns its message."""

    def run(*flags, **popen):
        command = [*PROGRAM, "--port", "0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **popen)
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    return run
