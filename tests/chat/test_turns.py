"""The trained tokens are those that a served model would have to sample, on every template in TRL's package."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf.chat.rendering import TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.config.algorithm import OfflineAlgorithmConfig
from rlhf.config.data import OfflineDataConfig
from rlhf.data.examples import Encoder
from tests.support.templates import TEMPLATES, encoder_for, published, tokenizer_for

CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "look_up", "arguments": {"city": "Lima"}}}
TOOL = {"name": "look_up", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def turns_of(encoder, messages, tools=None):
    """Return each trained segment as (the tokens before it, its text)."""
    turns = []
    for sequence in encoder.encode({"prompt": [], "completions": [messages], "tools": tools})[0]:
        tokens, places = (
            [*sequence.prompt.tolist(), *sequence.response.tolist()],
            sequence.actions + len(sequence.prompt),
        )
        for start in (place for place in places if place - 1 not in places):
            end = next(place for place in range(start, len(tokens) + 1) if place not in places)
            turns.append((tokens[:start], encoder.chat.tokenizer.decode(tokens[start:end])))
    return turns


def assert_served(encoder, messages, turns, **keywords):
    tokenizer = encoder.chat.tokenizer
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (context, text) in zip(indices, turns, strict=True):
        render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **keywords)
        prompt, whole = render(messages[:index], add_generation_prompt=True), render(messages[: index + 1])
        assert context == tokenizer.encode(prompt, add_special_tokens=False)
        if whole.startswith(prompt):
            assert whole[len(prompt) :].startswith(text.removesuffix("<|user|>").removesuffix("<|observation|>"))


def renders_text(name):
    try:
        return "Hello" in tokenizer_for(TEMPLATES[name]).apply_chat_template(said("Hello", "Hi"), tokenize=False)
    except Exception:
        return False


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_plain_conversation(name):
    encoder, end = published(name)
    messages = [{"role": "system", "content": "Rules"}, *said("Q one", "A one", "Q two", "A two")]
    messages = (
        messages[1:] if "System role not supported" in TEMPLATES[name] or name.startswith("mistral_v3") else messages
    )
    if not renders_text(name):
        with pytest.raises(TemplateFailure, match="chat template"):
            turns_of(encoder, messages)
        return
    try:
        turns = turns_of(encoder, messages)
    except TemplateFailure as failure:
        assert "opens <think>" in str(failure) and re.match("deepseek(_r1|v3)|olmo3_think|lfm2_2_5_v3", name)
        for message in messages[-3::2]:
            message["content"] = f"<think>\nHmm\n</think>\n\n{message['content']}"
        turns = turns_of(encoder, messages)
        assert all(text.count("<think>") == 0 and text.lstrip().startswith("Hmm\n</think>") for _, text in turns)
    assert_served(encoder, messages, turns)
    for (_, text), answer in zip(turns, ("A one", "A two"), strict=True):
        assert text.endswith(end) and text.count(end) == 1 and text.count(answer) == 1
        assert not re.search("Q one|Q two|Rules|assistant\n|Assistant", text)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("qwen3_5_think", "<|im_end|>"), ("llama3_1", "<|eot_id|>"),
        ("glm4moe", "<|observation|>"), ("gptoss", "<|call|>"), ("gemma4", "<|tool_response>"),
        ("mistral_large_4", "</s>"), ("deepseekv3_v4", "<｜end▁of▁sentence｜>"),
    ],
)  # fmt: skip
def test_a_tool_call_is_trained_and_its_result_is_not(name, end):
    encoder, last = published(name)
    messages = said("Where?", "")
    messages[1]["tool_calls"] = [CALL]
    messages += [{"role": "tool", "tool_call_id": CALL["id"], "content": "RESULT"}, *said("", "It is warm")[1:]]
    if name.startswith("deepseek"):  # its template lists no tools
        messages.insert(0, {"role": "system", "content": "You have look_up."})
    (_, call), (context, answer) = turns_of(encoder, messages, [{"type": "function", "function": TOOL}])
    assert "look_up" in call and "Lima" in call and '\\"' not in call and call.endswith(end)
    assert "RESULT" in encoder.chat.tokenizer.decode(context) and "RESULT" not in call + answer
    assert "It is warm" in answer and answer.endswith(last) and "Lima" not in answer


def with_calls(text="", count=1):
    return {"role": "assistant", "content": text, "tool_calls": [CALL] * count}


RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "RESULT"}


@pytest.mark.parametrize(
    ("name", "train_on", "rest", "message"),
    [
        ("gemma3", "assistant", [with_calls()], "does not write tool calls"),
        ("smollm2", "all", [with_calls()], "does not write tool calls"),
        ("gptoss", "assistant", [with_calls(count=2)], "when there are several"),
        ("phi4", "assistant", [*said("", "A")[1:], RESULT, *said("", "B")[1:]], "leaves out a message of the tool"),
    ],
)
def test_a_template_that_would_drop_something_is_refused(name, train_on, rest, message):
    with pytest.raises(TemplateFailure, match=message):
        turns_of(encoder_for(TEMPLATES[name], train_on=train_on), [*said("Q"), *rest])


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_each_turn_of_an_odd_conversation_trains_its_own_text_once_or_the_row_is_refused(name):
    for rest in ([with_calls("Looking"), RESULT] * 2, said("", "First")[1:]):
        try:
            turns = turns_of(published(name)[0], [*said("Where?"), *rest, *said("", "Done")[1:]])
        except TemplateFailure:
            continue
        trained = "".join(text for _, text in turns)
        assert trained.count("Done") == 1 and "RESULT" not in trained and trained.count("First") == (len(rest) == 1)
        assert trained.count("Lima") == 2 * (len(rest) > 1)


def test_tools_that_the_model_would_not_be_told_of_are_refused():
    encoder, tools = encoder_for(TEMPLATES["smollm2"]), [{"type": "function", "function": TOOL}]
    with pytest.raises(TemplateFailure, match="the tool 'look_up', and the chat template does not show tools"):
        turns_of(encoder, said("Q", "B"), tools)
    assert turns_of(encoder, [{"role": "system", "content": "You have look_up."}, *said("Q", "B")], tools)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "glm4moe"])
def test_reasoning_is_trained_whichever_field_the_template_reads(name, field):
    messages = said("Q", "B")
    messages[1][field] = "Hmm"
    ((_, text),) = turns_of(published(name)[0], messages)
    assert text.count("Hmm") == 1 and text.index("Hmm") < text.rindex("B")


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_puts_no_space_before_a_completion(scheme):
    pieces = ["▁", "A", ":", "P", "a", "\n", "▁P", "</s>"]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "P")]))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    chat = ChatFormat(PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"), OfflineDataConfig())
    encoder = Encoder(chat, OfflineAlgorithmConfig(name="sft"), 99)
    ((sequence,),) = encoder.encode({"prompt": "A: ", "completions": ["Pa"]})
    assert (sequence.prompt.tolist(), sequence.response.tolist()) == ([0, 1, 2, 0], [3, 4, 7])


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "deepseek_r1_distill_v2"])
def test_old_thinking_is_trained_in_its_own_turn_and_gone_from_the_next(name):
    encoder, _ = published(name)
    messages = said("Q", "<think>\nFirst\n</think>\n\nA", "Q", "<think>\nSecond\n</think>\n\nB")
    (_, first), (context, second) = turns_of(encoder, messages)
    assert "First" in first and "Second" in second and "First" not in encoder.chat.tokenizer.decode(context)


def test_a_template_with_no_end_token_gets_the_models():
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert [text for _, text in turns_of(encoder_for(plain), said("Q", "B", "Q", "C"))] == [" B</s>", " C</s>"]


def test_train_on_and_a_weight_of_zero():
    messages = said("Q", "B", "Q", "C")
    assert [text for _, text in turns_of(encoder_for(TEMPLATES["smollm2"], train_on="last"), messages)] == [
        "C<|im_end|>"
    ]
    everything = encoder_for(TEMPLATES["smollm2"], train_on="all")
    ((first, text),) = turns_of(everything, messages)
    assert len(first) == 1 and f"<|im_start|>{text}" == everything.chat.render(messages, False)
    messages[-1]["weight"] = 0
    assert [text for _, text in turns_of(published("smollm2")[0], messages)] == ["B<|im_end|>"]


@given(st.lists(st.text("A \né", min_size=1, max_size=5), min_size=2, max_size=6))
def test_any_text_keeps_the_served_context(texts):
    encoder, messages = published("qwen2_5")[0], said(*texts)
    turns = turns_of(encoder, messages)
    assert_served(encoder, messages, turns)
    assert [text for _, text in turns] == [f"{text}<|im_end|>" for text in texts[1::2]]
