"""Rendering of many prefixes of one chat, with work that is linear in the chat's length.

A template is a program, so in general each prefix has to be rendered whole. But a new turn changes only the end of the
text, and a short excerpt of the chat shows how. The changes that excerpts show are applied one after another, and must
add up to the template's own rendering of the longest prefix. If they do not, every prefix is rendered whole.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from rlhf.chat.rendering import TemplateFailure, common_prefix_length
from rlhf.types import Message

MIN_MESSAGES_FOR_EXCERPTS = 48  # a shorter chat gains nothing, as each turn takes two excerpts

# Takes the messages before `messages[end]`, or an excerpt of them, and `end`. Returns their text, and any text of
# `messages[end]` that the caller wants.
RenderPrefix = Callable[[list[Message], int], tuple[str, str]]


class _Edit(NamedTuple):
    """How to get a prefix's text from that of the previous prefix, and the text of the message that follows it."""

    kept_chars: int
    appended: str
    completion: str


def render_prefixes(
    messages: list[Message], ends: list[int], render: RenderPrefix, is_own_template: bool
) -> Iterator[tuple[str, str]]:
    """Yield `render(messages[:end], end)` for each of the `ends`, which are positive and ascending.

    A user's own template gets no excerpts. It might add text only at some lengths of a chat, which they would miss.
    """
    edits = None
    if not is_own_template and len(ends) > 2 and ends[-1] >= MIN_MESSAGES_FOR_EXCERPTS:
        with suppress(TemplateFailure):  # the template may refuse an excerpt, and yet take the whole chat
            edits = _edits_from_excerpts(messages, ends, render)
    if edits is None:
        yield from (render(messages[:end], end) for end in ends)
        return
    text = ""
    for edit in edits:
        text = text[: edit.kept_chars] + edit.appended
        yield text, edit.completion


def _edits_from_excerpts(messages: list[Message], ends: list[int], render: RenderPrefix) -> list[_Edit] | None:
    """Return an edit for each of the `ends`, or None if the template depends on what the excerpts leave out."""
    excerpts = _Excerpts(messages)
    text, completion = render(messages[: ends[0]], ends[0])
    edits = [_Edit(0, text, completion)]
    for previous, end in itertools.pairwise(ends):
        excerpt = excerpts.before(previous, end)
        old_text, old_completion = render(excerpt, previous)
        new_text, new_completion = render(excerpt + messages[previous:end], end)
        shared = common_prefix_length(old_text, new_text)
        removed = old_text[shared:]
        if old_completion != completion or not text.endswith(removed):  # the previous excerpt showed something else
            return None
        edit = _Edit(len(text) - len(removed), new_text[shared:], new_completion)
        text, completion = text[: edit.kept_chars] + edit.appended, edit.completion
        edits.append(edit)
    return edits if (text, completion) == render(messages[: ends[-1]], ends[-1]) else None


class _Excerpts:
    """Chooses the messages of a chat that decide how a template writes its next ones.

    Whole exchanges are kept or left out, so that roles stay in a valid order. An exchange is an assistant's message
    with the messages up to the next one. The messages that open the chat count as exchange 0.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._starts = [0, *(index for index in range(1, len(messages)) if messages[index]["role"] == "assistant")]
        self._exchanges = [messages[start:end] for start, end in itertools.pairwise([*self._starts, len(messages)])]
        self._latest: list[dict[str, int]] = [{}]  # for each exchange, the latest earlier one that has each role
        for number, exchange in enumerate(self._exchanges):
            self._latest.append(self._latest[-1] | {message["role"]: number for message in exchange})

    def before(self, start: int, end: int) -> list[Message]:
        """Return an excerpt of `messages[:start]`, with what `messages[start:end]` may depend on or rewrite.

        It has the chat's opening, the most recent messages, and the latest exchange before those with each role.
        """
        recent = bisect.bisect_left(self._starts, start) - 1
        if self._has_user(start, end) and not self._has_user(self._starts[recent], start):
            # A new question makes many templates drop the reasoning of every turn since the previous question.
            recent = self._latest[recent].get("user", 0)
        older = sorted({0, *self._latest[recent].values()} - {recent})
        kept = [message for number in older for message in self._exchanges[number]]
        return kept + self._messages[self._starts[recent] : start]

    def _has_user(self, start: int, end: int) -> bool:
        return any(message["role"] == "user" for message in self._messages[start:end])
