"""Lays a micro-batch's sequences out as a prefix tree, with no padding but what evens out its shards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from rlhf.models.prefix_tree import PrefixTree
from rlhf.types import TokenSequence

GPU_TOKENS = 256  # a shard is a multiple of this there, so that one compiled kernel serves every length


@dataclass(frozen=True)
class MicroBatch:
    """One rank's shard of a packed micro-batch. All shards together give a row of outputs for each sampled token."""

    tree: PrefixTree  # of all shards, with the padding
    computed: int  # the tree's tokens, less the padding
    outputs: int  # the number of rows of all shards, in the order of the sequences
    tokens: Tensor
    positions: Tensor
    rows: Tensor  # the rows that this shard computes, in rising order
    predicting: Tensor  # for each of those, the index into `tokens` that predicts it; several may share one
    targets: Tensor  # for each of those, the sampled token
    columns: dict[str, Tensor]  # the sequences' columns, cut to those rows


def pack(sequences: Sequence[TokenSequence], shard: int, shards: int, device: torch.device) -> MicroBatch:
    """Pack a micro-batch's sequences into a prefix tree, and return shard number `shard` of `shards`."""
    # A response's last token predicts nothing, so no model reads it.
    tree = PrefixTree.build([np.concatenate([sequence.prompt, sequence.response[:-1]]) for sequence in sequences])
    predictors, sampled = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for sequence, path in zip(sequences, tree.paths, strict=True):
        actions = slice(len(sequence.response)) if sequence.action_mask is None else sequence.actions
        predictors.append(path[len(sequence.prompt) - 1 :][actions])
        sampled.append(sequence.response[actions])
    predicting, targets = np.concatenate(predictors), np.concatenate(sampled)

    # Shards must be equal and not empty.
    unit = GPU_TOKENS if device.type == "cuda" else 1
    size = max(1, -(-len(tree) // (shards * unit))) * unit
    padded, start, end = tree.padded(size * shards), shard * size, (shard + 1) * size
    rows = np.flatnonzero((start <= predicting) & (predicting < end))
    return MicroBatch(
        tree=padded,
        computed=len(tree),
        outputs=len(targets),
        tokens=to_device(padded.tokens[start:end], device),
        positions=to_device(padded.positions[start:end], device),
        rows=to_device(rows, device),
        predicting=to_device(predicting[rows] - start, device),
        targets=to_device(targets[rows], device),
        columns={name: _column(sequences, name, rows, device) for name in (sequences[0].columns if sequences else ())},
    )


def _column(sequences: Sequence[TokenSequence], name: str, rows: NDArray[np.intp], device: torch.device) -> Tensor:
    values = np.concatenate([sequence.columns[name] for sequence in sequences])[rows]
    return to_device(values, device, np.int64 if values.dtype.kind == "i" else values.dtype)


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Copy `values` to a tensor on `device`."""
    tensor = torch.from_numpy(np.array(values, dtype))
    # A copy from pinned memory does not make the host wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
