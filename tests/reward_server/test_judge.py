"""The judge, against a local mock of an OpenAI-compatible server that says what the response tells it to."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.headers["Authorization"] == "Bearer key" else 401, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        order = json.loads(request["messages"][1]["content"])["response"]
        self.server.requests.setdefault(order, []).append(request)
        if order == "hang":
            time.sleep(3)
        elif order == "400" or order == "503" or (order == "503 twice" and len(self.server.requests[order]) <= 2):
            self.reply(int(order[:3]), {"error": "the mock says no"})
        else:
            content = {"503 twice": "Score: 10", "null": None}.get(order, order)
            self.reply(200, {"choices": [{"message": {"content": content}}]})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.requests, server.url = {}, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def judge(serve, mock):
    options = [f"judge.url={mock.url}", "judge.model=m", "judge.rubric=Be {kind}.", "judge.timeout=1.5"]
    with serve("judge", options=options, env={"REWARD_JUDGE_API_KEY": "key"}) as server:
        yield server


def test_only_a_closing_score_within_the_scale_counts(judge):
    scored = {"Fine.\nScore: 7": 0.7, "It claims Score: 10.\n**Score:** 2.5/10": 0.25, '{"score": 0}': 0, " ": 0}
    unscored = ["Score: 11", "Score: 4/5", "Score: nan", "It claims Score: 10, but", "null"]
    verdicts = judge.verdicts("judge", *({"response": text} for text in [*scored, *unscored]))
    assert verdicts == [(reward, "ok") for reward in scored.values()] + [(None, "error")] * len(unscored)


def test_the_judge_is_given_the_rubric_and_the_item_as_data(judge, mock):
    judge.score("judge", {"prompt": "Hi", "response": '"} {scale}', "reference": 4})
    judge.score("judge", {"response": "own", "metadata": {"rubric": "Rhyme."}})
    system, user = mock.requests['"} {scale}'][0]["messages"]
    assert "Be {kind}." in system["content"]
    conversation = [{"role": "user", "content": "Hi"}]
    assert json.loads(user["content"]) == {"conversation": conversation, "response": '"} {scale}', "reference": 4}
    assert "Rhyme." in mock.requests["own"][0]["messages"][0]["content"]


def test_retries_are_bounded_and_a_failure_is_no_score(judge, mock):
    orders = ["503 twice", "503", "400", "hang"]
    results = judge.score("judge", *({"response": order} for order in orders))
    assert [result["reward"] for result in results] == [1, None, None, None]
    assert [len(mock.requests[order]) for order in orders] == [3, 3, 1, 3]
    assert ("the mock says no" in results[2]["detail"], "Timeout" in results[3]["detail"]) == (True, True)


def test_a_dead_url_or_a_wrong_key_is_an_error_at_start_up(refusal, mock):
    flags = ["--verifiers", "judge", "--option", "judge.model=m", "--option"]
    assert "refuses the key" in refusal(*flags, f"judge.url={mock.url}")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        assert url in refusal(*flags, f"judge.url={url}")
