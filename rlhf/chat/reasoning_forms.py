"""Finds how a model marks its reasoning, from its chat template and its tokenizer."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from reward_server.protocol import THINKING
from rlhf.chat.template import ChatFormat, TemplateFailure


@dataclass(frozen=True)
class ReasoningForm:
    """One way of marking reasoning. The first three fields are regular expressions, and an empty one never matches."""

    opening: str
    closing: str = ""  # empty for channels, whose reasoning ends at the next header
    framing: str = ""  # headers and ends of other messages, which are neither reasoning nor answer
    tags: tuple[str, ...] = ()  # those that the expressions are made of


_HEADER_END = r"(?:[^<]{0,200}(?:<\|constrain\|>[^<]{0,50})?<\|message\|>)?"
_RECIPIENT = r"to=[^\s<]{1,200}\s*"
# A turn of these is a row of messages, with more kinds of header than a template writes.
_CHANNELS = (
    ReasoningForm(  # gpt-oss. A message with a recipient is a call, on any channel.
        opening=rf"<\|channel\|>\s*analysis(?!\s*to=){_HEADER_END}",
        framing=rf"(?:{_RECIPIENT})?<\|channel\|>{_HEADER_END}|<\|start\|>\s*(?:assistant)?|<\|end\|>",
        tags=("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
    ),
    ReasoningForm(  # Muse
        opening=r"to=self\s*<\|message\|>",
        framing=rf"{_RECIPIENT}<\|message\|>|<\|start\|>\s*(?:assistant)?|<\|eom\|>",
        tags=("<|eom|>", "<|message|>", "<|start|>"),
    ),
    ReasoningForm(  # Inkling
        opening=r"<\|content_thinking\|>",
        framing=r"<\|(?:content_text|content_invoke_tool_json|end_message|message_model)\|>",
        tags=("<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>"),
    ),
)
_BLOCKS = (
    ReasoningForm(r"<\|channel>(?:\s*thought\n?)?", r"<channel\|>", tags=("<|channel>", "<channel|>")),  # Gemma 4
    ReasoningForm(  # Cohere, whose templates write reasoning only beside a call
        opening=r"<\|START_THINKING\|>",
        closing=r"<\|END_THINKING\|>",
        framing=r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>",
        tags=("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
)
_KIMI = "◁think▷", "◁/think▷"  # plain text, which neither its template nor its tokenizer shows

_TAG = r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷"
_NAMES_REASONING = re.compile(r"(?<![a-z])(think|thinking|thought|reasoning)(:\w+)?\W*$", re.IGNORECASE)
_OPENING_FOR = {"/": "", "end": "start", "END": "START", "end_": "begin_", "END_": "BEGIN_"}
_QUESTION, _THOUGHT, _ANSWER = "QUESTION3d7b", "THOUGHT3d7b", "ANSWER3d7b"
_REASONED: list[dict[str, Any]] = [
    *({"content": _ANSWER, key: _THOUGHT} for key in ("reasoning_content", "thinking", "reasoning")),
    {"content": [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]},
]


def reasoning_forms(chat: ChatFormat) -> list[ReasoningForm]:
    """Return the model's forms other than `<think>`, which every model may use."""
    tokens = {token.content for token in chat.tokenizer.added_tokens_decoder.values()}
    in_template = set(re.findall(_TAG, str(chat.tokenizer.chat_template or "")))
    forms = [form for form in (*_CHANNELS, *_BLOCKS) if set(form.tags[:2]) <= tokens | in_template]
    if not forms and (written := _written_by_template(chat)):
        forms.append(written)

    # A template may also name tags in its instructions. Only one that its prompt opens is the model's own.
    prompt = _after_question(chat, [], add_generation_prompt=True).rstrip()
    opened = [pair for pair in _pairs(tokens | in_template) if prompt.endswith(pair[0])]
    for opening, closing in (*_pairs(tokens), *opened, _KIMI):
        if opening != THINKING and not any(opening in form.tags for form in forms):
            forms.append(ReasoningForm(re.escape(opening), re.escape(closing), tags=(opening, closing)))
    return forms


def _pairs(tags: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the opening and closing tags that are named for reasoning, such as [THINK] and [/THINK]."""
    for closing in sorted(filter(_NAMES_REASONING.search, tags)):
        for old, new in _OPENING_FOR.items():
            if old in closing and (opening := closing.replace(old, new, 1)) in tags:
                yield opening, closing


def _written_by_template(chat: ChatFormat) -> ReasoningForm | None:
    """Have the template write an answer with reasoning and one without, and read the tags off the difference."""
    texts = (_after_question(chat, [message]) for message in _REASONED)
    reasoned = next((text for text in texts if _THOUGHT in text.partition(_ANSWER)[0]), "")
    before, _, rest = reasoned.partition(_THOUGHT)
    between, _, after = rest.partition(_ANSWER)
    plain = _after_question(chat, [{"content": _ANSWER}]).partition(_ANSWER)[0]
    prompt = _after_question(chat, [], add_generation_prompt=True)

    tags = [found.span() for found in re.finditer(_TAG, before)]
    closing = re.match(rf"\s*((?:{_TAG})(?:\w+(?:{_TAG}))?)", between)
    if not tags or not closing:
        return None
    # The opening begins with the tag in which the texts part, or else it is the last tag.
    shared = min(len(commonprefix([before, other])) for other in (plain, prompt))  # noqa: RUF071
    start = next((start for start, end in tags if end > shared), tags[-1][0])
    if re.search(rf"(?:{_TAG})\w*$", before[:shared]) and re.match(r"\w", before[shared:]):
        start = max(start for start, _ in tags if start < shared)  # they part in a name, as in <|open|>think
    opening = before[start:]
    if THINKING in opening:
        return None

    header = plain[start:] if plain.startswith(before[:start]) else ""
    footer = re.sub(rf"(?:{_TAG})\s*$", "", after)  # without the end token, which no turn's text holds
    frames = [between[closing.end() :], header, footer]
    frames = [frame for frame in frames if re.match(rf"\s*(?:{_TAG})", frame) and opening.strip() not in frame]
    frames += re.findall(_TAG, "".join(frames))
    is_channel = closing[1] in after  # it ends any message, and not just reasoning
    return ReasoningForm(
        opening=_with_any_spacing(opening),
        closing="" if is_channel else _with_any_spacing(closing[1]),
        framing="|".join(map(_with_any_spacing, dict.fromkeys(frames))),
        tags=tuple(re.findall(_TAG, opening + between)),
    )


def _after_question(chat: ChatFormat, answers: list[dict[str, Any]], add_generation_prompt: bool = False) -> str:
    """Render a question and its answers, and return what follows the question. Empty if there is no such text."""
    if not chat.tokenizer.chat_template:
        return ""
    messages = [{"role": "user", "content": _QUESTION}, *({"role": "assistant"} | answer for answer in answers)]
    try:
        return chat.render(messages, add_generation_prompt).rpartition(_QUESTION)[2]
    except TemplateFailure:
        return ""


def _with_any_spacing(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(rf"{_TAG}|\w+|\S", text)))
