"""The `format` verifier. All cases are model-labelled."""

import pytest

from reward_server.protocol import Item
from reward_server.verifiers.format import FormatVerifier


@pytest.mark.parametrize(
    ("options", "prompt", "response", "reward"),
    [
        ({}, None, " <think>a\nb</think>\n<answer>c</answer>\n", 1),
        ({}, "Assistant: <think>\n", "a</think><answer>c</answer>", 1),
        ({}, None, "a</think><answer>c</answer>", 0),
        ({}, None, "<answer>c</answer><think>a</think>", 0),
        ({}, None, "<think>a</think><answer>c</answer><answer>d</answer>", 0),
        ({}, None, "<think> </think><answer>c</answer>", 0),
        ({}, None, "<think>a</think><answer>c</answer> or d", 0),
        ({"tags": "plan, code"}, None, "<plan>a</plan><code>b</code>", 1),
        ({"pattern": r".*#### \d+"}, None, "a\n#### 7\n", 1),
        ({"pattern": r".*#### \d+"}, None, "#### 7 or 8", 0),
    ],
)
def test_format(options, prompt, response, reward):
    assert FormatVerifier(**options).judge(Item(prompt=prompt, response=response)).reward == reward


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_text_prompt_can_open_the_thinking_block(server, opening):
    cut_off, whole = (
        {"prompt": "3 + 4?\n<think>\n", "response": opening + text, "reference": 7}
        for text in (r"Is it \boxed{7}", "Hm.</think><answer>7</answer>")
    )
    for verifier in ("math", "format"):
        assert server.verdicts(verifier, cut_off, whole) == [(0, "ok"), (1, "ok")]
