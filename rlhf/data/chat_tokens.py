"""Tokenization of the successive renderings of one chat, in which each turn is tokenized once."""

import bisect
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlhf.chat.rendering import common_prefix_length
from rlhf.types import TokenIds

Tokenize = Callable[[str], TokenIds]


class Overlong(Exception):
    """A row has more tokens than the limit."""


class _Cut(NamedTuple):
    """A place in a text just after a separator, as the number of characters and of tokens before it."""

    chars: int
    tokens: int
    separator: str


class ChatTokenizer:
    """Tokenizes a text in pieces that end with `separators`, and reuses the pieces that begin the previous text too.

    The result is that of the whole text, because a tokenizer splits at special tokens first.
    """

    def __init__(self, tokenize: Tokenize, separators: re.Pattern[str], limit: int) -> None:
        self._tokenize, self._separators, self._limit = functools.cache(tokenize), separators, limit
        self._text, self._tokens = "", np.zeros(0, np.int32)
        self._cuts = [_Cut(0, 0, "")]

    def __call__(self, text: str) -> TokenIds:
        """Return the text's tokens. Raise Overlong as soon as there are more than `limit`."""
        shared = common_prefix_length(self._text, text)
        cuts = self._cuts[: bisect.bisect(self._cuts, shared, key=lambda cut: cut.chars)]
        pieces = [self._tokens[: cuts[-1].tokens]]
        for found in self._separators.finditer(text, cuts[-1].chars):
            pieces.append(self._piece(text, cuts[-1], found.end()))
            cuts.append(_Cut(found.end(), cuts[-1].tokens + len(pieces[-1]), found[0]))
        pieces.append(self._piece(text, cuts[-1], len(text)))
        self._text, self._tokens, self._cuts = text, np.concatenate(pieces), cuts
        return self._tokens

    def _piece(self, text: str, start: _Cut, end: int) -> TokenIds:
        """Tokenize the text from a cut up to the character `end`."""
        # The separator goes in front, as it may affect the spaces that follow it.
        tokens = self._tokenize(start.separator + text[start.chars : end])
        if start.separator:
            tokens = tokens[1:]
        if start.tokens + len(tokens) > self._limit:
            raise Overlong
        return tokens
