"""Recurrent layers over a prefix tree, across the ranks of a sequence-parallel group.

A branch's convolution reads its ancestors' last inputs, and its delta rule starts from its parent's last state.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.models.delta_rule import Boundaries, DeltaRule
from rlhf.models.packing import to_device
from rlhf.models.prefix_tree import Indices, PrefixTree
from rlhf.models.recurrence import Convolution, Recurrence

CHUNK = 64  # the kernels pad to a multiple of this
LEAST_FILLED = 0.75  # of a row, in a batch of segments


def packed_recurrence(tree: PrefixTree, device: torch.device, sequence_group: Any = None) -> Recurrence:
    local = TreeRecurrence(tree, device)
    return local if sequence_group is None else _Ulysses(local, sequence_group)


@dataclass(eq=False)
class _Segment:
    """A stretch of the tree with no fork inside."""

    tokens: Indices
    parent: "_Segment | None"
    height: int = 0  # segments on the longest way down


@dataclass(frozen=True)
class _Call:
    """The segments of one call of the delta rule: in one row with boundaries, or each padded in a row of its own."""

    segments: list[_Segment]
    widths: list[int]  # with their padding
    boundaries: Boundaries | None


class TreeRecurrence:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._device, self._size, self._segments = device, len(tree), _segments(tree)
        self._plans: dict[bool, tuple[list[_Call], Tensor, Tensor]] = {}
        self._with_history: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        if (reach := weight.shape[1] - 1) not in self._with_history:
            paths: dict[_Segment | None, Indices] = {None: np.full(reach, self._size, np.int32)}  # their last tokens
            for segment in self._segments:
                paths[segment] = np.concatenate([paths[segment.parent], segment.tokens])[len(segment.tokens) :]
            self._with_history[reach] = self._reordering([(paths[s.parent], s.tokens, 0) for s in self._segments])
        there, back = self._with_history[reach]
        return _rows(convolution(_rows(inputs, there)[None], weight)[0], back)

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        if (packed := rule.takes_packed(inputs)) not in self._plans:
            self._plans[packed] = self._plan(packed)
        calls, there, back = self._plans[packed]
        sizes = [sum(call.widths) for call in calls]
        _, key, value, *_ = inputs
        blank = key.new_zeros(*key.shape[1:], value.shape[2], dtype=torch.float32)
        outputs, states = [], dict[_Segment | None, Tensor]({None: blank})
        for call, *parts in zip(calls, *(_rows(tensor, there).split(sizes) for tensor in inputs), strict=True):
            first = torch.stack([states[segment.parent] for segment in call.segments])
            rows = 1 if packed else len(call.segments)
            output, last = rule([part.unflatten(0, (rows, -1)) for part in parts], first, call.boundaries)
            outputs.append(output.flatten(0, 1))
            states.update(zip(call.segments, last.unbind(), strict=True))
        return _rows(torch.cat(outputs), back)

    def _plan(self, packed: bool) -> tuple[list[_Call], Tensor, Tensor]:
        """Return the calls, and the reordering of the tree's tokens into them and back.

        Flash-linear-attention compiles again for each number of rows, so it gets each level of the tree as one row.
        """
        calls = []
        for level in _levels(self._segments):
            if packed:
                lengths = [len(segment.tokens) for segment in level]
                calls.append(_Call(level, lengths, Boundaries.of(lengths, self._device)))
            else:
                calls += [_Call(batch, [len(batch[0].tokens)] * len(batch), None) for batch in _batches(level)]
        pieces = [
            (segment.tokens[:0], segment.tokens, width - len(segment.tokens))
            for call in calls
            for segment, width in zip(call.segments, call.widths, strict=True)
        ]
        return calls, *self._reordering(pieces)

    def _reordering(self, pieces: list[tuple[Indices, Indices, int]]) -> tuple[Tensor, Tensor]:
        """Each piece is (tokens that are only read, its own tokens, how many blanks follow).

        Returns the tokens of all pieces in a row, and where in that row each token of the tree is its piece's own.
        """
        there, back, start = [], np.empty(self._size, np.int64), 0
        for before, own, blanks in pieces:
            there += [before, own, np.full(blanks, self._size, np.int32)]
            back[own] = start + len(before) + np.arange(len(own))
            start += len(before) + len(own) + blanks
        return to_device(np.concatenate(there), self._device), to_device(back, self._device)


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """The index past the last row gives zeros. An embedding adds a repeated row's gradients in a fixed order."""
    table = nn.functional.pad(tensor.flatten(1), (0, 0, 0, 1))
    return nn.functional.embedding(indices, table, padding_idx=len(tensor)).unflatten(1, tensor.shape[1:])


def _segments(tree: PrefixTree) -> list[_Segment]:
    """In depth-first order."""
    cuts = 1 + np.flatnonzero((np.diff(tree.positions) != 1) | (np.diff(tree.ends) != 0))
    segments: list[_Segment] = []
    for tokens in np.split(np.arange(len(tree), dtype=np.int32), cuts):
        parent = segments[-1] if segments else None
        while parent and tree.ends[parent.tokens[0]] <= tokens[0]:
            parent = parent.parent
        segments.append(_Segment(tokens, parent))
    for segment in reversed(segments):
        if segment.parent:
            segment.parent.height = max(segment.parent.height, segment.height + 1)
    return segments


def _levels(segments: list[_Segment]) -> list[list[_Segment]]:
    """Group segments by height, longest first. Each then follows its parent, and all responses run together."""
    ordered = sorted(segments, key=lambda segment: (-segment.height, -len(segment.tokens)))
    return [list(level) for _, level in itertools.groupby(ordered, key=lambda segment: segment.height)]


def _batches(level: list[_Segment]) -> list[list[_Segment]]:
    """Split a level into batches of like length, so that little of a batch is padding."""
    batches = [[level[0]]]
    for segment in level[1:]:
        if max(len(segment.tokens), CHUNK) < LEAST_FILLED * len(batches[-1][0].tokens):
            batches.append([])
        batches[-1].append(segment)
    return batches


class _Ulysses:
    """Trades each rank's share of the tokens for a share of the channels or heads, and back."""

    def __init__(self, local: Recurrence, group: Any) -> None:
        self._local, self._group = local, group

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        # causal-conv1d takes channels in eights.
        own = self._shares(weight[None], 8)[self._group.rank(), 0]
        return self._back(self._local.convolve(self._there(inputs, 8), own, convolution, layer), inputs.shape[1])

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        return self._back(self._local.scan(list(map(self._there, inputs)), rule, layer), inputs[0].shape[1])

    def _shares(self, tensor: Tensor, unit: int) -> Tensor:
        """[tokens, heads, ...] as [ranks, tokens, a rank's heads, ...], with heads of zeros to even them out."""
        ranks = self._group.size()
        padded = nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -tensor.shape[1] % (ranks * unit)))
        return padded.unflatten(1, (ranks, -1)).transpose(0, 1)

    def _there(self, tensor: Tensor, unit: int = 1) -> Tensor:
        return _AllToAll.apply(self._shares(tensor, unit), self._group).flatten(0, 1)

    def _back(self, tensor: Tensor, heads: int) -> Tensor:
        shares = _AllToAll.apply(tensor.unflatten(0, (self._group.size(), -1)), self._group)
        return shares.transpose(0, 1).flatten(1, 2)[:, :heads]


class _AllToAll(torch.autograd.Function):
    """Entry i goes to rank i. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
