"""A model's reasoning: the `<think>` tags, the formats that models use in their place, and probing for those.

Native reasoning tags are translated to `<think>` and `</think>` once, and all other code reads only those two.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlhf.chat.rendering import (
    ANSWER,
    ASSISTANT_PROBE,
    THOUGHT,
    Renderer,
    after_question,
    any_of,
    common_prefix_length,
    literal_pattern,
)
from rlhf.types import Message

THINKING, END_THINKING = "<think>", "</think>"  # the reward service expects the same two
REASONING = "reasoning_content"  # the message field in which we keep reasoning
REASONING_FIELDS = (REASONING, "reasoning", "thinking")  # the fields that templates and data sets use

_THINK_TAGS = literal_pattern([THINKING, END_THINKING])


def opens_thinking(text: str) -> bool:
    """Return whether the text ends with `<think>`, ignoring trailing whitespace."""
    return text.rstrip().endswith(THINKING)


def after_thinking(message: str) -> str:
    """Return the text after the last `</think>`, or all of it if there is none."""
    return message.rpartition(END_THINKING)[2]


def is_unfinished(message: str, opened_by_prompt: bool) -> bool:
    """Return whether a message ends inside a `<think>` block that it never closes.

    `opened_by_prompt` says that the prompt has already written the opening tag.
    """
    if opened_by_prompt:
        message = THINKING + message
    return THINKING in after_thinking(message)


def has_malformed_thinking(message: str, opened_by_prompt: bool) -> bool:
    """Return whether a message repeats a think tag, or has one after its reasoning block has closed.

    With `opened_by_prompt`, the prompt's `<think>` counts as the first tag. A block that never closes is not malformed.
    """
    tags = _THINK_TAGS.findall(message)
    if opened_by_prompt:
        tags.insert(0, THINKING)
    return tags not in ([], [THINKING], [END_THINKING], [THINKING, END_THINKING])


def escape_tag(tag: re.Match[str]) -> str:
    """Return the matched tag with a space after its first character, so that it reads as ordinary text."""
    return f"{tag[0][0]} {tag[0][1:]}"


@dataclass(frozen=True)
class ReasoningFormat:
    """The markup with which a model delimits its reasoning.

    `opening`, `closing` and `framing` are regexes, of which an empty one never matches.
    """

    opening: str
    closing: str = ""  # empty for a format with channels, whose reasoning ends at the next header
    framing: str = ""  # headers and ends of other messages, which are neither reasoning nor answer
    tags: tuple[str, ...] = ()  # the literal tags in the regexes


class SplitTurn(NamedTuple):
    reasoning: str
    rest: str  # as sampled, with its headers and tool calls


class ReasoningParser:
    """A parser for reasoning in a model's native formats.

    In its methods, `is_open` means that the prompt has already opened a reasoning block in one of those formats.
    """

    def __init__(self, formats: Sequence[ReasoningFormat]) -> None:
        self.tags = {THINKING, END_THINKING, *(tag for each in formats for tag in each.tags)}
        self._has_channels = any(not each.closing for each in formats)
        opening = any_of(each.opening for each in formats)
        closing = any_of(each.closing for each in formats)
        framing = any_of(each.framing for each in formats)
        self._markup = re.compile(f"(?P<opening>{opening})|(?P<closing>{closing})|(?P<framing>{framing})")
        # Without groups or empty alternatives, a search is several times as fast.
        self._any_markup = re.compile(
            any_of(pattern for each in formats for pattern in (each.opening, each.closing, each.framing))
        )

    def is_left_open(self, prompt_end: str, prefill: str) -> bool:
        """Return whether sampling starts inside a reasoning block in a native format.

        That is so if the prefill leaves one open, or, with no prefill, if the prompt ends with an opening tag.
        """
        matches = list(self._markup.finditer(prefill or prompt_end))
        if not matches or matches[-1].lastgroup != "opening":
            return False
        return bool(prefill) or not prompt_end[matches[-1].end() :].strip()

    def translate(self, text: str, is_open: bool = False) -> str:
        """Return a turn with its reasoning in `<think>` tags, and without its channel headers."""
        if not is_open and not self._any_markup.search(text):
            return text
        pieces = list(self.pieces(text, is_open))
        uses_native_tags = is_open or any(kind in ("opening", "closing") for kind, _ in pieces)
        output: list[str] = []
        follows_answer = False
        for kind, piece in pieces:
            if kind in ("opening", "closing"):
                output.append(THINKING if kind == "opening" else END_THINKING)
                follows_answer = False
            elif kind == "reasoning" or (kind == "answer" and piece.strip()):
                if follows_answer:
                    output.append("\n")
                # Beside native tags, a think tag is only text, and must not end the reasoning.
                output.append(_THINK_TAGS.sub(escape_tag, piece) if uses_native_tags else piece)
                follows_answer = kind == "answer"
        return "".join(output)

    def split(self, text: str, is_open: bool = False) -> SplitTurn:
        """Split a turn into its native-format reasoning and the rest. A `<think>` block stays in the rest."""
        if not is_open and not self._any_markup.search(text):
            return SplitTurn("", text)
        pieces = list(self.pieces(text, is_open))
        reasoning = "\n".join(piece.strip() for kind, piece in pieces if kind == "reasoning" and piece.strip())
        return SplitTurn(reasoning, "".join(piece for kind, piece in pieces if kind in ("answer", "framing")))

    def pieces(self, text: str, is_open: bool) -> Iterator[tuple[str, str]]:
        """Yield (kind, text) for each piece of a turn. The kinds are opening, reasoning, closing, framing, answer."""
        position = 0
        for match in self._markup.finditer(text):
            kind = match.lastgroup or ""
            ends_channel = is_open and self._has_channels
            if is_open and kind == "framing" and not ends_channel:
                continue
            # Text before a stray closing tag is reasoning, as it is before a stray </think>.
            yield "reasoning" if is_open or kind == "closing" else "answer", text[position : match.start()]
            if ends_channel and kind != "closing":
                yield "closing", ""
            yield kind, match[0]
            position, is_open = match.end(), kind == "opening"
        yield "reasoning" if is_open else "answer", text[position:]


_HEADER_END = r"(?:[^<]{0,200}(?:<\|constrain\|>[^<]{0,50})?<\|message\|>)?"
_RECIPIENT = r"to=[^\s<]{1,200}\s*"
# Formats that probing cannot find in full. A model has one if its tokenizer or template has the first two tags.
_KNOWN_FORMATS = (
    # In these three, a turn is a series of messages, and models write more kinds of header than their templates do.
    ReasoningFormat(  # gpt-oss. A message with a recipient is a tool call, on any channel.
        opening=rf"<\|channel\|>\s*analysis(?!\s*to=){_HEADER_END}",
        framing=rf"(?:{_RECIPIENT})?<\|channel\|>{_HEADER_END}|<\|start\|>\s*(?:assistant)?|<\|end\|>",
        tags=("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
    ),
    ReasoningFormat(  # Muse
        opening=r"to=self\s*<\|message\|>",
        framing=rf"{_RECIPIENT}<\|message\|>|<\|start\|>\s*(?:assistant)?|<\|eom\|>",
        tags=("<|eom|>", "<|message|>", "<|start|>"),
    ),
    ReasoningFormat(  # Inkling
        opening=r"<\|content_thinking\|>",
        framing=r"<\|(?:content_text|content_invoke_tool_json|end_message|message_model)\|>",
        tags=("<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>"),
    ),
    ReasoningFormat(  # Gemma 4
        opening=r"<\|channel>(?:\s*thought\n?)?", closing=r"<channel\|>", tags=("<|channel>", "<channel|>")
    ),
    ReasoningFormat(  # Cohere, whose templates write reasoning only beside a tool call
        opening=r"<\|START_THINKING\|>",
        closing=r"<\|END_THINKING\|>",
        framing=r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>",
        tags=("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
)
_KIMI_TAGS = "◁think▷", "◁/think▷"  # plain text, which neither its template nor its tokenizer shows

_TAG = r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷"
_REASONING_TAG_NAME = re.compile(r"(?<![a-z])(think|thinking|thought|reasoning)(:\w+)?\W*$", re.IGNORECASE)
_CLOSING_TO_OPENING = {"/": "", "end": "start", "END": "START", "end_": "begin_", "END_": "BEGIN_"}
_REASONING_AS_CONTENT_PART: Message = {
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}],
}


def probe_reasoning_field(renderer: Renderer) -> str | None:
    """Return the message field from which the template writes the last answer's reasoning, if there is one."""
    for field in filter(renderer.reads, REASONING_FIELDS):
        if THOUGHT in renderer.probe([ASSISTANT_PROBE | {field: THOUGHT}], False):
            return field
    return None


def probe_reasoning_formats(renderer: Renderer, reasoning_field: str | None) -> list[ReasoningFormat]:
    """Return the model's native reasoning formats. `<think>` is not among them, as every model may use it."""
    added_tokens = set(renderer.control_ids)
    all_tags = added_tokens | set(re.findall(_TAG, renderer.template_source))
    generation_prompt = after_question(renderer.probe([], True))

    formats = [known for known in _KNOWN_FORMATS if set(known.tags[:2]) <= all_tags]
    if not formats and (inferred := _infer_format(renderer, reasoning_field, generation_prompt)):
        formats.append(inferred)

    # A template may also name tags in its instructions, so they count only if its generation prompt opens them.
    opened = [pair for pair in _reasoning_tag_pairs(all_tags) if generation_prompt.rstrip().endswith(pair[0])]
    for opening, closing in (*_reasoning_tag_pairs(added_tokens), *opened, _KIMI_TAGS):
        if opening != THINKING and not any(opening in each.tags for each in formats):
            formats.append(ReasoningFormat(re.escape(opening), re.escape(closing), tags=(opening, closing)))
    return formats


def _reasoning_tag_pairs(tags: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the (opening, closing) pairs of tags whose name suggests reasoning, such as [THINK] and [/THINK]."""
    for closing in sorted(filter(_REASONING_TAG_NAME.search, tags)):
        for old, new in _CLOSING_TO_OPENING.items():
            if old in closing and (opening := closing.replace(old, new, 1)) in tags:
                yield opening, closing


def _infer_format(renderer: Renderer, reasoning_field: str | None, generation_prompt: str) -> ReasoningFormat | None:
    """Infer the reasoning format by comparing how the template renders an answer with reasoning and one without.

    Return None if the template puts no tags around reasoning, or uses `<think>`.
    """
    with_reasoning = _render_with_reasoning(renderer, reasoning_field)
    before_thought, _, rest = with_reasoning.partition(THOUGHT)
    before_answer, _, after_answer = rest.partition(ANSWER)
    plain_header = after_question(renderer.probe([ASSISTANT_PROBE], False)).partition(ANSWER)[0]

    tag_spans = [found.span() for found in re.finditer(_TAG, before_thought)]
    closing = re.match(rf"\s*((?:{_TAG})(?:\w+(?:{_TAG}))?)", before_answer)
    if not tag_spans or not closing:
        return None
    # The opening starts at the tag in which the renderings first differ, or else at the last tag.
    shared = min(common_prefix_length(before_thought, other) for other in (plain_header, generation_prompt))
    start = next((start for start, end in tag_spans if end > shared), tag_spans[-1][0])
    if re.search(rf"(?:{_TAG})\w*$", before_thought[:shared]) and re.match(r"\w", before_thought[shared:]):
        # They differ in a name that follows a tag, as in <|open|>think.
        start = max(start for start, _ in tag_spans if start < shared)
    opening = before_thought[start:]
    if THINKING in opening:
        return None

    header = plain_header[start:] if plain_header.startswith(before_thought[:start]) else ""
    footer = re.sub(rf"(?:{_TAG})\s*$", "", after_answer)  # without the end token, which no turn's text includes
    frames = [before_answer[closing.end() :], header, footer]
    frames = [frame for frame in frames if re.match(rf"\s*(?:{_TAG})", frame) and opening.strip() not in frame]
    frames += re.findall(_TAG, "".join(frames))
    is_channel = closing[1] in after_answer  # the same tag ends every message, and not just reasoning
    return ReasoningFormat(
        opening=_pattern_with_any_spacing(opening),
        closing="" if is_channel else _pattern_with_any_spacing(closing[1]),
        framing="|".join(map(_pattern_with_any_spacing, dict.fromkeys(frames))),
        tags=tuple(re.findall(_TAG, opening + before_answer)),
    )


def _render_with_reasoning(renderer: Renderer, reasoning_field: str | None) -> str:
    """Render an assistant's turn whose reasoning precedes its answer, or return "" if the template writes none."""
    messages = [ASSISTANT_PROBE | {reasoning_field: THOUGHT}] if reasoning_field else []
    for message in (*messages, _REASONING_AS_CONTENT_PART):
        text = after_question(renderer.probe([message], False))
        if THOUGHT in text.partition(ANSWER)[0]:
            return text
    return ""


def _pattern_with_any_spacing(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(rf"{_TAG}|\w+|\S", text)))
