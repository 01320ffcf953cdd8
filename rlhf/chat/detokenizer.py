"""From sampled tokens to text."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.thinking import as_plain_text
from rlhf.types import TokenIds

TAIL = 24  # tokens of a context; enough to hold an opening tag and the space after it


class Detokenizer:
    def __init__(self, tokenizer: Any, marks: Collection[str] = (THINKING, END_THINKING)) -> None:
        """`marks` are the tags that show where reasoning begins and ends."""
        self._tokenizer = tokenizer
        added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        names = {index: tokenizer.convert_ids_to_tokens(index) for index in {*added, *tokenizer.all_special_ids}}
        self._hidden = {index for index, name in names.items() if name not in marks}
        self._special_text = _any_of(name for name in names.values() if name not in (THINKING, END_THINKING))
        self._marks = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.content in marks
        }
        self._mark_text = _any_of(self._marks.values())
        self._own_mark_text = _any_of(set(self._marks.values()) - {THINKING, END_THINKING})

    def __call__(self, tokens: TokenIds, after: Sequence[int] = (), follows_mark: bool = False) -> tuple[str, str]:
        """Return the text with its special tokens, and with only those that are marks of reasoning.

        `follows_mark` says that the prompt has opened or closed the reasoning.
        """
        ids = tokens.tolist()
        whole = self._with_true_marks(ids, after, follows_mark)
        if self._hidden.isdisjoint(ids):
            return whole, whole
        return whole, self._with_true_marks([token for token in ids if token not in self._hidden], after, follows_mark)

    def _with_true_marks(self, ids: list[int], after: Sequence[int], follows_mark: bool) -> str:
        """Decode, and break up each mark that has a token of its own but was spelled with other tokens."""
        text = self.decode(ids, after)
        found = len(self._mark_text.findall(text))
        if not found or found == sum(map(ids.count, self._marks)):
            return text
        if not follows_mark and self._marks.keys().isdisjoint(ids):
            # A base model may never have learned the tokens for <think> and </think>, and spells both out.
            return self._own_mark_text.sub(as_plain_text, text)
        is_true: list[bool] = []
        for are_marks, run in itertools.groupby(ids, self._marks.__contains__):
            is_true += [are_marks] * len(self._mark_text.findall(self.decode(list(run))))
        verdicts = iter(is_true)
        return self._mark_text.sub(lambda mark: mark[0] if next(verdicts, False) else as_plain_text(mark), text)

    def decode(self, ids: list[int], after: Sequence[int] = ()) -> str:
        """`after` is the end of a text that `ids` continue: alone, SentencePiece would drop their first space."""
        if after:
            before, both = self._tokenizer.decode(list(after)), self._tokenizer.decode([*after, *ids])
            if both.startswith(before):
                return both[len(before) :]
        return self._tokenizer.decode(ids)

    def without_specials(self, text: str) -> str:
        return self._special_text.sub("", text)

    def without_marks(self, text: str) -> str:
        """Replace the model's own marks with a space, so that the two sides cannot join into a tag."""
        return self._own_mark_text.sub(" ", text)


def _any_of(texts: Iterable[str | None]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, filter(None, texts))) or "(?!)")


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    detokenizer: Detokenizer = field(compare=False)

    def first_end(self, context: TokenIds, tokens: list[int], start: int) -> int | None:
        """How many of `tokens` it takes to complete one of the strings, given that the first `start` do not."""
        if not self._within(context, tokens, start, len(tokens)):
            return None
        ends = range(start + 1, len(tokens))
        return next((end for end in ends if self._within(context, tokens, end - 1, end)), len(tokens))

    def _within(self, context: TokenIds, tokens: list[int], start: int, end: int) -> bool:
        start = max(0, start - max(len(string.encode()) for string in self.strings))  # a token has at least a byte
        text = self.detokenizer.decode(tokens[start:end], tokens[max(0, start - 1) : start] or context[-1:].tolist())
        return any(string in text for string in self.strings)
