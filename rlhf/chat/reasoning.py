"""Translates a model's own marks of reasoning to `<think>` and `</think>`, the one form that everything else reads."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.reasoning_forms import ReasoningForm
from rlhf.chat.thinking import THINKING_TAGS, as_plain_text


class Parted(NamedTuple):
    reasoning: str
    rest: str  # with its headers and calls, as sampled


class Reasoning:
    """Reads turns in the given forms. `is_open` says that the prompt has opened a block of reasoning in one of them."""

    def __init__(self, forms: Sequence[ReasoningForm]) -> None:
        self.tags = {THINKING, END_THINKING, *(tag for form in forms for tag in form.tags)}
        self._has_channels = any(not form.closing for form in forms)
        opening = _any_of(form.opening for form in forms)
        closing, framing = _any_of(form.closing for form in forms), _any_of(form.framing for form in forms)
        self._marks = re.compile(f"(?P<opening>{opening})|(?P<closing>{closing})|(?P<framing>{framing})")
        self._any_mark = re.compile(f"{opening}|{closing}|{framing}")  # without groups it is several times as fast

    def is_left_open(self, prompt_end: str, prefill: str) -> bool:
        """Whether a prompt ends in the model's own opening mark, or its prefill within such a block."""
        marks = list(self._marks.finditer(prefill or prompt_end))
        if not marks or marks[-1].lastgroup != "opening":
            return False
        return bool(prefill) or not prompt_end[marks[-1].end() :].strip()

    def translate(self, text: str, is_open: bool = False) -> str:
        """Return a turn with its reasoning in `<think>` tags, and without the headers of its channels."""
        if not is_open and not self._any_mark.search(text):
            return text
        pieces = list(self._pieces(text, is_open))
        has_own_form = is_open or any(kind in ("opening", "closing") for kind, _ in pieces)
        written: list[str] = []
        follows_answer = False
        for kind, piece in pieces:
            if kind in ("opening", "closing"):
                written.append(THINKING if kind == "opening" else END_THINKING)
                follows_answer = False
            elif kind == "reasoning" or (kind == "answer" and piece.strip()):
                if follows_answer:
                    written.append("\n")
                # Beside the model's own marks, a `<think>` tag is only text, and must not end the reasoning.
                written.append(THINKING_TAGS.sub(as_plain_text, piece) if has_own_form else piece)
                follows_answer = kind == "answer"
        return "".join(written)

    def part(self, text: str, is_open: bool = False) -> Parted:
        """Take the reasoning that is in the model's own form out of a turn."""
        if not is_open and not self._any_mark.search(text):
            return Parted("", text)
        pieces = list(self._pieces(text, is_open))
        reasoning = "\n".join(piece.strip() for kind, piece in pieces if kind == "reasoning" and piece.strip())
        return Parted(reasoning, "".join(piece for kind, piece in pieces if kind in ("answer", "framing")))

    def _pieces(self, text: str, is_open: bool) -> Iterator[tuple[str, str]]:
        """Yield each piece of a turn with its kind: opening, reasoning, closing, framing or answer."""
        at = 0
        for mark in self._marks.finditer(text):
            kind = mark.lastgroup or ""
            ends_channel = is_open and self._has_channels
            if is_open and kind == "framing" and not ends_channel:
                continue
            # Text before a stray closing mark is reasoning, as it is before a stray </think>.
            yield "reasoning" if is_open or kind == "closing" else "answer", text[at : mark.start()]
            if ends_channel and kind != "closing":
                yield "closing", ""
            yield kind, mark[0]
            at, is_open = mark.end(), kind == "opening"
        yield "reasoning" if is_open else "answer", text[at:]


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(filter(None, patterns)) or "(?!)"
