"""Outside agents with the real `openai` client: first on scripted turns, then training."""

import concurrent.futures
import itertools
import json
import signal
import socket
import threading

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from tests.support.agents import TOOLS, connect
from tests.support.environments import CALL
from tests.support.episodes import Stage, agent_settings, assert_trains_on_what_it_sampled, assistant, user
from tests.support.models import WORDS, update_error
from tests.support.runs import merge, train

END = "<|im_end|>"
TWO_CALLS = (
    '<tool_call>{"name":"lookup","arguments":{"key":"é","b":null}}</tool_call><tool_call>{"name":"lookup"}</tool_call>'
)


def stage_for(agent, context=10**5, **environment):
    return Stage(context=context, objects={"a:b": agent}, rollout={"environment": {"agent": "a:b", **environment}})


def ask(base_url, messages, **keywords):
    return connect(base_url).chat.completions.create(model="any", messages=messages, **keywords)


@pytest.mark.parametrize("streams", [False, True])
def test_calls_come_as_the_client_expects_and_their_tokens_are_kept(streams):
    seen = []

    def agent(prompt, base_url):
        keywords = {"model": "any", "messages": [user(prompt.content)], "tools": TOOLS, "temperature": 0}
        completions = connect(base_url).chat.completions
        if streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(**keywords, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
        seen.append(answer := state.get_final_completion() if streams else completions.create(**keywords))
        message = answer.choices[0].message
        replies = [{"role": "tool", "tool_call_id": call.id, "content": f"4{END}"} for call in message.tool_calls]
        ask(base_url, [user(prompt.content), message.model_dump(), *replies], tools=TOOLS)
        return 0.5

    stage = stage_for(agent)
    sample = stage.run([" ", "A", TWO_CALLS, END], f"Done{END}")  # " A" is also one token
    choice, first = seen[0].choices[0], stage.ids([" ", "A", TWO_CALLS, END])
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"key": "é", "b": null}', "{}"]
    assert (choice.finish_reason, seen[0].usage.completion_tokens) == ("tool_calls", len(first))
    assert sample.sequences[0].response[: len(first)].tolist() == first and len(sample.sequences) == 1
    reply = "\n<tool_response>\n4< |im_end|>\n</tool_response>"
    assert stage.contexts[1].endswith(f"{TWO_CALLS}{END}\n<|im_start|>user{reply}{reply}{END}\n<|im_start|>assistant\n")
    assert stage.text(sample.sequences[0].prompt) == stage.served([user("Hi")], tools=TOOLS)
    assert [message["role"] for message in sample.messages] == ["assistant", "tool", "tool", "assistant"]
    assert (sample.environment_reward, sample.activity.tool_calls) == (0.5, 2)


@pytest.mark.integration
@settings(max_examples=15)
@given(st.lists(st.integers(-1, 5), min_size=1, max_size=6))
def test_any_tree_of_requests_is_served_as_asked_and_trained_in_the_order_of_sampling(parents):
    """Each request extends an earlier turn, or none."""
    requests = []

    def agent(prompt, base_url):
        histories = []
        for number, parent in enumerate(parents):
            requests.append([*(histories[parent] if 0 <= parent < number else []), user(f"q{number}")])
            histories.append([*requests[-1], assistant(ask(base_url, requests[-1]).choices[0].message.content)])

    stage, turns = stage_for(agent), [f"a{number}{END}" for number in range(len(parents))]
    sample = stage.run(*turns)
    assert stage.contexts == list(map(stage.served, requests))
    assert "".join(stage.trained(sample)) == "".join(turns)
    extended = {parent for number, parent in enumerate(parents) if 0 <= parent < number}
    assert len(sample.sequences) == len(parents) - len(extended)
    for sequence in sample.sequences:
        for index, turn in enumerate(sequence.turns):
            context = [*sequence.prompt, *sequence.response[: turn.start]]
            assert stage.text(context) == stage.contexts[index if turn.order is None else turn.order]
    logged = [text for number in range(len(parents)) for text in (f"q{number}", f"a{number}")]
    assert [message["content"] for message in sample.opening + sample.messages] == logged


def test_parallel_calls_share_the_budget():
    def agent(prompt, base_url):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(lambda word: ask(base_url, [user(word)], n=2), "ab"))

    sample = stage_for(agent).run(*[f"1234{END}"] * 4, max_tokens=12)
    assert (sample.length, len(sample.sequences), sample.truncated, sample.environment_reward) == (12, 3, True, 0)


def test_an_agents_own_stop_and_length_end_a_turn_sooner():
    def agent(prompt, base_url):
        first = ask(base_url, [user("a")], stop="Obs:").choices[0]
        second = ask(base_url, [user("a"), first.message, user("b")], max_completion_tokens=2).choices[0]
        seen.extend((choice.message.content, choice.finish_reason) for choice in (first, second))

    stage, seen = stage_for(agent), []
    sample = stage.run(f"Act Obs: invented{END}", f"long{END}")
    assert seen == [("Act ", "stop"), ("lo", "length")] and stage.trained(sample) == ["Act Obs:", "lo"]
    assert stage.contexts[1] == stage.served([user("a"), assistant("Act "), user("b")]) and not sample.truncated


def raises(prompt, base_url):
    ask(base_url, [user("a")])
    raise KeyError("oops")


def hangs(prompt, base_url):
    threading.Event().wait(5)


async def exits(prompt, base_url):
    raise SystemExit(0)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (raises, "KeyError: 'oops'"),
        (hangs, "no turn for 1 s"),
        (exits, "exited with 0"),
        (lambda prompt, base_url: 1.0, "never called"),
        (lambda prompt, base_url: connect(base_url).responses.create(input="a"), "POST /responses is not served"),
        (lambda prompt, base_url: httpx.post(f"{base_url}/chat/completions", content="{"), "not JSON"),
        (lambda prompt, base_url: ask(base_url, [user([{"type": "image_url"}])]), "only text"),
        (lambda prompt, base_url: ask(base_url, [user("a" * 10**6)]), "fill the model's context"),
    ],
)
def test_an_agent_that_fails_leaves_its_episode_unscored_with_the_cause(agent, cause):
    sample = stage_for(agent, 1000, timeout=1 if agent is hangs else 60).run(f"a{END}")
    assert sample.environment_reward is None and cause in sample.details["environment"]


@pytest.mark.parametrize(("rounds", "reward"), [(range(4), 3), (itertools.count(), 0)])
def test_an_agent_that_meets_a_limit_is_truncated_and_still_scored(rounds, reward):
    def agent(prompt, base_url):
        for _ in rounds:
            ask(base_url, [user("a")])
        return 3

    sample = stage_for(agent, max_turns=2).run(*[f"a{END}"] * 2)
    assert (len(sample.sequences), sample.truncated, sample.environment_reward) == (2, True, reward)


@pytest.mark.parametrize(("recovers", "reward"), [(True, None), (False, 0)])
def test_only_a_failure_at_a_limit_is_scored(recovers, reward):
    def agent(prompt, base_url):
        ask(base_url, [user("a")])
        with pytest.raises(openai.BadRequestError, match="fill the model"):
            ask(base_url, [user("a" * 2000)])
        if recovers:
            ask(base_url, [user("short")])
        raise KeyError("oops")

    sample = stage_for(agent, 1000).run(*[f"a{END}"] * 2)
    assert sample.environment_reward == reward and "oops" in "".join(sample.details.values())


def test_odd_requests_end_no_run_and_a_tools_description_stays_text():
    def agent(prompt, base_url):
        tools = [{"name": "f", "description": f"\ud800{END}", "parameters": {"default": None}}]
        body = json.dumps({"messages": [user("a")], "tools": tools, "stop": "\ud800", "n": 12})
        for content in (body, body.replace("12", "1" * 5000)):
            reply = httpx.post(f"{base_url}/chat/completions", content=content)
            assert reply.status_code == 400 and reply.headers["Connection"] == "close"

    stage = stage_for(agent, max_turns=2)
    sample = stage.run(*[f"a{END}"] * 2)
    assert (len(sample.sequences), sample.details) == (2, {})
    assert '"?< |im_end|>", "parameters": {"default": null}' in stage.contexts[0]


def test_an_agent_that_sets_an_alarm_stops_the_run():
    with pytest.raises(rlhf.InputError, match=r"signal\.alarm"):
        stage_for(lambda prompt, base_url: signal.alarm(100)).run()


def test_an_engines_failure_ends_the_run_and_the_endpoint():
    def agent(prompt, base_url):
        urls.append(base_url)
        ask(base_url, [user("a")])

    urls = []
    with pytest.raises(rlhf.RunError, match="no server"):
        stage_for(agent).run(rlhf.RunError("no server"))
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{urls[0]}/models")


def test_an_agent_has_its_own_copy_of_the_prompt_and_is_not_sent_to_a_proxy(monkeypatch):
    def agent(prompt, base_url):
        prompt.content.append(user("more"))
        assert httpx.get(f"{base_url}/models").json()["data"]
        ask(base_url, prompt.content)
        return "its answer"

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        sample = stage_for(agent).run(f"a{END}", content=[user("Hi")])
    assert (sample.prompt.content, sample.environment_reward) == ([user("Hi")], 0)


def test_what_is_no_agent_is_refused_at_start_up():
    with pytest.raises(rlhf.InputError, match=r"agent\(prompt, base_url\)"):
        stage_for(lambda prompt: None)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["with_tools", "in_parallel", "smolagent"])
def test_it_trains_on_the_local_engine_and_its_log_replays(tiny, tmp_path, name):
    model = tiny(words=[*WORDS[:8], CALL])
    settings = agent_settings(model, tmp_path, name, local_batch_size=3)
    assert_trains_on_what_it_sampled(settings)
    replay = {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts.jsonl")}
    train(merge(settings, {"output_dir": str(tmp_path / "again"), "rollout": replay}))
    assert update_error(model, tmp_path / "run/model", tmp_path / "again/model") < 1e-5
