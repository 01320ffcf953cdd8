"""The reward server that a run starts for verifiers that have no URL."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import Any

import httpx
from tenacity import RetryError, Retrying, retry_if_exception_type, wait_fixed

from reward_server.protocol import TOKEN_VARIABLE
from reward_server.secrets import redact
from rlhf.config.rewards import RewardConfig
from rlhf.rewards.gpus import assign_gpus
from rlhf.runtime.errors import InputError
from rlhf.runtime.forks import close_in_forks

_MAX_WORKERS = 16
_RESTARTS = 3
_EXIT_SECONDS = 3


class EmbeddedServer:
    """Serves each entry under its key. It ends when its standard input closes, so it cannot outlive this process."""

    def __init__(self, entries: dict[str, RewardConfig]) -> None:
        options, self._variables = assign_gpus(entries)
        self.token = secrets.token_urlsafe()  # other users of this machine can reach the port too
        # This process keeps the socket, so that the URL holds across a restart.
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        close_in_forks(self._listener)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.workers = workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._command = [sys.executable, "-P", "-m", "reward_server", "--exit-with-stdin", f"--workers={workers}"]
        self._command += [f"--fd={self._listener.fileno()}", f"--verifiers={_served(entries)}"]
        for number, (key, value) in enumerate(_settings(options).items()):  # any user can read a process's arguments
            self._variables[variable := f"REWARD_SERVER_OPTION_{number}"] = value
            self._command.append(f"--option={key}=${{env:{variable}}}")
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._lock = threading.Lock()
        self._closed = False
        self._process = self._spawn()

    def wait_until_ready(self) -> None:
        """Has no deadline, as a reward model may have to be downloaded first."""
        retrying = Retrying(
            retry=retry_if_exception_type(httpx.TransportError),
            stop=lambda _: self._process.poll() is not None,
            wait=wait_fixed(0.05),
        )
        with httpx.Client(trust_env=False, verify=False, timeout=0.5) as client, contextlib.suppress(RetryError):
            retrying(client.get, f"{self.url}/health")
            threading.Thread(target=self._restart_when_it_dies, daemon=True).start()
            return
        self._log.seek(0)
        raise InputError(f"rewards: the run's reward server did not start.\n{redact(self._log.read())[-2000:].strip()}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end()
        self._listener.close()
        self._log.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | self._variables | {TOKEN_VARIABLE: self.token},
            pass_fds=[self._listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the trainer, which may still want this step's scores
        )
        close_in_forks(process.stdin)
        return process

    def _end(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _restart_when_it_dies(self) -> None:
        for _ in range(_RESTARTS):
            self._process.wait()
            with self._lock:
                if self._closed:
                    return
                self._end()
                self._process = self._spawn()


def _served(entries: dict[str, RewardConfig]) -> str:
    return ",".join(f"{name}={entry.kind}" for name, entry in entries.items())


def _settings(options: dict[str, dict[str, Any]]) -> dict[str, str]:
    return {f"{name}.{key}": json.dumps(value) for name, own in options.items() for key, value in own.items()}
