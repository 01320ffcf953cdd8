"""Decoding of sampled tokens to text, and finding stop strings in them."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.chat.reasoning import END_THINKING, THINKING, escape_tag
from rlhf.chat.rendering import literal_pattern
from rlhf.types import TokenIds

TAIL = 24  # how many of a prompt's last tokens to decode: enough for an opening tag and the space after it


class Detokenizer:
    """A decoder that keeps reasoning tags, and tells a real tag token from the same text spelled with other tokens."""

    def __init__(self, tokenizer: Any, reasoning_tags: Collection[str] = (THINKING, END_THINKING)) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special_ids = {*(index for index, token in added.items() if token.special), *tokenizer.all_special_ids}
        specials = {index: tokenizer.convert_ids_to_tokens(index) for index in special_ids}
        self._hidden_ids = {index for index, text in specials.items() if text not in reasoning_tags}
        self._special_pattern = literal_pattern(
            text for text in specials.values() if text and text not in (THINKING, END_THINKING)
        )
        self._tag_tokens = {index: token.content for index, token in added.items() if token.content in reasoning_tags}
        self._tag_pattern = literal_pattern(self._tag_tokens.values())
        self._native_tag_pattern = literal_pattern(set(self._tag_tokens.values()) - {THINKING, END_THINKING})
        self.decode_tail = functools.lru_cache(1024)(self._decode)  # a group's prompts all end with the same tokens

    def __call__(self, tokens: TokenIds, after: Sequence[int] = (), follows_tag: bool = False) -> tuple[str, str]:
        """Return (the text with all special tokens, the text with only those that are reasoning tags).

        `after` are the tokens just before these, which decide a leading space. A reasoning tag spelled with ordinary
        tokens is escaped. Think tags are spared only if no real tag token came before or among `tokens`; `follows_tag`
        says that the prompt had one, which opened or closed the reasoning.
        """
        ids = tokens.tolist()
        text = self._decode_escaping_spelled_tags(ids, after, follows_tag)
        if self._hidden_ids.isdisjoint(ids):
            return text, text
        visible = [token for token in ids if token not in self._hidden_ids]
        return text, self._decode_escaping_spelled_tags(visible, after, follows_tag)

    def decode(self, ids: list[int], after: Sequence[int] = ()) -> str:
        """Decode `ids` as the continuation of the tokens `after`, without which SentencePiece drops a leading space."""
        if after:
            before, both = self._decode(after), self._decode([*after, *ids])
            if both.startswith(before):
                return both[len(before) :]
        return self._decode(ids)

    def without_specials(self, text: str) -> str:
        """Remove every special token from the text, except `<think>` and `</think>`."""
        return self._special_pattern.sub("", text)

    def without_native_tags(self, text: str) -> str:
        """Replace each reasoning tag other than the think tags with a space, so that its two sides cannot join."""
        return self._native_tag_pattern.sub(" ", text)

    def blank_native_tags(self, text: str) -> str:
        """Return `without_native_tags` with a space for each character of a tag, so that no offset changes."""
        return self._native_tag_pattern.sub(lambda tag: " " * len(tag[0]), text)

    def hides(self, token: int) -> bool:
        """Return whether a token is left out of a response's text: it is special, and no reasoning tag."""
        return token in self._hidden_ids

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(np.array(ids))  # transformers checks a list's items one by one, but no array's

    def _decode_escaping_spelled_tags(self, ids: list[int], after: Sequence[int], follows_tag: bool) -> str:
        """Decode, and escape each reasoning tag that has a token of its own but was spelled with other tokens."""
        text = self.decode(ids, after)
        tag_count = len(self._tag_pattern.findall(text))
        if not tag_count or tag_count == sum(map(ids.count, self._tag_tokens)):
            return text
        if not follows_tag and self._tag_tokens.keys().isdisjoint(ids):
            # A base model may never have learned the tokens for <think> and </think>, and spells both out.
            return self._native_tag_pattern.sub(escape_tag, text)
        is_real: list[bool] = []  # for each tag in the text
        for are_tag_tokens, run in itertools.groupby(ids, self._tag_tokens.__contains__):
            is_real.extend(are_tag_tokens for _ in self._tag_pattern.finditer(self.decode(list(run))))
        verdicts = iter(is_real)
        return self._tag_pattern.sub(lambda tag: tag[0] if next(verdicts, False) else escape_tag(tag), text)


@dataclass(frozen=True)
class StopStrings:
    """Strings that end sampling once the decoded text contains one of them."""

    strings: tuple[str, ...]
    detokenizer: Detokenizer = field(compare=False)

    def first_end(self, context: TokenIds, tokens: list[int], start: int) -> int | None:
        """Return the length of the shortest prefix of `tokens` that contains a stop string, or None if none does.

        `context` is the prompt. The first `start` tokens are known to contain no stop string.
        """
        if not self._ends_between(context, tokens, start, len(tokens)):
            return None
        ends = range(start + 1, len(tokens))
        return next((end for end in ends if self._ends_between(context, tokens, end - 1, end)), len(tokens))

    def _ends_between(self, context: TokenIds, tokens: list[int], start: int, end: int) -> bool:
        """Return whether `tokens[start:end]` complete a stop string, which may have begun in earlier tokens."""
        start = max(0, start - max(len(string.encode()) for string in self.strings))  # a token has at least a byte
        previous = [tokens[start - 1]] if start else context[-1:].tolist()
        text = self.detokenizer.decode(tokens[start:end], previous)
        return any(string in text for string in self.strings)
