"""A slow reward service is waited for, a dead one is left, and a judge is neither escaped nor a leak."""

import json
import threading
import time

import httpx
import pytest

from tests.support.commands import run_command
from tests.support.runs import live_settings, read_rows, write_recipe
from tests.support.servers import json_server, reward_server, score

pytestmark = pytest.mark.integration

KEY, PASSWORD, OPTION = "sk-judge-0123456789", "pw-in-the-url", "key-in-an-option"
VERIFIERS = """
import time

def slow(response):
    with open(__file__ + ".calls", "a") as file:
        print("call", file=file)
    time.sleep(0.25)
    return len(response)

def leaky(response, api_key):
    if response == "offline":
        raise ConnectionError("no route")
    raise ValueError(f"{response} refused {api_key}")
"""


def train(model, folder, reward, **sections):
    settings = live_settings(model, folder, rewards=[reward], **{"train": {"steps": 1}} | sections)
    status, said = run_command("train", write_recipe(folder / "recipe.yaml", settings))
    assert status == 0, said
    return read_rows(folder / "run" / "rollouts.jsonl")


def service(wait):
    """A service whose reward is the response's length, given once `wait()` returns."""

    def answer(body, _):
        wait()
        return 200, {"results": [{"reward": len(item["response"]), "status": "ok"} for item in body["items"]]}

    return json_server({"verifiers": ["length"]}, answer)


def are_lengths(rows):
    return [row["reward"] for row in rows] == [len(row["response"]) for row in rows]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_service_that_answers_late_but_within_the_timeout_is_waited_for(replicas, tiny, tmp_path):
    requests = []

    def wait():
        requests.append(time.monotonic())
        time.sleep(2.8)

    with service(wait) as first, service(wait) as second:
        reward = {"verifier": "length", "url": [first, second][:replicas], "timeout": 4}
        assert are_lengths(train(tiny(), tmp_path, reward))
    assert replicas > 1 or requests[-1] - requests[0] < 2  # nothing was sent again


def test_a_shared_service_that_answers_all_within_7_s_outlives_a_timeout_of_10(tiny, tmp_path):
    requests = []

    def wait():
        requests.append(time.monotonic())
        time.sleep(7)  # a client that hangs up starts again at the back of the queue

    with service(wait) as url:
        assert are_lengths(train(tiny(), tmp_path, {"verifier": "length", "url": url, "timeout": 10}))
    assert requests[-1] - requests[0] < 5


def test_a_slow_service_that_shows_no_progress_gets_its_items_one_by_one(tiny, tmp_path):
    ended, sizes = threading.Event(), []

    def answer(body, _):
        sizes.append(len(body["items"]))
        ended.wait(0.05 if sizes[-1] == 1 else 60)
        return 200, {"results": [{"reward": len(item["response"]), "status": "ok"} for item in body["items"]]}

    with json_server({"verifiers": ["length"]}, answer) as url:
        try:
            assert are_lengths(train(tiny(), tmp_path, {"verifier": "length", "url": url, "timeout": 2}))
        finally:
            ended.set()
    assert max(sizes) > 1


def test_a_silent_replica_is_left_in_time(tiny, tmp_path):
    ended = threading.Event()
    with service(ended.wait) as silent, service(lambda: None) as working:
        try:
            assert are_lengths(train(tiny(), tmp_path, {"verifier": "length", "url": [silent, working], "timeout": 3}))
        finally:
            ended.set()


@pytest.fixture(scope="module")
def judged():
    """The chats that the judge was sent."""
    return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("services")


@pytest.fixture(scope="module")
def server(folder, judged):
    def judge(body, headers):
        chat = body["messages"]
        judged.append(chat)
        response = json.loads(chat[1]["content"])["response"] if chat[1:] else ""
        if response == "long":
            return 400, {"error": "This model's maximum context length is 8192 tokens"}
        if response == "down":
            return 503, {"error": f"cannot check {KEY}, {PASSWORD} or {headers['Authorization']}"}
        text = "I cannot say." if response == "confuse" or response.startswith("w1") else "Score: 5"
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "length" * (response == "ramble")}]}

    (own := folder / "own.py").write_text(VERIFIERS)
    with json_server({"data": [{"id": "m"}]}, judge) as url, (folder / "log").open("w") as log:
        options = [f"judge.url={url.replace('//', f'//me:{PASSWORD}@')}/v1", "judge.model=m", "judge.retries=0"]
        names, env = f"judge,slow={own}:slow,leaky={own}:leaky", {"REWARD_JUDGE_API_KEY": KEY}
        with reward_server(names, *options, f"leaky.api_key={OPTION}", env=env, stderr=log) as served:
            yield served


def test_a_queue_that_moves_is_no_outage_and_nothing_in_it_is_judged_twice(server, folder, tiny, tmp_path):
    (folder / "own.py.calls").write_text("")
    rows = train(tiny(), tmp_path, {"verifier": "slow", "url": server, "timeout": 2})
    assert are_lengths(rows) and (folder / "own.py.calls").read_text().count("call") == len(rows) == 16


def test_a_client_that_hangs_up_on_a_started_reply_frees_the_queue(server, folder):
    (calls := folder / "own.py.calls").write_text("")
    options = {"json": {"items": [{"response": "a"}] * 100}, "headers": {"Prefer": "progress"}, "trust_env": False}
    with httpx.stream("POST", f"{server}/v1/verifiers/slow/score", timeout=60, **options) as reply:
        assert next(reply.iter_bytes()).isspace()
    score(server, "slow", {"response": "next"})
    assert calls.read_text().count("call") < 50


def test_a_refusal_keeps_its_status_when_progress_is_asked_for(server):
    options = {"json": {"items": []}, "headers": {"Prefer": "progress"}, "trust_env": False}
    assert httpx.post(f"{server}/v1/verifiers/unknown/score", **options).status_code == 404


def test_an_error_says_whether_the_response_may_have_caused_it(server):
    results = score(server, "judge", *({"response": text} for text in ("confuse", "long", "ramble", "down")))
    results += score(server, "leaky", {"response": "odd"}, {"response": "offline"})
    assert {(result["reward"], result["status"]) for result in results} == {(None, "error")}
    assert [result.get("caused_by_response", False) for result in results] == [True, True, True, False, True, False]


@pytest.mark.parametrize("weight", [1, -1])
def test_a_response_that_confuses_the_judge_ranks_last(weight, server, judged, tiny, tmp_path):
    judged.clear()
    reward = {"verifier": "judge", "url": server, "weight": weight}
    rows = train(tiny(), tmp_path, reward, data={"system_prompt": "w30 w31"})
    confusing = [row for row in rows if row["response"].startswith("w1")]
    assert confusing
    for row in confusing:
        assert row["reward"] == min(other["reward"] for other in rows if other["group"] == row["group"]) <= weight / 2
    conversations = [json.loads(chat[1]["content"])["conversation"] for chat in judged]
    assert all(turns[0] == {"role": "system", "content": "w30 w31"} for turns in conversations)


def test_the_judge_sees_each_turn_once_and_is_told_of_a_cut(server, judged):
    prompt = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Well,"}]
    score(server, "judge", {"prompt": prompt, "response": "Well, one<think>a</think> two<think>b</think> three"})
    score(server, "judge", {"response": "So the", "truncated": True})
    (whole, material), (cut, _) = judged[-2:]
    assert json.loads(material["content"]) == {"conversation": prompt[:1], "response": "Well, one two three"}
    assert "cut off" in cut["content"] and "cut off" not in whole["content"]


def test_no_secret_is_in_a_detail_or_the_log(server, folder):
    results = score(server, "judge", {"response": "down"})
    results += score(server, "leaky", {"response": "odd"}, {"response": "x" * 270})  # the detail is cut in the key
    said = json.dumps(results) + (folder / "log").read_text()
    assert "cannot check" in said and "odd refused" in said
    assert not [secret for secret in (KEY, PASSWORD, OPTION[:6]) if secret in said]
