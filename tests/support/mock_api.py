"""A chat API on loopback, whose answers a test chooses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "acme/not-on-any-hub"


def completion(content="4", finish_reason="stop", tokens=3, choice=None, **message):
    first = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [first | (choice or {})], "usage": tokens and {"completion_tokens": tokens}}


def error(status, message="no", **headers):
    return status, {"error": {"message": message}}, headers


def question(body):
    return body["messages"][-1]["content"]


def is_trial(body):
    return "OK" in question(body)


class MockApi(ThreadingHTTPServer):
    """`answer(body)` gives a completion, an `error`, text, or None to hang up."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.key = lambda body: completion(), None
        self.seen, self.paths, self.authorizations = [], set(), set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def asked(self):
        return [body for body in self.seen if not is_trial(body)]

    def handle_error(self, request, client_address):
        pass  # a client that stops hangs up


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({"data": [{"id": MODEL}]} if self.path == "/v1/models" else error(404))

    def do_POST(self):
        api, given = self.server, self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api.seen.append(body)
        api.paths.add(self.path)
        api.authorizations.add(given)
        if api.key and given != f"Bearer {api.key}":
            self._send(error(401, f"Incorrect key: {given}"))
        elif self.path.partition("?")[0] != "/v1/chat/completions" or body["model"] != MODEL:
            self._send(error(404, "Not found"))
        elif (reply := api.answer(body)) is not None:
            self._send(reply)

    def _send(self, reply):
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
