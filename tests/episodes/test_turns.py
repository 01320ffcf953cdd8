"""The text of a turn: where it ends, what follows it, and what rewards see of it."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

import rlhf
from rlhf.chat.codec import ChatCodec
from rlhf.chat.detokenizer import Detokenizer, StopStrings
from rlhf.rewards.scorer import Scorer
from rlhf.samplers.interface import Completion, Request
from rlhf.samplers.vllm import router
from tests.support.agents import TOOLS
from tests.support.environments import CALL
from tests.support.episodes import QWEN, Stage, assistant, user
from tests.support.models import WORDS
from tests.support.runs import live_settings, read_rows, train, write_rows
from tests.support.templates import TEMPLATES, published, tokenizer_for

END = "<|im_end|>"
BYTES = tokenizer_for(QWEN)


class Again:
    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return rlhf.Reply("Again", done=self.turns == 2)


AGAIN = {"environment": {"factory": f"{__name__}:Again"}}


def score(stage, sample):
    with Scorer(stage.recipe) as scorer:
        scorer.finish(sample, 1)
    return [each.reward for each in sample]


def test_generation_stops_at_the_templates_end_of_turn_whatever_the_eos_is():
    sample = Stage(stops=["</s>"]).run(f"4{END}\n<|im_start|>user\nmore</s>")
    assert (sample.response, sample.finish_reason) == ("4", "stop")


def test_a_turn_that_ends_with_a_second_end_token_is_not_closed_again():
    stage = Stage(TEMPLATES["llama3_1"], ["<|eot_id|>", "<|eom_id|>"], rollout=AGAIN)
    stage.run("a<|eom_id|>", "b<|eot_id|>")
    assert "a<|eom_id|><|start_header_id|>user" in stage.contexts[1]


@pytest.mark.parametrize(
    ("name", "first", "answer", "sequences"),
    [
        ("qwen3", f"<think>\nhm\n</think>\n\n4{END}", "4", 2),
        ("qwen2_5", f"<think>hm</think>4{END}", "<think>hm</think>4", 1),
        (
            "gptoss",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
            "4",
            2,
        ),
    ],
)
def test_the_next_turn_is_sampled_as_it_would_be_served(name, first, answer, sequences):
    stage = Stage(TEMPLATES[name], ["</s>"], rollout=AGAIN)
    sample = stage.run(first, first)
    assert stage.contexts[1] == stage.served([user("Hi"), assistant(answer), user("Again")])
    assert len(sample.sequences) == sequences and "".join(stage.trained(sample)) == first * 2


@pytest.mark.integration
def test_verifiers_see_special_thinking_tags_a_later_turns_open_thought_and_the_prefill():
    closed, math = f"hm 5</think>\\boxed{{4}}{END}", [{"verifier": "math"}]
    stage = Stage(QWEN + "{{ '<think>' if add_generation_prompt }}{# </think> #}", rewards=math, rollout=AGAIN)
    samples = [stage.run(closed, last, reference="4") for last in (closed, f"so \\boxed{{4}}{END}")]
    assert samples[0].response == "hm 5</think>\\boxed{4}\n<think>hm 5</think>\\boxed{4}"
    samples.append(
        Stage().run(f"1}}{{2}}}} and 3{END}", content=[user("?"), assistant("\\boxed{\\frac{")], reference="0.5")
    )
    assert score(stage, samples) == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "start", "ending"),
    [
        ("qwen2_5", "It is", "<|im_start|>assistant\nIt is"),
        ("qwen3", "It is", "assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3", "<think>\nFirst,", "<|im_start|>assistant\n<think>\nFirst,"),
        ("gptoss", "It is", "<|channel|>final<|message|>It is"),
        ("qwen2_5", "", "<|im_start|>assistant\n"),
    ],
)
def test_a_prompt_may_end_with_the_start_of_the_answer(name, start, ending):
    stage = Stage(TEMPLATES[name], ["</s>"])
    assert stage.run(" 4</s>", content=[user("Hi"), assistant(start)]).response == " 4"
    assert stage.contexts[0].endswith(ending)


def test_a_later_turn_follows_the_whole_answer():
    stage = Stage(rollout=AGAIN)
    sample = stage.run(f" 4{END}", f"5{END}", content=[user("Hi"), assistant("It is")])
    assert stage.contexts[1] == stage.served([user("Hi"), assistant("It is 4"), user("Again")])
    assert len(sample.sequences) == 1


def test_a_turn_that_two_tokens_close_is_closed_once():
    stage = Stage(TEMPLATES["cohere2"], ["<|END_OF_TURN_TOKEN|>"], rollout=AGAIN)
    stage.run(*["one<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2)
    assert stage.contexts[1] == stage.served([user("Hi"), assistant("one"), user("Again")])


@pytest.mark.parametrize("text", [{"content": None}, {}])
@pytest.mark.parametrize("call", [{"name": "f", "arguments": {}}, {"function": {"name": "f", "arguments": {}}}])
def test_a_prompt_may_hold_an_example_call_in_any_form(call, text):
    example = [user("Hi"), {"role": "assistant", "tool_calls": [call], **text}, {"role": "tool", "content": "4"}]
    sample = Stage(rollout=AGAIN).run(f"a{END}", f"b{END}", content=[*example, user("Now you")])
    assert (sample.details, len(sample.turns)) == ({}, 2)


def test_a_stop_string_is_part_of_the_turn_which_the_template_then_closes():
    stage = Stage(rollout=AGAIN | {"stop": "</a>"})
    sample = stage.run("<a>4</a> and on", "5</a>6")
    assert (sample.response, sample.finish_reason) == ("<a>4</a>\n5</a>", "stop")
    assert stage.contexts[1] == stage.served([user("Hi"), assistant("<a>4</a>"), user("Again")])


def test_a_base_model_gets_replies_as_they_are_and_keeps_a_first_lines_indent():
    inner = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(["</s>", "▁", "▁pass", "▁Again", "▁def"])}, "</s>")
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    stage = Stage(
        stops=["</s>"], tokenizer=PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"), rollout=AGAIN
    )
    sample = stage.run("    pass</s>", "pass</s>", content="def")
    assert sample.response == "    pass\n pass" and stage.contexts[1] == "def    pass</s> Again"


@given(st.text("ab é", max_size=30), st.lists(st.text("ab é", min_size=1, max_size=4), min_size=1, max_size=2))
def test_both_engines_stop_at_the_first_token_that_completes_a_string(text, strings):
    tokens = BYTES.encode(text + "." * 5)
    prefixes = [BYTES.decode(tokens[:end]) for end in range(len(tokens) + 1)]
    expected = next((end for end, prefix in enumerate(prefixes) if any(s in prefix for s in strings)), None)
    request = Request(
        group=0, tokens=np.int32(BYTES.encode("ab")), max_tokens=len(tokens), temperature=1, seed=0,
        stop_tokens=frozenset(), stop_strings=StopStrings(tuple(strings), Detokenizer(BYTES)),
    )  # fmt: skip
    assert next((end for end in range(1, len(tokens) + 1) if request.is_stopped_by(tokens[:end])), None) == expected

    async def sample(piece):
        seeds.append(piece.seed)
        sampled = np.int32(tokens[len(piece.tokens) - 2 :][: piece.max_tokens])
        return Completion(tokens=sampled, logprobs=np.float32(-sampled), finish_reason="length")

    seeds = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "FIRST_TOKENS", 3)
        completion = asyncio.run(router.complete_until_string(SimpleNamespace(sample=sample), request))
    assert completion.tokens.tolist() == (-completion.logprobs).tolist() == tokens[:expected]
    assert completion.finish_reason == ("stop" if expected else "length") and len(set(seeds)) == len(seeds)


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS), [TOOLS[0]["function"]]])
def test_a_rows_own_tools_reach_the_template_and_a_reward_sees_the_calls(tiny, tmp_path, tools):
    words = [*WORDS[:6], CALL, "lookup"]
    rows = [
        {"prompt": [user("w5")], "tools": tools},
        {"prompt": [user("w5")], "tools": [{"name": "lookup", "price": 3}]},
    ]
    keys = {"rewards": [{"function": "tests.support.rewards:counts_calls"}], "train": {"steps": 1}}
    train(live_settings(tiny(words=words), tmp_path, data={"train": write_rows(tmp_path / "a.jsonl", rows)}, **keys))
    logged = read_rows(tmp_path / "run/rollouts.jsonl")
    offered = [row for row in logged if words.index("lookup") in row["prompt_tokens"]]
    assert len(offered) == len(logged) / 2
    assert [row["reward"] for row in offered] == [row["response_tokens"].count(6) for row in offered]
    assert any(row["reward"] for row in offered)


def look_up(city: str, days: int) -> str:
    """Looks.

    Args:
        city: Where.
        days: How long.
    """
    return f"{city} {days + 1}"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_runs_the_tool(name):
    """The call is the one that SFT would teach. Only a template that shows no tools may be refused."""
    function = {"name": "look_up", "arguments": {"city": "Lima", "days": 2}}
    (encoder, end), keys = published(name), {"rollout": {"environment": {"tools": [f"{__name__}:look_up"]}}}
    if name.startswith("deepseek"):
        keys["data"] = {"system_prompt": "You can call look_up(city, days)."}
    try:
        stage = Stage(TEMPLATES[name], [end], **keys)
    except rlhf.InputError as error:
        assert "does not show tools" in str(error) and "look_up" not in shown_by(encoder.chat)
        return
    chat, codec = stage.runner.chat, ChatCodec(stage.runner.chat)
    said = "hm</think>" if chat.text("Hi").rstrip().endswith("<think>") else ""
    call = assistant(said) | {"tool_calls": [{"type": "function", "id": "call00001", "function": function}]}
    shaped = chat.call_format.for_template([user("Hi"), call])
    if shaped[1]["content"] is None:  # R1's training templates write calls only then, and SFT's rows always have text
        turn = chat.render(shaped, False).rpartition("<｜Assistant｜>")[2].partition(end)[0] + end
        turn = said + turn  # a call within unfinished reasoning is not made
    else:
        turn = encoder.chat.turns.turn(shaped, chat.tools)[1]
    sample = stage.run(turn, said + "Done" + end)
    assert sample.details == {} and sample.messages[1]["content"] == "Lima 3"
    assert "".join(stage.trained(sample)).startswith(turn)
    served = codec.render([*chat.messages("Hi"), *sample.messages[:2]], chat.tools)
    # OLMo 3 ends its last turn with EOS and any other with <|im_end|>, and the sampled one is kept.
    assert stage.contexts[1].replace("</s>", END) == served.replace("</s>", END) and "Lima 3" in served


def shown_by(chat):
    with contextlib.suppress(rlhf.InputError):
        return chat.render([user("Hi")], True, [get_json_schema(look_up)])
    return ""
