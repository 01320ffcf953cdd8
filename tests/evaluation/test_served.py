"""`rlhf eval` on `rollout.urls`, with a stand-in for the server. tests/samplers/vllm has the same on real ones."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rlhf
from tests.support.runs import live_settings, read_rows, write_rows

TOKENS = [7, 8]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [{"id": "theirs", "max_model_len": 64}]}
        self.send({"/v1/models": models, "/weight_info": {"weight_version": "default"}}.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {
            "finish_reason": "length",
            "token_ids": TOKENS,
            "logprobs": {"token_logprobs": [-1.0] * len(TOKENS)},
            "weight_versions": [{"version": "default"}],
        }
        self.send({"choices": [choice | {"index": index} for index in range(body.get("n", 0))]})

    def send(self, reply):
        self.server.asked.add((self.command, self.path))
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def evaluate(model, folder, url):
    data = {"eval": write_rows(folder / "held_out.jsonl", [{"prompt": "w5 w6"}, {"prompt": "w9"}])}
    rollout = {"engine": "vllm", "urls": [url], "max_new_tokens": len(TOKENS)}
    return rlhf.evaluate(live_settings(model, folder, data=data, rollout=rollout))


def test_a_server_is_sent_prompts_and_nothing_else(tiny, tmp_path, server):
    host = f"127.0.0.1:{server.server_port}"
    evaluate(tiny(), tmp_path, f"http://{host}")
    assert {route for method, route in server.asked if method == "POST"} == {"/v1/completions"}
    assert [row["response"].split() for row in read_rows(tmp_path / "run/eval_samples.jsonl")] == [["w7", "w8"]] * 10
    assert json.loads((tmp_path / "run/eval.json").read_text())["served_at"] == [host]


def test_a_malformed_url_is_explained(tiny, tmp_path):
    with pytest.raises(rlhf.InputError, match="write it as http://host:port"):
        evaluate(tiny(), tmp_path, "http://[::1:8000")
