"""Reasoning as the templates in TRL's package write it, and turns that are hard to read."""

import pytest

from tests.support.episodes import Stage, assistant, user
from tests.support.templates import TEMPLATES, published

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
NAMES = [name for name in TEMPLATES if name.startswith(("gemma4", "gptoss", "inkling", "muse", "mistral_", "glm5"))]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("mistral_v")])
def test_what_a_template_writes_comes_back_in_think_tags(name):
    end = published(name)[1]
    stage = Stage(TEMPLATES[name], [end], data={"chat_template_kwargs": {"enable_thinking": True}})
    chat, turn = stage.runner.chat, assistant("Four") | dict.fromkeys(["reasoning_content", "thinking"], "Hm")
    written = chat.render([user("Hi"), turn], False).rpartition("Hi")[2]
    sample = stage.run(written.removeprefix(chat.text("Hi").rpartition("Hi")[2]) + end)
    said = "<think>" * sample.thinking_is_open + sample.response
    assert "".join(said.split()) == ("<think>Hm</think>Four" if "Hm" in written else "Four")
    assert not sample.turns[0].malformed_thinking


@pytest.mark.parametrize(
    ("name", "turn", "response", "is_malformed"),
    [
        ("gptoss", "<|channel|>final<|message|>4", "4", False),
        ("gptoss", "<|channel|>analysis", "<think>", False),
        ("gptoss", f"{ANALYSIS}a<|channel|>final<|message|>4", "<think>a</think>4", False),
        ("gptoss", f"{ANALYSIS}a{FINAL}4<|end|>{ANALYSIS}b", "<think>a</think>4<think>b", True),
        ("gptoss", f"{ANALYSIS}a</thi<|message|>nk>4", "<think>a</thi nk>4", False),
        ("gptoss", '<|channel|>analysis to=functions.f<|message|>{"a": 1}', '{"a": 1}', False),
        ("gemma4", "<|channel>thought\na<channel|>4<channel|>5", "<think>a</think>4</think>5", True),
        ("gemma4", "<think>a</think>4", "<think>a</think>4", False),
        ("qwen3", ["<think>a</", "think>b</think>4"], "<think>a< /think>b</think>4", False),
        ("qwen3", ["<th", "ink>a</", "think>4"], "<think>a</think>4", False),
        ("qwen2_5", "◁think▷a◁/think▷4", "<think>a</think>4", False),
    ],
)
def test_unusual_turns(name, turn, response, is_malformed):
    end = published(name)[1]
    sample = Stage(TEMPLATES[name], [end]).run([*([turn] if isinstance(turn, str) else turn), end])
    assert (sample.response, sample.turns[0].malformed_thinking) == (response, is_malformed)


@pytest.mark.parametrize(
    ("name", "prefill", "is_open"),
    [("glm5", "<think>a</think>So", False), ("mistral_medium_3_5", "[THINK]a", True), ("gptoss", "So", False)],
)
def test_a_prefill_may_close_or_open_the_reasoning(name, prefill, is_open):
    end = published(name)[1]
    sample = Stage(TEMPLATES[name], [end]).run(f" 4{end}", content=[user("Hi"), assistant(prefill)])
    assert (sample.response, sample.thinking_is_open) == (" 4", is_open)


def test_a_context_without_room_for_a_turn_is_a_failure():
    sample = Stage().run("")
    assert (sample.failure, sample.environment_reward, list(sample.details)) == ("response", None, ["context"])
