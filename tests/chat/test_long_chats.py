"""A long chat is rendered from excerpts, and still gives the tokens of rendering each turn after its whole history."""

import random

import pytest

from rlhf.chat import prefixes
from rlhf.chat.rendering import TemplateFailure
from tests.support.templates import TEMPLATES, encoder_for, published

TOOL = {"name": "look_up", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
QUICK = ("qwen2_5", "qwen3", "gptoss", "mistral_v2", "olmo3_instruct")  # all but the first rewrite earlier turns
CHATML = (
    "OPENING{% for m in messages %}<|im_start|>{{ m.role }}\nHISTORY<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def long_chat(turns, calls=0.0, reasoning=0.0, masked=0.0, system=True):
    """Return a chat of this many assistant's turns. The other numbers are the shares of turns that have each thing."""
    rng = random.Random(0)
    messages = [{"role": "system", "content": "You have look_up."}] if system else []
    messages.append({"role": "user", "content": "Question"})
    for turn in range(turns):
        answer = {"role": "assistant", "content": f"Answer {turn}"}
        reply = {"role": "user", "content": f"Question {turn}"}
        if rng.random() < calls and turn < turns - 1:
            call = {
                "type": "function",
                "id": f"call{turn:05}",
                "function": {"name": "look_up", "arguments": {"n": turn}},
            }
            answer |= {"content": "", "tool_calls": [call]}
            reply = {"role": "tool", "tool_call_id": call["id"], "content": f"Result {turn}"}
        if rng.random() < reasoning:
            answer["reasoning_content"] = f"Thought {turn}"
        if rng.random() < masked:
            answer["weight"] = 0
        messages += [answer, reply]
    return messages[:-1]


def tools_of(messages):
    return [{"type": "function", "function": TOOL}] if any("tool_calls" in each for each in messages) else None


def encoded(encoder, messages):
    """Return each sequence as (its tokens, the positions of the trained ones)."""
    [sequences] = encoder.encode({"prompt": [], "completions": [messages], "tools": tools_of(messages)})
    return [
        (one.prompt.tolist() + one.response.tolist(), (one.actions + len(one.prompt)).tolist()) for one in sequences
    ]


def turn_by_turn(encoder, messages):
    """Return what `encoded` should, by rendering and tokenizing each trained turn's whole history."""
    chat, sequences = encoder.chat, []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            prompt, completion = chat.turns.turn(
                [*messages[:index], chat.with_own_reasoning(message)], tools_of(messages)
            )
            context = chat.ids(prompt)
            tokens = context + chat.ids(completion)
            continues = sequences and context[: len(sequences[-1][0])] == sequences[-1][0]
            earlier = sequences.pop()[1] if continues else []
            sequences.append((tokens, [*earlier, *range(len(context), len(tokens))]))
    return sequences


def work_for(encoder, messages, monkeypatch):
    """Return how many messages the template renders for a chat, and how many characters are tokenized."""
    tokenizer, work = encoder.chat.tokenizer, [0, 0]
    render, tokenize = tokenizer.apply_chat_template, encoder.chat.ids

    def counting_render(messages, **options):
        work[0] += len(messages)
        return render(messages, **options)

    def counting_tokenize(text):
        work[1] += len(text)
        return tokenize(text)

    with monkeypatch.context() as patch:
        patch.setattr(tokenizer, "apply_chat_template", counting_render)
        patch.setattr(encoder.chat, "ids", counting_tokenize)
        encoded(encoder, messages)
    return work


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.integration)
        for name in TEMPLATES
        if "training" not in name
    ],
)
def test_excerpts_give_the_tokens_and_masks_of_whole_histories(name, monkeypatch):
    monkeypatch.setattr(prefixes, "MIN_MESSAGES_FOR_EXCERPTS", 0)
    encoder, _ = published(name)
    for messages in (long_chat(10, calls=0.6, reasoning=1, masked=0.2), long_chat(7, reasoning=0.5, system=False)):
        try:
            expected = turn_by_turn(encoder, messages)
        except TemplateFailure:
            with pytest.raises(TemplateFailure):
                encoded(encoder, messages)
        else:
            assert encoded(encoder, messages) == expected


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("qwen2_5", {}),  # NeMo Automodel #2363: each turn rendered and tokenized its whole history
        ("qwen3", {"reasoning": 1, "calls": 0.8}),  # OpenRLHF #1227: a new question drops earlier reasoning
        ("qwen3_5_think", {"reasoning": 1, "calls": 1}),  # verl #7378: it refuses a part of a chat with no question
        ("olmo3_instruct", {}),  # open-instruct #1800: only the last turn ends with EOS
        ("qwen3", {"reasoning": 1, "calls": 1}),  # verl #7807: a chain of calls keeps its reasoning
        ("gptoss", {"calls": 1}),  # no end-of-turn token comes between its calls
        ("mistral_v2", {}),
    ],
)
def test_ten_times_the_turns_take_at_most_twenty_times_the_work(name, shares, monkeypatch):
    encoder, _ = published(name)
    short, middle, long = (long_chat(turns, **shares) for turns in (20, 40, 200))
    assert len(middle) > prefixes.MIN_MESSAGES_FOR_EXCERPTS
    for messages in (short, middle):
        assert encoded(encoder, messages) == turn_by_turn(encoder, messages)
    for few, many in zip(work_for(encoder, short, monkeypatch), work_for(encoder, long, monkeypatch), strict=True):
        assert few < many <= 20 * few


@pytest.mark.parametrize(
    ("history", "opening"),
    [
        ("{{ loop.index }}. {{ m.content }}", ""),
        ("{{ m.content.replace('Question', 'Q') if loop.revindex > 20 else m.content }}", ""),
        ("{{ m.content }}", "{{ 'Hurry. ' if messages[-30:] | selectattr('content', 'eq', 'Question 3') | list }}"),
        ("{{ raise_exception('gap') if loop.index == 5 and m.content == 'Answer 9' }}{{ m.content }}", ""),
    ],
    ids=["numbers its messages", "shortens old questions", "heeds one question for a while", "refuses excerpts"],
)
def test_a_template_that_reads_far_back_gets_whole_histories(history, opening):
    encoder = encoder_for(CHATML.replace("HISTORY", history).replace("OPENING", opening), "<|im_end|>")
    messages = long_chat(30)
    assert encoded(encoder, messages) == turn_by_turn(encoder, messages)


def test_a_users_own_template_keeps_text_that_shows_only_at_some_lengths():
    reminder = "{{ m.content }}{{ ' (Rules!)' if loop.revindex <= 2 and loop.index % 20 == 0 }}"
    template = CHATML.replace("HISTORY", reminder).replace("OPENING", "")
    encoder, messages = encoder_for(template, "<|im_end|>", chat_template=template), long_chat(35)
    expected = turn_by_turn(encoder, messages)
    assert encoded(encoder, messages) == expected and len(expected) > 1


def test_masked_messages_are_found_in_a_long_chat_that_is_trained_whole(monkeypatch):
    encoder = encoder_for(TEMPLATES["smollm2"], train_on="all")
    short, long = long_chat(40, masked=0.5), long_chat(400, masked=0.5)
    [(tokens, trained)] = encoded(encoder, long)
    kept = encoder.chat.render([message for message in long if "weight" not in message], False)
    assert encoder.chat.tokenizer.decode([tokens[place] for place in (0, *trained)]) == kept
    assert work_for(encoder, long, monkeypatch)[0] <= 20 * work_for(encoder, short, monkeypatch)[0]
