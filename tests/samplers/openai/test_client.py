import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.samplers.openai.client import read_reply
from tests.support.mock_api import completion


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
