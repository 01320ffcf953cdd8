"""Against servers of the real package."""

import json
import socket
import threading

import pytest
from websockets.sync.client import connect

from rlhf.algorithms.filters import settle_failures
from rlhf.episodes.environments import openenv
from rlhf.runtime.errors import InputError
from tests.support.openenv_servers import Echo, Line, Shop, Toll, serving
from tests.support.trl_classes import call


@pytest.fixture(scope="module")
def echo():
    with serving(Echo, 4) as served:
        yield served


@pytest.fixture(scope="module")
def line():
    with serving(Line) as served:
        yield served


def replies(sample):
    return [message["content"] for message in sample.messages if message["role"] != "assistant"]


def test_a_text_field_takes_the_models_text_and_a_group_plays_one_task(table, echo):
    samples = table({"openenv": echo.url}).episodes("<think>hm</think> hi", "there", groups=(0, 1), members=3)
    assert [(replies(one), one.environment_reward) for one in samples] == [(["heard hi"], 7)] * 6
    openings = [one.prompt.content for one in samples]
    assert len(set(openings[:3])) == len(set(openings[3:])) == 1 and openings[0] != openings[3]
    assert openings[0].startswith("Play.\n\ntask ") and "hidden" not in openings[0]
    assert not echo.open


def test_a_rows_reset_column_reaches_reset_and_the_observation_joins_a_chat(table, echo):
    chat = [{"role": "user", "content": "Play."}, {"role": "assistant", "content": "I say"}]
    [sample] = table({"openenv": f"{echo.url}/"}).episodes(content=chat, reset={"seed": 7, "level": "hard"})
    assert [message["content"] for message in sample.prompt.content] == ["Play.\n\ntask 7 hard", "I say"]


def test_other_actions_are_a_tool_and_a_wrong_one_is_explained(table, line):
    game = table({"openenv": line.url})
    [tool] = game.runner.chat.tools
    assert tool["function"]["parameters"]["properties"]["direction"]["enum"] == ["left", "right"]
    wrong = [call("act", direction="up", steps=1), call("jump"), "<tool_call>{oops}</tool_call>", "Hello."]
    [sample] = game.episodes(*wrong, '{"direction": "left", "steps": 1}', call("act", direction="right", steps=4))
    causes = ["direction: Input should be", "no tool named jump", "call is not valid", "no action", '"position": -1']
    assert all(cause in reply for cause, reply in zip(causes, replies(sample), strict=True))
    assert (sample.environment_reward, sample.finish_reason, line.open) == (1, "stop", set())


def test_a_model_without_tools_is_asked_for_json(table, line):
    game = table({"openenv": line.url}, template="{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    [sample] = game.episodes('Not {"steps": 1} but\n```json\n{"direction": "right", "steps": 3}\n```')
    assert game.runner.chat.tools is None and '"required": ["direction", "steps"]' in sample.prompt.content
    assert sample.environment_reward == 1


def test_an_action_over_which_the_server_hangs_up_is_still_the_models_fault(table, line):
    [sample] = table({"openenv": line.url}).episodes(call("act", direction="left", steps=13))
    assert (sample.environment_reward, len(sample.turns), sample.activity.tool_errors) == (0, 1, 1)


def test_making_the_server_hang_up_escapes_no_penalty(table):
    with serving(Toll) as toll:
        game, walk = table({"openenv": toll.url}), call("act", direction="left", steps=1)
        samples = [*game.episodes(walk, walk), *game.episodes(call("act", direction="left", steps=13))]
    for sample in samples:
        sample.group, sample.reward = 0, sample.environment_reward
    settle_failures(samples)
    assert [sample.reward for sample in samples] == [-2, -2]


def test_mcp_tools(table):
    with serving(Shop) as shop:
        game = table({"openenv": shop.url})
        [sample] = game.episodes(call("buy", count=2), call("buy", count="many"))
    assert [tool["function"]["description"] for tool in game.runner.chat.tools] == ["Buys apples."]
    assert replies(sample)[0] == "2 apples" and replies(sample)[1].startswith("Error: ")
    assert (sample.environment_reward, len(sample.turns), sample.activity.tool_errors) == (4, 3, 1)


@pytest.mark.parametrize(
    ("word", "cause"), [("crash", "out of order"), ("broken", "VALIDATION_ERROR"), ("slow", "no answer to step")]
)
def test_a_servers_failure_leaves_the_episode_unscored_and_frees_its_session(table, word, cause):
    with serving(Echo) as served:
        game = table({"openenv": served.url, "timeout": 1})
        [failed], [after] = game.episodes(word), game.episodes("a", "b")
    assert failed.environment_reward is None and cause in failed.details["environment"]
    assert (after.environment_reward, served.open) == (2, set())


def test_an_unreachable_server_is_refused_at_start_up(table):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"rollout\.environment\.openenv=.* does not answer") as refusal:
            table({"openenv": f"http://me:hunter2@127.0.0.1:{unheard.getsockname()[1]}"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("ranks", "concurrency", "each"), [(1, None, 4), (3, None, 1), (8, None, 1), (1, 3, 3)])
def test_ranks_share_the_servers_sessions(table, echo, ranks, concurrency, each):
    assert table({"openenv": echo.url, "concurrency": concurrency}, ranks=ranks).runner.max_episodes == each
    assert not echo.open


@pytest.mark.integration
def test_waiting_for_a_session_is_on_no_clock_but_is_not_endless(table, monkeypatch):
    monkeypatch.setattr(openenv, "WARN_SECONDS", 0.1)
    with serving(Echo) as served:
        patient = table({"openenv": served.url, "timeout": 1})
        monkeypatch.setattr(openenv, "GIVE_UP_SECONDS", 0)
        hasty = table({"openenv": served.url, "timeout": 0.7})
        with connect(f"{served.url.replace('http', 'ws')}/ws", proxy=None) as stranger:
            stranger.send(json.dumps({"type": "reset"}))
            stranger.recv()
            with pytest.raises(InputError, match="no free session"):
                hasty.episodes()
            threading.Timer(1.3, stranger.close).start()
            assert patient.episodes("a", "b")[0].environment_reward == 2


@pytest.mark.integration
def test_a_session_outlasts_a_long_turn(table):
    with serving(Echo, ws_ping_interval=0.05, ws_ping_timeout=0.5) as served:
        game = table({"openenv": served.url})
        game.think_seconds = 0.8
        assert game.episodes("a", "b")[0].environment_reward == 2
