"""Attention over a prefix tree on a CPU: the flash kernel runs on blocks of keys, which are merged by log-sum-exp.

A long shared prefix is one block for all its branches, and a short one is copied into each branch's block. No tokens ×
tokens mask is made. Soft-capped scores, which the flash kernel lacks, have a plain PyTorch kernel.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.prefix_tree import Indices, PrefixTree

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
WINDOW_QUERIES = 512  # a sliding window needs a mask, which is made for this many queries at a time
ROW_COST = 60  # the kernel's fixed cost per query, in units of one key; measured with heads of 64
MASKED = -1e30  # finite, so that a block has weight 0, and not NaN, for a query that sees none of it

SCORES_AT_ONCE = 2**22  # bounds the memory of the soft-capped kernel


class Block:
    """One call of the kernel: a range of queries, and the keys that they attend to, which are consecutive on a path."""

    def __init__(self, queries: slice, keys: Indices, window: tuple[int, Indices] | None = None) -> None:
        self.queries, self.keys = queries, keys
        self._window = window  # its size, and the tree's positions
        first, after = int(keys[0]), int(keys[-1]) + 1
        self._key_index = slice(first, after) if after - first == len(keys) else torch.from_numpy(keys).long()
        self.is_diagonal = after > queries.start  # each query is in one block that has its own key
        self.causal = self.is_diagonal and window is None
        # The causal kernel wants a query for each key. Earlier rows serve as dummies, whose results are dropped.
        self.dummy_rows = len(keys) - (queries.stop - queries.start) if self.causal else 0
        self.rows = slice(queries.start - self.dummy_rows, queries.stop)

    def keys_of(self, states: Tensor) -> Tensor:
        """Select the block's keys (or values) from [1, tokens, heads, size], as [1, heads, keys, size]."""
        if isinstance(self._key_index, slice):
            return states[:, self._key_index].transpose(1, 2)
        return states.index_select(1, self._key_index).transpose(1, 2)

    def rows_of(self, states: Tensor) -> Tensor:
        """Select the block's query rows, dummies included, from [1, tokens, heads, ...], as [1, heads, rows, ...]."""
        return states[:, self.rows].transpose(1, 2)

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        """Add the block's gradient `part` to `total` at the block's keys, in place."""
        if isinstance(self._key_index, slice):
            total[0, self._key_index].add_(part)
        else:
            total[0].index_add_(0, self._key_index, part.to(total.dtype))

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """Return the additive [queries, keys] mask of the sliding window, or None if the block has no window."""
        if self._window is None:
            return None
        size, positions = self._window
        behind = positions[self.queries, None] - positions[self.keys]
        return torch.from_numpy(((behind < 0) | (behind >= size)) * np.float32(MASKED)).to(dtype)


class BlockAttention:
    """The CPU implementation of `Attention` for one prefix tree. Blocks are cached for each window size."""

    def __init__(self, tree: PrefixTree) -> None:
        self._positions = tree.positions
        self._blocks: dict[int | None, list[Block]] = {None: _tree_blocks(tree)}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if window is not None and window not in self._blocks:
            self._blocks[window] = [
                part for block in self._blocks[None] for part in _clip_to_window(block, self._positions, window)
            ]
        return _MergedBlocks.apply(query, key, value, sinks, self._blocks[window], scale, softcap)


def _tree_blocks(tree: PrefixTree) -> list[Block]:
    """Split a tree's attention into a causal block for each chain, followed by blocks for shared prefixes.

    A chain is a range of tokens in which each follows its parent. The subtrees that fork from it come after it, those
    from its last fork first. A prefix is copied into their causal blocks until a block of its own costs less. There are
    at most two blocks for each sequence.
    """
    tokens = np.arange(len(tree), dtype=np.int32)
    starts = [0, *(np.flatnonzero(np.diff(tree.positions) != 1) + 1).tolist(), len(tree)]
    own, shared, inherited = [], [], {0: tokens[:0]}
    for number, (start, stop) in enumerate(itertools.pairwise(starts), 1):
        prefix = inherited.pop(start)
        inherited.setdefault(int(tree.ends[start]), prefix)  # for a sibling, unless an earlier fork starts there
        own.append(Block(slice(start, stop), np.concatenate([prefix, tokens[start:stop]])))
        forks = start + 1 + np.flatnonzero(np.diff(tree.ends[start:stop]))  # the token after each
        for before, fork in itertools.pairwise([start, *forks.tolist()]):
            prefix, end = np.concatenate([prefix, tokens[before:fork]]), int(tree.ends[before])
            chains = bisect.bisect_left(starts, end) - number
            if chains * len(prefix) * (ROW_COST + len(prefix) / 2) > (end - stop) * ROW_COST:
                shared.append(Block(slice(stop, end), prefix))
                prefix = tokens[:0]
            inherited[int(tree.ends[fork])] = prefix
    return own + shared


def _clip_to_window(block: Block, positions: Indices, window: int) -> Iterator[Block]:
    """Yield the parts of a block whose keys are within the sliding window of their queries."""
    rows, keys = block.queries, block.keys
    depths = positions[rows] - positions[keys[0]]  # how far each query is from the first key
    if depths.max() < window:
        yield block
        return
    reaching = np.flatnonzero(depths < len(keys) - 1 + window)
    most = max(WINDOW_QUERIES, WINDOW_QUERIES**2 // len(keys))  # few keys make a small mask for many queries
    while len(reaching):
        taken, reaching = np.split(reaching, [reaching.searchsorted(reaching[0] + most)])
        yield Block(
            slice(rows.start + int(taken[0]), rows.start + int(taken[-1]) + 1),
            keys[max(0, depths[taken].min() - window + 1) : depths[taken].max() + 1],
            (window, positions),
        )


class _MergedBlocks(torch.autograd.Function):
    """Attention computed block by block and merged by log-sum-exp (lse), with its gradient.

    Tensors are [1, tokens, heads, head size]. The kernels take heads before tokens.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[Block], scale: float,
        softcap: float | None,
    ) -> Tensor:  # fmt: skip
        kernel = functools.partial(_capped_forward, cap=softcap) if softcap else _flash
        ctx.kernel = functools.partial(_capped_backward, cap=softcap) if softcap else _flash_backward
        dtype = torch.promote_types(query.dtype, torch.float32)
        output, lse = torch.empty(query.shape, dtype=dtype), torch.empty(query.shape[:3], dtype=dtype)
        for block in blocks:
            results = kernel(
                block.rows_of(query), block.keys_of(key), block.keys_of(value),
                is_causal=block.causal, attn_mask=block.mask(query.dtype), scale=scale,
            )  # fmt: skip
            part, part_lse = (result.transpose(1, 2)[:, block.dummy_rows :] for result in results)
            merged, block_lse = output[:, block.queries], lse[:, block.queries]
            if block.is_diagonal:
                merged.copy_(part)
                block_lse.copy_(part_lse)
            else:
                merged.lerp_(part.to(dtype), torch.sigmoid(part_lse - block_lse)[..., None])
                torch.logaddexp(block_lse, part_lse, out=block_lse)
        if sinks is not None:
            output *= torch.sigmoid(lse - sinks)[..., None]
            torch.logaddexp(lse, sinks, out=lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Given the merged output and lse, the kernel's gradient for a block is that block's share of the whole.
        query, key, value, sinks, output, lse = ctx.saved_tensors
        query_grad = torch.empty(query.shape, dtype=lse.dtype)
        key_grad, value_grad = (torch.zeros(states.shape, dtype=lse.dtype) for states in (key, value))
        for block in ctx.blocks:
            block_lse = block.rows_of(lse)
            if block.dummy_rows:
                block_lse = block_lse.clone()
                block_lse[:, :, : block.dummy_rows] = -MASKED  # which gives their keys weight 0
            results = ctx.kernel(
                block.rows_of(gradient), block.rows_of(query), block.keys_of(key), block.keys_of(value),
                block.rows_of(output), block_lse, 0.0, block.causal, attn_mask=block.mask(query.dtype), scale=ctx.scale,
            )  # fmt: skip
            block_query_grad, block_key_grad, block_value_grad = (result[0].transpose(0, 1) for result in results)
            if block.is_diagonal:
                query_grad[0, block.queries] = block_query_grad[block.dummy_rows :]
            else:
                query_grad[0, block.queries].add_(block_query_grad)
            block.add_to_keys(key_grad, block_key_grad)
            block.add_to_keys(value_grad, block_value_grad)
        sinks_grad = None
        if sinks is not None:
            sinks_grad = -((sinks - lse).exp() * (gradient.to(sinks.dtype) * output).sum(3)).sum((0, 1))
        return *(total.to(query.dtype) for total in (query_grad, key_grad, value_grad)), sinks_grad, None, None, None


def _capped_forward(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, attn_mask: Tensor | None, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Return the output of soft-capped attention and each query's log-sum-exp.

    The arguments are those of the flash kernel, with tensors of [1, heads, tokens, head size].
    """
    query, key, value = (_by_key_head(states, key) for states in (query, key, value))
    output, lse = torch.empty_like(query), query.new_empty(query.shape[:3])
    for rows, keys, scores, _ in _capped_scores(query, key, is_causal, attn_mask, scale, cap):
        lse[:, :, rows] = scores.logsumexp(3)
        output[:, :, rows] = scores.softmax(3) @ value[:, :, keys]
    return output.flatten(0, 1)[None], lse.flatten(0, 1)[None]


def _capped_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, dropout: float,
    is_causal: bool, *, attn_mask: Tensor | None, scale: float, cap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the query, key and value gradients of soft-capped attention, recomputing the scores in chunks."""
    gradient, query, key, value, output, lse = (
        _by_key_head(states, key) for states in (gradient, query, key, value, output, lse[..., None])
    )
    query_grad, key_grad, value_grad = (torch.zeros_like(states) for states in (query, key, value))
    along_output = (gradient * output).sum(3, keepdim=True)
    for rows, keys, scores, tanh in _capped_scores(query, key, is_causal, attn_mask, scale, cap):
        weights = (scores - lse[:, :, rows]).exp_()
        value_grad[:, :, keys] += (weights.mT @ gradient[:, :, rows]).sum(1, keepdim=True)
        scores_grad = (gradient[:, :, rows] @ value[:, :, keys].mT - along_output[:, :, rows]) * weights
        scores_grad *= (1 - tanh.square()) * scale
        query_grad[:, :, rows] = scores_grad @ key[:, :, keys]
        key_grad[:, :, keys] += (scores_grad.mT @ query[:, :, rows]).sum(1, keepdim=True)
    return query_grad.flatten(0, 1)[None], key_grad.flatten(0, 1)[None], value_grad.flatten(0, 1)[None]


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """Reshape [1, heads, ...] to [key heads, heads per key head, ...], in at least float32."""
    return states[0].unflatten(0, (key.shape[1], -1)).to(torch.promote_types(states.dtype, torch.float32))


def _capped_scores(
    query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float, cap: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield (query slice, key slice, masked soft-capped scores, their tanh) for one chunk of queries at a time."""
    step = max(1, SCORES_AT_ONCE // (query.shape[0] * query.shape[1] * key.shape[2]))
    for start in range(0, query.shape[2], step):
        rows, keys = slice(start, start + step), slice(start + step if causal else None)
        tanh = (query[:, :, rows] @ key[:, :, keys].mT).mul_(scale / cap).tanh_()
        scores = tanh * cap
        if causal:
            scores += torch.full(scores.shape[2:], -torch.inf).triu_(start + 1)
        yield rows, keys, scores if mask is None else scores.add_(mask[rows]), tanh
