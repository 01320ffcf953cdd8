"""Starts a real reward server for a test."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

PROGRAM = (sys.executable, "-m", "reward_server")
MISBEHAVING = f"odd={Path(__file__).with_name('misbehaving_verifier.py')}:verify"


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
    """A real server, on a socket that it inherits. `odd` names the verifier in misbehaving_verifier.py."""
    names = ",".join(MISBEHAVING if name == "odd" else name for name in verifiers.split(","))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [*program, "--fd", str(listener.fileno()), "--exit-with-stdin"]
        command += ["--verifiers", names, "--workers", "2", *flags, *(f"--option={option}" for option in options)]
        inherited = {name: value for name, value in os.environ.items() if name != "REWARD_SERVER_TOKEN"}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=inherited | (env or {}), cwd=cwd
        )
    # The client closes no idle connection, since httpx may close one that another thread has just taken.
    limits = httpx.Limits(max_keepalive_connections=None, keepalive_expiry=None)
    with process, httpx.Client(base_url=url, timeout=120, trust_env=False, limits=limits) as http:
        http.get("/health").raise_for_status()
        yield Server(process, http)
