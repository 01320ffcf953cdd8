"""Starts the installed `reward-server` command, and small HTTP servers that stand in for others."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx


@contextlib.contextmanager
def reward_server(verifiers, *options, env=None, stderr=None):
    """Yields the URL of a server with one worker for each verifier."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [Path(sys.executable).with_name("reward-server"), f"--fd={fd}", "--exit-with-stdin", "--workers=1"]
        command += [f"--verifiers={verifiers}", *(f"--option={option}" for option in options)]
        environment = os.environ | {"REWARD_SERVER_TOKEN": ""} | (env or {})
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr, pass_fds=[fd], env=environment)
    with process:
        httpx.get(f"{url}/health", timeout=300, trust_env=False).raise_for_status()
        yield url


def score(url, verifier, *items):
    reply = httpx.post(f"{url}/v1/verifiers/{verifier}/score", json={"items": items}, timeout=120, trust_env=False)
    return reply.raise_for_status().json()["results"]


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128  # at the default of 5, a burst of connections is reset


@contextlib.contextmanager
def json_server(listing, answer):
    """Yields a URL that gives `listing` to a GET, and `answer(body, headers)`, a status and a reply, to a POST."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, listing)

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers))

        def reply(self, status, body):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with MockServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
