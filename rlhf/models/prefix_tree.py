"""Token sequences as one sequence, in which each prefix that they share stands once."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlhf.types import TokenIds

Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """Tokens in depth-first order. Query `q` sees key `k` if `k <= q < ends[k]`."""

    tokens: TokenIds
    positions: Indices  # of each token in the sequences that hold it, which is its depth
    ends: Indices  # the index after each token's subtree
    paths: list[Indices]  # `tokens[paths[i]]` is input i

    @classmethod
    def build(cls, inputs: Sequence[TokenIds]) -> "PrefixTree":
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
        """With filler up to `size` tokens: a sequence of its own, on no path."""
        if not (filler := size - len(self)):
            return self
        return replace(
            self,
            tokens=np.concatenate([self.tokens, np.zeros(filler, np.int32)]),
            positions=np.concatenate([self.positions, np.arange(filler, dtype=np.int32)]),
            ends=np.concatenate([self.ends, np.full(filler, size, np.int32)]),
        )


def sort_by_prefix(inputs: Sequence[TokenIds]) -> tuple[list[int], list[int]]:
    """Indices of `inputs` in depth-first order, and how many tokens each shares with the one before it.

    An input is read only about as far as it takes to tell it from the others.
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
    return order, [_common_tokens(*pair) for pair in neighbours]


def _common_tokens(first: bytes, second: bytes) -> int:
    if not (count := min(len(first), len(second)) // 4):
        return 0
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    at = int(differs.argmax())
    return at if differs[at] else count
