"""Finds the sampled token that holds each character of a response, without tokenizing its text again."""

import functools
import re

import numpy as np
from numpy.typing import NDArray

from rlhf.chat.detokenizer import Detokenizer
from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.chat.template import ChatFormat
from rlhf.types import TokenIds, TurnSpan

Indices = NDArray[np.intp]

_UNDECODABLE = "\ufffd"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" writes an invalid one
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
_THINK_TAGS = {"opening": THINKING, "closing": END_THINKING}
_BLOCK = 64  # characters that `align` compares at once


class TokenLocator:
    """Maps the characters of a turn's text to the tokens that they were decoded from, in linear time."""

    def __init__(self, chat: ChatFormat) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}  # in byte-level BPE
        self._tokenizer, self._reasoning = chat.tokenizer, chat.reasoning
        self._detokenizer = Detokenizer(chat.tokenizer, chat.reasoning.tags)
        self._some_text = self._tokenizer.encode("a", add_special_tokens=False)
        self._bytes_of = functools.cache(self._token_bytes)

    def locate(self, tokens: TokenIds, response: str, span: TurnSpan) -> Indices:
        """Return, for each character of the turn at `span` of `response`, the index of its token among `tokens`.

        A character whose bytes are split over tokens belongs to the last of them.
        """
        source, owners = self._characters(tokens)
        if span.native_text is not None:
            owners = owners[align(source, span.native_text)]
            source, origins = self._translated(span.native_text, span.starts_in_native_reasoning)
            owners = owners[origins]
        return owners[align(source, response[span.start : span.end])]

    def _characters(self, tokens: TokenIds) -> tuple[str, Indices]:
        """Return the text that the tokens spell, and the index of each character's token."""
        pieces = list(map(self._bytes_of, tokens.tolist()))
        text = b"".join(pieces).decode(errors="surrogateescape")
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")
        widths[(codes >= 0xDC80) & (codes <= 0xDCFF)] = 1
        owners = np.searchsorted(np.cumsum(list(map(len, pieces))), np.cumsum(widths))
        return _ESCAPED_BYTE.sub(_UNDECODABLE, text), owners

    def _token_bytes(self, token: int) -> bytes:
        """Return the UTF-8 bytes that a token adds to a response, which need not be whole characters."""
        if self._detokenizer.hides(token):
            return b""
        text = self._detokenizer.decode([token], self._some_text)
        if _UNDECODABLE in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if self._byte_of.keys() >= set(name):
                return bytes(self._byte_of[character] for character in name)
        return text.encode()

    def _translated(self, text: str, is_open: bool) -> tuple[str, Indices]:
        """Return `ChatCodec.translate` of a turn, apart from whitespace, and each character's offset in `text`."""
        pieces: list[str] = []
        origins: list[int] = []
        end = 0
        for kind, piece in self._reasoning.pieces(text, is_open):
            start, end = end, end + len(piece)
            if tag := _THINK_TAGS.get(kind):
                pieces.append(tag)
                origins += [max(start, end - 1)] * len(tag)  # a channel has no closing tag, but ends at the next header
            elif kind != "framing":
                pieces.append(piece)
                origins += range(start, end)
        return self._detokenizer.blank_native_tags("".join(pieces)), np.array(origins, np.intp)


def align(source: str, text: str) -> Indices:
    """Return, for each character of `text`, its offset in `source`, which must not be empty unless `text` is.

    `text` is `source` with some characters left out, and with whitespace or U+FFFD put in. Such an added character gets
    the offset of the one that it precedes.
    """
    offsets = np.full(len(text), len(source) - 1, np.intp)
    read = written = 0
    while read < len(source) and written < len(text):
        if source.startswith(block := text[written : written + _BLOCK], read):
            offsets[written : written + len(block)] = np.arange(read, read + len(block))
            read, written = read + len(block), written + len(block)
        elif source[read] == block[0]:
            offsets[written] = read
            read, written = read + 1, written + 1
        elif source[read] != _UNDECODABLE and (block[0].isspace() or block[0] == _UNDECODABLE):
            offsets[written] = read
            written += 1
        else:
            read += 1
    return offsets
