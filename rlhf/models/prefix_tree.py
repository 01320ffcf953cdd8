"""The prefix tree, which packs token sequences into one so that each shared prefix is computed once."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhf.types import TokenIds, TokenSequence

Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """Sequences merged into a trie whose tokens are stored in depth-first order.

    Query `q` attends to key `k` if `k <= q < ends[k]`, which means that `k` is `q` or one of its ancestors.
    """

    tokens: TokenIds
    positions: Indices  # each token's position in its sequences, which is its depth
    ends: Indices  # the index after each token's subtree
    paths: list[Indices]  # `tokens[paths[i]]` is input i

    @classmethod
    def build(cls, inputs: Sequence[TokenIds]) -> "PrefixTree":
        """Merge token sequences into a tree in which each shared prefix is stored once."""
        order, overlaps = sort_by_prefix(inputs)
        size = sum(map(len, inputs)) - sum(overlaps)
        tokens, positions, ends = np.empty((3, size), np.int32)
        counting = np.arange(size, dtype=np.int32)
        path, start = counting[:0], 0
        paths = [path] * len(inputs)
        for index, overlap in zip(order, overlaps, strict=True):
            ends[path[overlap:]] = start
            own = slice(start, start + len(inputs[index]) - overlap)
            tokens[own], positions[own] = inputs[index][overlap:], counting[overlap : len(inputs[index])]
            path = paths[index] = np.concatenate([path[:overlap], counting[own]])
            start = own.stop
        ends[path] = size
        return cls(tokens, positions, ends, paths)

    def __len__(self) -> int:
        return len(self.tokens)

    def padded(self, size: int) -> "PrefixTree":
        """Return the tree padded to `size` tokens. The padding is a separate sequence, which no real token sees."""
        if not (padding := size - len(self)):
            return self
        return replace(
            self,
            tokens=np.concatenate([self.tokens, np.zeros(padding, np.int32)]),
            positions=np.concatenate([self.positions, np.arange(padding, dtype=np.int32)]),
            ends=np.concatenate([self.ends, np.full(padding, size, np.int32)]),
        )


def sort_by_prefix(inputs: Sequence[TokenIds]) -> tuple[list[int], list[int]]:
    """Sort sequences so that those with a common prefix are adjacent, which is the tree's depth-first order.

    Returns the indices of `inputs` in that order, and the number of tokens that each shares with the one before it. An
    input is read only about as far as it takes to tell it from the others.
    """
    keys, tied, reach = [b""] * len(inputs), list(range(len(inputs))), 16
    while tied:
        for index in tied:
            keys[index] = inputs[index][:reach].astype(np.int32, copy=False).tobytes()
        counts = Counter(keys[index] for index in tied)
        tied = [index for index in tied if counts[keys[index]] > 1 and len(inputs[index]) > reach]
        reach *= 8
    order = sorted(range(len(inputs)), key=keys.__getitem__)
    neighbours = itertools.pairwise([b"", *(keys[index] for index in order)])
    return order, [_common_prefix_length(*pair) for pair in neighbours]


def _common_prefix_length(first: bytes, second: bytes) -> int:
    if not (count := min(len(first), len(second)) // 4):
        return 0
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    at = int(differs.argmax())
    return at if differs[at] else count


def attention_pairs(text_config: Any, sequences: Sequence[TokenSequence]) -> int:
    """Count the query-key pairs that an average attention layer computes for `sequences`, to estimate FLOPs.

    A shared prefix counts once.
    """
    inputs = [np.concatenate([sequence.prompt, sequence.response[:-1]]) for sequence in sequences]
    lengths, overlaps = [len(tokens) for tokens in inputs], sort_by_prefix(inputs)[1]
    windows = Counter(_layer_windows(text_config))
    total = sum(
        layers * (_causal_pairs(lengths, window) - _causal_pairs(overlaps, window))
        for window, layers in windows.items()
    )
    return total // max(1, windows.total())


def _layer_windows(text_config: Any) -> list[int | None]:
    """Return each attention layer's sliding window, or None for full attention. Linear attention is left out.

    With no `layer_types`, return one entry, the config's window, which stands for all the layers.
    """
    window = getattr(text_config, "sliding_window", None)
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"]
    return [window if kind == "sliding_attention" else None for kind in kinds if kind != "linear_attention"]


def _causal_pairs(lengths: list[int], window: int | None) -> int:
    """Count the query-key pairs of causal attention within `window`, summed over sequences of these lengths."""
    seen = [min(length, window or length) for length in lengths]
    return sum(keys * (keys + 1) // 2 + (length - keys) * keys for length, keys in zip(lengths, seen, strict=True))
