"""A real reward server, and a proxy in front of it that injects faults."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np

from rlhf.config import load_recipe
from rlhf.types import Prompt, Sample, TokenSequence

ECHO = f"echo={Path(__file__).with_name('echo_verifier.py')}:echo"


def recipe(*rewards, **settings):
    return load_recipe({"model": {"name": "m"}, "data": {"train": "a.jsonl"}, "rewards": list(rewards)} | settings)


def sample(response, reference=None, content="Well?", environment_reward=0.0, **metadata):
    prompt = Prompt(
        content=content, token_ids=np.int32([1]), reference=reference, metadata=metadata, origin="a.jsonl, line 3"
    )
    return Sample(
        group=0,
        prompt=prompt,
        response=str(response),
        sequences=[TokenSequence(prompt.token_ids, np.int32([5, 6]))],
        finish_reason="stop",
        environment_reward=environment_reward,
    )


def rewards(scorer, responses):
    samples = [sample(response) for response in responses]
    scorer.finish(samples, 1)
    return [one.reward for one in samples]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, port=0, token=""):
        with socket.create_server(("127.0.0.1", port)) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, "-m", "reward_server", f"--fd={fd}", f"--verifiers={ECHO}", "--workers=2"]
            environment = os.environ | {"REWARD_SERVER_TOKEN": token}
            self.process = subprocess.Popen(
                [*command, "--exit-with-stdin"], stdin=subprocess.PIPE, pass_fds=[fd], env=environment
            )
        self.url = f"http://127.0.0.1:{self.port}"
        httpx.get(f"{self.url}/health", timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)


class Proxy(ThreadingHTTPServer):
    """Each score request takes the next of `faults`: None passes, "hang", "drop", or (status, body[, headers])."""

    request_queue_size = 64

    def __init__(self, server, faults=(), address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.url, self.upstream = f"http://{address[0]}:{self.server_port}", server.port
        self.faults, self.bodies, self.arrivals = iter(faults), [], []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._forward(None)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        self.server.arrivals.append(time.monotonic())
        match next(self.server.faults, None):
            case None:
                self._forward(body)
            case "hang":
                self.server.closing.wait()
            case (status, text, *headers):
                self._reply(status, text.encode(), *headers)

    def _forward(self, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        self._reply(reply.status, reply.read())
        upstream.close()

    def _reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
