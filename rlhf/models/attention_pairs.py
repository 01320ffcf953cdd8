"""Counts the pairs of a query and a key that attention must compute, which its FLOPs are proportional to."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhf.models.prefix_tree import sort_by_prefix
from rlhf.types import TokenSequence


def attention_pairs(text_config: Any, sequences: Sequence[TokenSequence]) -> int:
    """Count the pairs in one attention layer, as a mean over those layers. A shared prefix counts once."""
    inputs = [np.concatenate([sequence.prompt, sequence.response[:-1]]) for sequence in sequences]
    lengths, overlaps = [len(tokens) for tokens in inputs], sort_by_prefix(inputs)[1]
    windows = Counter(_windows(text_config))
    total = sum(layers * (_pairs(lengths, window) - _pairs(overlaps, window)) for window, layers in windows.items())
    return total // max(1, windows.total())


def _windows(text_config: Any) -> list[int | None]:
    """The sliding window of each attention layer. With no `layer_types`, all layers have the config's window."""
    window = getattr(text_config, "sliding_window", None)
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"]
    return [window if kind == "sliding_attention" else None for kind in kinds if kind != "linear_attention"]


def _pairs(lengths: list[int], window: int | None) -> int:
    """Sum the causal pairs of sequences of these lengths."""
    seen = [min(length, window or length) for length in lengths]
    return sum(keys * (keys + 1) // 2 + (length - keys) * keys for length, keys in zip(lengths, seen, strict=True))
