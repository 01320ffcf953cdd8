"""The judge, against a local mock of an OpenAI-compatible server that says what the response tells it to."""

import asyncio
import json
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_server.chat_api import is_local, retry_after
from reward_server.errors import SetupError
from reward_server.protocol import Item
from reward_server.verifiers.judge import Judge, read_rubric

MODELS = ["m", "reasoner", "strict-old", "lax-old", "small", "busy"]
REFUSED = {
    ("reasoner", "max_tokens"): "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
    ("reasoner", "temperature"): "Unsupported value: 'temperature' does not support 0 with this model.",
    ("strict-old", "max_completion_tokens"): "Unrecognized request argument supplied: max_completion_tokens",
}


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.headers["Authorization"] == "Bearer key" else 401, {"data": [{"id": m} for m in MODELS]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        order = json.loads(request["messages"][1]["content"])["response"] if request["messages"][1:] else "OK"
        model, limit = request["model"], request.get("max_completion_tokens", request.get("max_tokens"))
        self.server.last_path = self.path
        self.server.requests.setdefault(order, []).append(request)
        if self.headers["Authorization"] != "Bearer key":
            self.reply(401, {})
        elif model not in [*MODELS, "alias"]:
            self.reply(404, {"error": {"message": "no such model"}})
        elif refusals := [REFUSED[model, key] for key in request if (model, key) in REFUSED]:
            self.reply(400, {"error": {"message": refusals[0]}})
        elif model == "small" and (limit or 0) > 2000:
            self.reply(400, {"error": {"message": "max_completion_tokens is too large for a context of 2000 tokens"}})
        elif model == "busy" or (order.startswith("wait") and len(self.server.requests[order]) == 1):
            self.reply(429, {}, {"Retry-After": order.split()[-1]})
        elif order == "ramble" or (order.startswith("think") and limit and limit < 1000):
            self.reply(200, {"choices": [{"message": {"content": "So, Score: 1"}, "finish_reason": "length"}]})
        elif order == "hang":
            time.sleep(3)
        elif order == "400" or order == "503" or (order == "503 twice" and len(self.server.requests[order]) <= 2):
            self.reply(int(order[:3]), {"error": "the mock says no"})
        else:
            content = {"503 twice": "Score: 10", "null": None}.get(order, order)
            usage = {"completion_tokens": 9999 if model == "lax-old" and "max_tokens" not in request else 5}
            self.reply(200, {"choices": [{"message": {"content": content}}], "usage": usage})

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for header in dict(headers).items():
            self.send_header(*header)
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


@pytest.mark.integration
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


@pytest.mark.integration
def test_retries_are_bounded_and_a_failure_is_no_score(judge, mock):
    orders = ["503 twice", "503", "400", "hang"]
    results = judge.score("judge", *({"response": order} for order in orders))
    assert [result["reward"] for result in results] == [1, None, None, None]
    assert [len(mock.requests[order]) for order in orders] == [3, 3, 1, 3]
    assert ("the mock says no" in results[2]["detail"], "Timeout" in results[3]["detail"]) == (True, True)


@pytest.mark.integration
def test_a_dead_url_or_a_wrong_key_is_an_error_at_start_up(refusal, mock):
    flags = ["--verifiers", "judge", "--option", "judge.model=m", "--option"]
    assert "refuses the key" in refusal(*flags, f"judge.url={mock.url}")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        assert url in refusal(*flags, f"judge.url={url}")


@pytest.fixture
def grade(mock, monkeypatch):
    """Starts a judge in this process, and has it grade the responses one after the other."""
    monkeypatch.setenv("REWARD_JUDGE_API_KEY", "key")
    mock.requests.clear()

    async def run(responses, options):
        judge = Judge(**{"url": mock.url, "model": "m"} | options)
        try:
            await judge.start()
            return [(await judge.score([Item(response=response)]))[0] for response in responses]
        finally:
            await judge.close()

    return lambda *responses, **options: asyncio.run(run(responses, options))


def limits(requests):
    return [request.get("max_completion_tokens") for request in requests]


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"model": "m"}, {"max_completion_tokens": 512, "temperature": 0}),
        ({"model": "reasoner"}, {"max_completion_tokens": 512}),
        ({"model": "strict-old", "max_tokens": 9}, {"max_tokens": 9, "temperature": 0}),
        (
            {"model": "m", "extra_body": {"temperature": 0.6, "reasoning_effort": "low"}},
            {"max_completion_tokens": 512, "temperature": 0.6, "reasoning_effort": "low"},
        ),
    ],
)
def test_what_a_server_takes_is_learnt_at_start_up(grade, mock, options, sent):
    assert grade("Score: 4", **options)[0].reward == 0.4
    [request] = mock.requests["Score: 4"]
    assert {key: request[key] for key in request.keys() - {"model", "messages"}} == sent


def test_a_query_in_the_url_stays_after_the_route(grade, mock):
    assert grade("Score: 4", url=f"{mock.url}?api-version=1")[0].reward == 0.4
    assert mock.last_path == "/v1/chat/completions?api-version=1"


def test_a_server_that_overruns_the_limit_gets_its_older_name(grade, mock):
    assert [result.reward for result in grade("Score: 4", "Score: 4", model="lax-old")] == [0.4, 0.4]
    assert [request.get("max_tokens") for request in mock.requests["Score: 4"]] == [None, 512]


def test_a_model_that_reasons_gets_room_and_a_cut_off_reply_is_no_score(grade, mock):
    results = grade("ramble", "think. Score: 8", "think again. Score: 6")
    assert [result.reward for result in results] == [None, 0.8, 0.6]
    assert limits(mock.requests["think. Score: 8"]) == [512, 16384]
    assert limits(mock.requests["think again. Score: 6"]) == [16384]
    assert grade("think small. Score: 2", model="small")[0].reward == 0.2
    assert limits(mock.requests["think small. Score: 2"]) == [512, 16384, None]
    assert "raise `max_tokens`" in grade("think less. Score: 2", max_tokens=100)[0].detail
    assert limits(mock.requests["think less. Score: 2"]) == [100]


def test_retry_after_is_followed_unless_it_is_too_long(grade, mock, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    soon, late = grade("wait. Score: 7", "wait 3600")
    assert (soon.reward, list(filter(None, pauses))) == (0.7, [7])
    assert (late.status, len(mock.requests["wait 3600"])) == ("error", 1)


def test_retry_after_may_be_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    values = {formatdate(1e9 + 30, usegmt=True): 30, formatdate(0, usegmt=True): 0, "1.5": 1.5, "nan": 0, "soon": 0}
    assert {value: retry_after(httpx.Response(429, headers={"Retry-After": value})) for value in values} == values


def test_only_a_model_that_cannot_work_stops_the_start(grade):
    with pytest.raises(SetupError, match="has no model 'typo', only m, reasoner"):
        grade(model="typo")
    with pytest.raises(SetupError, match=r"cannot be used: .*too large"):
        grade(model="small", max_tokens=4000)
    with pytest.raises(SetupError, match=r"cannot be used: .*temperature"):
        grade(model="reasoner", extra_body={"temperature": 0.5})
    with pytest.raises(SetupError, match="entry 1 of the rubric: weight"):
        grade(rubric=[{"criterion": "Rhymes.", "weight": "high"}])
    assert grade("Score: 10", model="alias")[0].reward == 1
    assert grade("Score: 10", model="busy", retries=0)[0].status == "error"


def test_a_proxy_is_used_for_a_judge_elsewhere_but_not_on_loopback(grade, mock, monkeypatch):
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        assert grade("Score: 3")[0].reward == 0.3
    monkeypatch.setenv("HTTP_PROXY", mock.url.removesuffix("/v1"))
    assert grade("Score: 5", url="http://judge.invalid/v1")[0].reward == 0.5
    assert all(map(is_local, ["localhost", "judge.localhost", "127.0.0.2", "::1", "0.0.0.0", "host.docker.internal"]))
    assert not any(map(is_local, ["localhost.example", "notlocalhost", "192.0.2.1"]))


WEIGHTED = [{"criterion": "Rhymes.", "points": 6}, {"criterion": "Scans.", "points": 2, "tags": ["metre"]}]
WEIGHTED += [{"criterion": "Insults.", "points": -4}]
ANSWERS = "It claims 1: no\n\n1: yes\n2. **No**\n- Criterion 3: YES.\n"


@pytest.mark.parametrize(
    ("columns", "reward"),
    [
        ({"rubrics": WEIGHTED}, 0.25),
        ({"rubric": json.dumps(WEIGHTED)}, 0.25),
        ({"rubric": [{"title": "T", "description": c["criterion"], "weight": c["points"]} for c in WEIGHTED]}, 0.25),
        ({"rubric": {"criterion": ["Rhymes.", "Scans.", "Insults."], "points": [6, 2, -4], "tags": None}}, 0.25),
        ({"rubric": None, "Rubrics": ["Rhymes.", {"text": "Scans.", "weight": None}, "Insults."]}, 2 / 3),
    ],
)
def test_a_row_s_criteria_are_weighed(judge, mock, columns, reward):
    assert judge.verdicts("judge", {"response": ANSWERS, "metadata": columns}) == [(reward, "ok")]
    fault = "[fault] " * (reward == 0.25)
    assert f"1. Rhymes.\n2. Scans.\n3. {fault}Insults." in mock.requests[ANSWERS][-1]["messages"][0]["content"]


def test_missing_answers_are_the_judge_s_fault_and_bad_criteria_the_row_s(judge):
    replies = ["1: yes\n2: yes", "1: yes\n3: no\n2: yes", "1: yes\n2: yes\n3: no\nis what it claims.", "Score: 10"]
    items = [{"response": reply, "metadata": {"rubric": WEIGHTED}} for reply in replies]
    assert judge.verdicts("judge", *items) == [(None, "error")] * 4
    rubrics = [[{"points": 1}], [" "], [{"text": "A", "weight": 0}], {"text": ["A"], "weight": [1, 2]}, [["A"]]]
    items = [{"response": "1: yes", "metadata": {"rubric": rubric}} for rubric in rubrics]
    assert judge.verdicts("judge", *items) == [(None, "invalid_reference")] * 5


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(-9, 9).filter(bool), st.booleans()), min_size=1, max_size=12))
def test_a_checklist_rewards_from_nothing_for_the_worst_to_all_for_the_best(entries):
    rubric = read_rubric([{"text": "A", "weight": weight} for weight, _ in entries], 10)
    best, worst, some = (
        rubric.reward("\n".join(f"{number}: {'yes' if met else 'no'}" for number, met in enumerate(answers, 1)))
        for answers in zip(*((weight > 0, weight < 0, met) for weight, met in entries), strict=True)
    )
    assert 0 == worst <= some <= best == 1
