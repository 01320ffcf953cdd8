"""`rlhf eval` on a chat API."""

import json
import logging
import signal
import threading
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tenacity import wait_none

import rlhf
from rlhf.cli import main
from rlhf.runtime.errors import InputError, RunError
from rlhf.samplers import openai
from rlhf.samplers.openai import KEY_VARIABLE, read_reply
from tests.support.mock_api import MODEL, MockApi, completion, error, is_trial, question
from tests.support.runs import ROOT, command, finish, free_port, merge, read_rows, start, write_recipe, write_rows

KEY = "sk-a-secret-1234"
ROWS = [{"prompt": f"q{index}", "answer": "4" if index < 3 else "5"} for index in range(4)]
PAUSE = openai.PAUSE


def exact(completions, answer, **_):
    return [float(given == right) for given, right in zip(completions, answer, strict=True)]


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(openai, "PAUSE", wait_none())
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with MockApi() as server:
        yield server
        server.shutdown()


@pytest.fixture
def settings(api, tmp_path):
    def build(rows=ROWS, **sections):
        base = {
            "output_dir": str(tmp_path / "run"),
            "model": {"name": MODEL},
            "data": {"eval": write_rows(tmp_path / "rows.jsonl", rows)},
            "rewards": [{"function": f"{__name__}:exact"}],
            "eval": {"endpoint": api.url, "samples_per_prompt": 2},
        }
        return merge(base, sections)

    return build


@pytest.fixture
def evaluate(settings):
    return lambda *rows, **sections: rlhf.evaluate(rlhf.load_recipe(settings(*rows, **sections)))["eval"]


def for_prompts(answer):
    return lambda body: completion() if is_trial(body) else answer(body)


def test_an_endpoint_is_scored_with_no_model_at_hand(api, evaluate, capsys):
    api.answer = lambda body: completion("4", "length" if question(body) == "q3" else "stop", 7)
    result = evaluate()
    for mode, samples in (("greedy", 4), ("sampled", 8)):
        figures = [result[mode][key] for key in ("accuracy", "truncated_fraction", "response_len", "samples")]
        assert figures == [0.75, 0.25, 7, samples]
    assert f"Scoring {MODEL} at {api.url}" in capsys.readouterr().out
    assert len(api.seen) - len(api.asked) == 2


def test_requests_say_what_the_recipe_does(api, evaluate):
    own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "q"}]
    data = {"system_prompt": "Be brief", "chat_template_kwargs": {"enable_thinking": False}}
    sections = {"rollout": {"temperature": 0.7}, "eval": {"max_new_tokens": 9}}
    evaluate([{"prompt": "q"}], data=data | {"prompt_template": "Solve {{ prompt }}"}, **sections)
    greedy, *sampled = sorted(api.asked, key=lambda body: body["temperature"])  # the modes run side by side
    assert greedy == {
        "model": MODEL,
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Solve q"}],
        "max_tokens": 9,
        "temperature": 0,
        "repetition_penalty": 1,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert len({body.pop("seed") for body in sampled}) == 2
    assert sampled == [greedy | {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0}] * 2
    evaluate([{"prompt": own}], data=data, eval={"temperature": 0.6, "top_p": 0.9, "top_k": 20})
    greedy, *sampled = sorted(api.asked[-3:], key=lambda body: body["temperature"])
    assert [sampled[-1][key] for key in ("messages", "temperature", "top_p", "top_k")] == [own, 0.6, 0.9, 20]
    assert not greedy.keys() & {"top_p", "top_k"}


@pytest.mark.integration
def test_verifiers_judge_what_follows_the_reasoning(api, evaluate):
    replies = {
        "q0": completion(r"\boxed{4}", reasoning=r"perhaps \boxed{9}"),
        "q1": completion(None, "length", reasoning_content=r"perhaps \boxed{4}"),
    }
    api.answer = for_prompts(lambda body: replies[question(body)])
    result = evaluate(ROWS[:2], rewards=[{"verifier": "math"}])["greedy"]
    assert (result["accuracy"], result["unscored"]) == (0.5, 0)


@pytest.mark.parametrize("names_stops", [True, False])
def test_a_stop_string_is_part_of_the_response_on_any_server(api, evaluate, names_stops):
    def answer(body):
        named = {"stop_reason": body.get("stop", [None])[0]} if names_stops else None
        return completion("4", choice=named) if "stop" in body else completion("4; and on", "length", choice=named)

    api.answer = answer
    result = evaluate([{"prompt": "q", "answer": "4;"}], rollout={"stop": [";"]})["sampled"]
    assert (result["accuracy"], result["truncated_fraction"]) == (1, 0)
    assert {"stop" in body for body in api.asked} == {names_stops}


def strict(*known):
    def answer(body):
        unknown = sorted(body.keys() - {"model", "messages", *known})
        return error(400, f"Unknown parameter: {unknown[0]}") if unknown else completion()

    return answer


def test_fields_that_an_api_refuses_are_left_out(api, evaluate, caplog, tmp_path):
    api.answer = strict("max_completion_tokens", "seed")
    assert evaluate()["sampled"]["accuracy"] == 0.75
    assert len(api.asked) == 8 and api.asked[-1].keys() == {"model", "messages", "max_completion_tokens", "seed"}
    assert "refuses temperature 0, so there are no greedy responses" in caplog.text
    assert read_rows(tmp_path / "run/eval_settings.jsonl")[0]["settings"]["eval.temperature"] is None


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("eval", "top_k", 5),
        ("eval", "top_p", 0.9),
        ("eval", "temperature", 0.6),
        ("data", "chat_template_kwargs", {"a": 1}),
    ],
)
def test_a_field_that_the_recipe_asks_for_is_never_left_out(api, evaluate, section, key, value):
    api.answer = strict("max_tokens")
    with pytest.raises(InputError, match=f"400: Unknown parameter: {key}.*Change or remove the key"):
        evaluate(**{section: {key: value}})
    assert not api.asked


def test_no_more_requests_are_in_flight_than_allowed(api, evaluate):
    three, lock, counts = threading.Barrier(3, timeout=30), threading.Lock(), Counter()

    def answer(body):
        with lock:
            counts["now"] += 1
            counts["most"] = max(counts["most"], counts["now"])
        three.wait()
        with lock:
            counts["now"] -= 1
        return completion()

    api.answer = for_prompts(answer)
    assert evaluate(ROWS[:3], eval={"endpoint_concurrency": 3, "samples_per_prompt": 4})["sampled"]["accuracy"] == 1
    assert counts["most"] == 3


def test_passing_failures_are_retried(api, evaluate):
    replies = {row["prompt"]: iter([error(429), None, error(503), completion()]) for row in ROWS}
    api.answer = for_prompts(lambda body: next(replies[question(body)]))
    result = evaluate(eval={"samples_per_prompt": 0})["greedy"]
    assert (result["accuracy"], result["unscored"], len(api.asked)) == (0.75, 0, 16)


def test_a_retry_waits_as_long_as_the_server_asks():
    outcome = SimpleNamespace(failed=False, result=lambda: httpx.Response(429, headers={"Retry-After": "20"}))
    assert 20 <= PAUSE(SimpleNamespace(outcome=outcome, attempt_number=1)) <= 21


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (error(400, "too long"), "failed"),
        (completion("", "content_filter"), "failed"),
        (error(500), "outages"),
        (None, "outages"),
        ("<html>", "outages"),
    ],
    ids=str,
)
def test_a_failed_request_is_unscored_by_its_cause(api, evaluate, caplog, tmp_path, failure, cause):
    api.answer = lambda body: failure if question(body) == "q3" else completion()
    result = evaluate()["sampled"]
    assert (result[cause], result["unscored"], result["samples"]) == (2, 2, 8)
    assert result.get("accuracy") == (0.75 if cause == "failed" else None)
    assert caplog.text.count("is unscored, as eval.endpoint failed") == 1
    failed = [row for row in read_rows(tmp_path / "run/eval_samples.jsonl") if "endpoint" in row["details"]]
    assert [(row["row"], row["reward"]) for row in failed] == [(3, None)] * 3


@pytest.mark.parametrize("failure", [error(503), error(401), error(429, **{"Retry-After": 86400}), None], ids=str)
def test_an_endpoint_that_goes_down_ends_the_evaluation(api, evaluate, tmp_path, failure):
    api.answer = lambda body: failure if len(api.asked) > 5 else completion()
    with pytest.raises(RunError, match="has stopped answering"):
        evaluate()
    assert not (tmp_path / "run/eval.json").exists()


def test_a_server_that_counts_no_tokens_is_still_scored(api, evaluate, caplog):
    api.answer = lambda body: completion(tokens=None)
    assert evaluate()["greedy"]["accuracy"] == 0.75
    assert caplog.text.count("does not count") == 1


def test_the_key_is_sent_and_is_nowhere_else(api, evaluate, monkeypatch, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    api.key = KEY
    api.answer = lambda body: error(400, f"bad request from {KEY}") if question(body) == "q3" else completion()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(InputError, match=f"needs a key. Put it in {KEY_VARIABLE}"):
        evaluate()
    assert api.authorizations == {None}
    for wrong, message in ((f"{KEY}5", "refuses the key in"), (f"{KEY}\nmore", "line break")):
        monkeypatch.setenv(KEY_VARIABLE, wrong)
        with pytest.raises(InputError, match=message) as caught:
            evaluate()
        assert KEY not in str(caught.value)
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    assert evaluate()["greedy"]["unscored"] == 1
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "bad request from ***" in caplog.text and KEY not in "".join([caplog.text, *capsys.readouterr(), *written])


def test_a_wrong_model_or_url_is_explained(api, evaluate):
    with pytest.raises(InputError, match=f"does not list model.name=other, only {MODEL}"):
        evaluate(model={"name": "other"})
    for url, message in (
        (api.url.removesuffix("/v1"), "404.*ends in /v1"),
        (f"http://127.0.0.1:{free_port()}/v1", "does not answer"),
        (api.url.removeprefix("http://"), "not a URL"),
        ("", "not a URL"),
        (api.url.replace("//", "//me:secret@"), "holds a user or a password"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate(eval={"endpoint": url})
    api.answer = lambda body: "<html>Welcome</html>"
    with pytest.raises(InputError, match="no chat completion: <html>Welcome"):
        evaluate()
    assert not api.asked


def test_a_urls_query_is_kept_and_loopback_takes_no_proxy(api, evaluate, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    evaluate(eval={"endpoint": f"{api.url}/chat/completions?api-version=1"})
    assert api.paths == {"/v1/chat/completions?api-version=1"}


def test_a_redirect_is_shown_without_a_key_in_the_urls_query(api, evaluate):
    api.answer = lambda body: error(308, Location=f"{api.url}/moved?key={KEY}")
    with pytest.raises(InputError, match=r"308: .*/moved") as caught:
        evaluate(eval={"endpoint": f"{api.url}?key={KEY}"})
    assert KEY not in str(caught.value)


def test_the_console_says_how_many_responses_failed(api, evaluate, capsys):
    api.answer = for_prompts(lambda body: completion() if question(body) == "q0" else error(400))
    evaluate()
    assert "greedy 25.0% [5%, 70%] (3 of 4 responses failed;" in " ".join(capsys.readouterr().out.split())


PREFILLED = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "It is"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.mark.parametrize(
    ("row", "sections", "message"),
    [
        ({}, {"rollout": {"environment": {"agent": "a:b"}}}, "rollout.environment cannot be used"),
        ({}, {"data": {"chat_template": "none"}}, "data.chat_template cannot be used"),
        ({}, {"eval": {"load_weights": True}}, "eval.load_weights cannot be used"),
        ({"prompt": PREFILLED}, {}, "rows.jsonl.*ends with the start of an answer"),
        ({"tools": TOOLS}, {}, "rows.jsonl.*has tools"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(api, evaluate, row, sections, message):
    with pytest.raises(InputError, match=message):
        evaluate([*ROWS, ROWS[0] | row], **sections)
    assert not api.seen


def test_an_offline_recipe_takes_no_endpoint(api):
    offline = {"algorithm": {"name": "sft"}, "model": {"name": MODEL}, "data": {"eval": "rows.jsonl"}}
    with pytest.raises(InputError, match=r"eval\.endpoint"):
        rlhf.load_recipe(offline | {"eval": {"endpoint": api.url}})


def test_an_api_that_refuses_every_prompt_is_a_failure_and_the_causes_are_kept(api, evaluate, tmp_path):
    api.answer = for_prompts(lambda body: error(400, "not on this plan"))
    with pytest.raises(RunError, match=r"No response .* was scored.*eval_samples\.jsonl"):
        evaluate()
    rows = read_rows(tmp_path / "run/eval_samples.jsonl")
    assert len(rows) == 12 and all("not on this plan" in str(row["details"]) for row in rows)


def test_an_apis_prompts_cannot_be_shown(settings, tmp_path, capsys):
    recipe = write_recipe(tmp_path / "recipe.yaml", settings())
    assert main(["check", str(recipe), "--show", "1"]) == 2
    assert "eval.endpoint keeps to itself" in capsys.readouterr().err


def test_ctrl_c_does_not_wait_for_requests_in_flight(api, evaluate):
    ended, answered = threading.Event(), []

    def answer(body):
        if question(body) == "q0":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        answered.append(ended.wait(60))
        return completion()

    api.answer = for_prompts(answer)
    with pytest.raises(KeyboardInterrupt):
        evaluate(eval={"endpoint_concurrency": 2})
    assert not answered and len(api.asked) <= 2
    assert "endpoint" not in [thread.name for thread in threading.enumerate()]
    ended.set()


@pytest.mark.slow
@pytest.mark.integration
def test_two_ranks_ask_for_each_sample_once(api, settings, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", settings(rewards=[{"verifier": "math"}]))
    status, output = finish(start(command("eval", recipe, "--gpus", 2), env={"PYTHONPATH": str(ROOT)}))
    assert status == 0, output
    assert (len(api.asked), output.count("Scoring"), "75.0%" in output) == (12, 1, True)


def read(body, stop=()):
    reply = read_reply(json.dumps(body).encode(), stop)
    return reply.text, reply.finish_reason


PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "4"}]


@pytest.mark.parametrize(
    ("body", "text", "finish_reason"),
    [
        (completion("  4\n"), "  4\n", "stop"),
        (completion("4", "length"), "4", "length"),
        (completion("4", "model_length"), "4", "length"),
        (completion(None), "", "stop"),
        (completion(None, refusal="I will not"), "I will not", "stop"),
        (completion("4", reasoning="hm"), "<think>hm</think>4", "stop"),
        (completion("4", reasoning_content="hm"), "<think>hm</think>4", "stop"),
        (completion(PARTS), "<think>hm</think>4", "stop"),
        (completion("<think>hm</think>4", reasoning="hm"), "<think>hm</think>4", "stop"),
        (completion(None, "length", reasoning="it is 4"), "<think>it is 4", "length"),
        (completion("4", choice={"stop_reason": "</a>"}), "4</a>", "stop"),
        (completion("4", choice={"matched_stop": "</a>"}), "4</a>", "stop"),
        (completion("4", choice={"stop_reason": 128009}), "4", "stop"),
        (completion("4</a> and on", "length"), "4</a>", "stop"),
        (completion("4 \ud83d", "length"), "4 \ufffd", "length"),
        (completion("4 \U0001f600"), "4 \U0001f600", "stop"),
        (completion("4", choice={"logprobs": float("-inf")}), "4", "stop"),
        (completion([{"type": "text", "text": "4"}, {"type": "image", "text": None}]), "4", "stop"),
    ],
)
def test_a_reply_is_read_as_the_model_wrote_it(body, text, finish_reason):
    assert read(body, ["</a>"]) == (text, finish_reason)


def test_a_response_that_is_cut_inside_a_character_is_still_read():
    body = json.dumps(completion("4 ?", "length")).encode().replace(b"?", "\U0001f600".encode()[:2])
    assert read_reply(body, ()).text == "4 \ufffd"


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=3), max_size=3))
def test_a_response_ends_with_the_first_stop_string_to_be_completed(text, stop):
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop))]
    assert read(completion(text, "length"), stop) == ((text[: ends[0]], "stop") if ends else (text, "length"))


@pytest.mark.parametrize("body", [[], {"choices": []}, {"error": "busy"}, completion(4), completion(tokens=10**12)])
def test_anything_else_is_no_reply(body):
    with pytest.raises(ValueError, match=r"Expected|missing"):
        read(body)
