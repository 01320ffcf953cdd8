"""Attention over a prefix tree in dense blocks, which a fused kernel runs and which are merged by log-sum-exp.

A long shared prefix is one block for all its branches, and a short one is copied into each branch's block. No tokens ×
tokens mask is made. A CPU runs the blocks on its flash kernel, or in plain PyTorch if scores are soft-capped, and a GPU
may run them on cuDNN (see `cudnn_attention`).
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.models.packing import to_device
from rlhf.models.prefix_tree import Indices, PrefixTree

WINDOW_QUERIES = 512  # a sliding window needs a mask, which is made for this many queries at a time
MASKED = -1e30  # finite, so that a block has weight 0, and not NaN, for a query that sees none of it

SCORES_AT_ONCE = 2**22  # bounds the memory of the soft-capped kernel


class Kernel(NamedTuple):
    """A pair of functions, dense attention and its gradient, with the signatures of PyTorch's CPU flash kernel."""

    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]


class Tiling(NamedTuple):
    """A kernel's cost and size multiples, by which `tree_blocks` cuts a prefix tree's attention into dense blocks."""

    row_cost: float  # the fixed cost of a query in one more block, in units of one key
    key_unit: int = 1  # a block's number of keys is a multiple of this
    shared_row_unit: int = 1  # and so is the number of queries of a shared prefix's block


FLASH = Kernel(
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
FLASH_TILING = Tiling(row_cost=60)  # measured with heads of 64


class Selection:
    """The indices of some of a tree's tokens, followed by `padding` dummies. `tokens` must be rising and not empty."""

    def __init__(self, tokens: Indices, padding: int, tree_size: int) -> None:
        self.tokens, self.size = tokens, len(tokens) + padding
        first, after = int(tokens[0]), int(tokens[-1]) + 1
        self._index: slice | Tensor | None = None  # None until the device is known
        if after - first == len(tokens) and after + padding <= tree_size:
            self._index = slice(first, after + padding)

    def take(self, states: Tensor) -> Tensor:
        """Select from [tokens, heads, ...], as [1, heads, size, ...]. Consecutive tokens are not copied."""
        if self._index is None:
            padding = self.tokens[-1:].repeat(self.size - len(self.tokens))
            self._index = to_device(np.concatenate([self.tokens, padding]), states.device)
        taken = states[self._index] if isinstance(self._index, slice) else states.index_select(0, self._index)
        return taken[None].transpose(1, 2)  # no stride depends on the tree's size, or cuDNN would plan again

    def add(self, total: Tensor, part: Tensor) -> None:
        """Add `part`, which has a row for each selected token, to those rows of `total`, in place.

        `take` must have been called before, and the padding rows of `part` must be 0.
        """
        if isinstance(self._index, Tensor):
            total.index_add_(0, self._index, part.to(total.dtype))
        else:
            total[self._index].add_(part)


class Block:
    """The token indices for one call of a dense kernel: a range of queries, and keys that are consecutive on a path.

    The kernel also gets dummy queries, whose results are dropped. A causal block has a query for each key, so it has
    dummies first if it has keys of a prefix. Dummies at the end round a block's size up to the tiling's unit.
    """

    def __init__(
        self, queries: slice, keys: Indices, tree: PrefixTree, tiling: Tiling, window: int | None = None
    ) -> None:
        self.queries, self._window, self._positions = queries, window, tree.positions
        self.is_diagonal = bool(keys[-1] >= queries.start)  # each query is in one block that has its own key
        self.causal = self.is_diagonal and window is None
        count = queries.stop - queries.start
        before = len(keys) - count if self.causal else 0
        after = -(before + count) % (tiling.key_unit if self.causal else tiling.shared_row_unit)
        self.real_rows = slice(before, before + count)
        self.rows = Selection(np.arange(queries.start - before, queries.stop, dtype=np.int32), after, len(tree))
        self.keys = Selection(keys, after if self.causal else 0, len(tree))  # no real query sees a later key

    @property
    def pairs(self) -> int:
        """The number of query-key pairs that the kernel computes, with those of dummies."""
        return self.rows.size * self.keys.size // (2 if self.causal else 1)

    def lse_of(self, lse: Tensor) -> Tensor:
        """Select the rows' log-sum-exp for the backward kernel. A dummy's is huge, which gives its keys weight 0."""
        taken = self.rows.take(lse)
        if self.real_rows != slice(0, self.rows.size):
            real, taken = taken[:, :, self.real_rows], taken.new_full(taken.shape, -MASKED)
            taken[:, :, self.real_rows] = real
        return taken

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """Return the additive [queries, keys] mask of the sliding window, or None if the block has no window."""
        if self._window is None:
            return None
        behind = self._positions[self.queries, None] - self._positions[self.keys.tokens]
        return torch.from_numpy(((behind < 0) | (behind >= self._window)) * np.float32(MASKED)).to(dtype)


class BlockAttention:
    """The CPU implementation of `Attention` for one prefix tree. Blocks are cached for each window size."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._blocks: dict[int | None, list[Block]] = {None: tree_blocks(tree, FLASH_TILING)}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if window is not None and window not in self._blocks:
            self._blocks[window] = [
                part for block in self._blocks[None] for part in _clip_to_window(block, self._tree, window)
            ]
        kernel = FLASH
        if softcap:
            kernel = Kernel(*(functools.partial(each, cap=softcap) for each in (_capped_forward, _capped_backward)))
        return MergedBlocks.apply(query, key, value, sinks, self._blocks[window], kernel, scale)


def tree_blocks(tree: PrefixTree, tiling: Tiling) -> list[Block]:
    """Split a tree's attention into a causal block for each chain, followed by blocks for shared prefixes.

    A chain is a range of tokens in which each follows its parent. The subtrees that fork from it come after it, those
    from its last fork first. A prefix is copied into their causal blocks until a block of its own costs less. That
    block takes whole units of keys, and the rest are still copied. There are at most two blocks for each sequence.
    """
    tokens = np.arange(len(tree), dtype=np.int32)
    starts = [0, *(np.flatnonzero(np.diff(tree.positions) != 1) + 1).tolist(), len(tree)]
    own, shared, inherited = [], [], {0: tokens[:0]}
    for number, (start, stop) in enumerate(itertools.pairwise(starts), 1):
        prefix = inherited.pop(start)
        inherited.setdefault(int(tree.ends[start]), prefix)  # for a sibling, unless an earlier fork starts there
        own.append(Block(slice(start, stop), np.concatenate([prefix, tokens[start:stop]]), tree, tiling))
        forks = start + 1 + np.flatnonzero(np.diff(tree.ends[start:stop]))  # the token after each
        for before, fork in itertools.pairwise([start, *forks.tolist()]):
            prefix, end = np.concatenate([prefix, tokens[before:fork]]), int(tree.ends[before])
            chains = bisect.bisect_left(starts, end) - number
            cut = len(prefix) - len(prefix) % tiling.key_unit
            if chains * cut * (tiling.row_cost + cut / 2) > (end - stop) * tiling.row_cost:
                shared.append(Block(slice(stop, end), prefix[:cut], tree, tiling))
                prefix = prefix[cut:]
            inherited[int(tree.ends[fork])] = prefix
    return own + shared


def _clip_to_window(block: Block, tree: PrefixTree, window: int) -> Iterator[Block]:
    """Yield the parts of a block whose keys are within the sliding window of their queries."""
    rows, keys = block.queries, block.keys.tokens
    depths = tree.positions[rows] - tree.positions[keys[0]]  # how far each query is from the first key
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
            tree,
            FLASH_TILING,
            window,
        )


class MergedBlocks(torch.autograd.Function):
    """Attention computed block by block and merged by log-sum-exp (lse), with its gradient.

    Tensors are [1, tokens, heads, head size]. The kernels take heads before tokens. A result to which several blocks
    add is summed in at least float32, in the order of the blocks.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[Block], kernel: Kernel,
        scale: float,
    ) -> Tensor:  # fmt: skip
        query, key, value = query[0], key[0], value[0]
        wide = torch.promote_types(query.dtype, torch.float32)
        dtype = query.dtype if sinks is None and all(block.is_diagonal for block in blocks) else wide
        for block in blocks:
            results = kernel.forward(
                block.rows.take(query), block.keys.take(key), block.keys.take(value),
                is_causal=block.causal, attn_mask=block.mask(query.dtype), scale=scale,
            )  # fmt: skip
            part, part_lse = (result[0].transpose(0, 1) for result in results)
            if block is blocks[0]:
                output, lse = _buffer(part, len(query), dtype), _buffer(part_lse, len(query), wide)
            part, part_lse = part[block.real_rows], part_lse[block.real_rows]
            merged, block_lse = output[block.queries], lse[block.queries]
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
        ctx.blocks, ctx.kernel, ctx.scale = blocks, kernel, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Given the merged output and lse, the kernel's gradient for a block is that block's share of the whole.
        query, key, value, sinks, output, lse = ctx.saved_tensors
        gradient, blocks, tokens = gradient[0], ctx.blocks, len(query)
        query_dtype = query.dtype if all(block.is_diagonal for block in blocks) else lse.dtype
        shares_keys = sum(len(block.keys.tokens) for block in blocks) > tokens
        for block in blocks:
            results = ctx.kernel.backward(
                block.rows.take(gradient), block.rows.take(query), block.keys.take(key), block.keys.take(value),
                block.rows.take(output), block.lse_of(lse), 0.0, block.causal,
                attn_mask=block.mask(query.dtype), scale=ctx.scale,
            )  # fmt: skip
            query_part, *key_value_parts = (result[0].transpose(0, 1) for result in results)
            if block is blocks[0]:
                query_grad = _buffer(query_part, tokens, query_dtype)
                key_value_grads = [
                    lse.new_zeros(key.shape) if shares_keys else _buffer(part, tokens, key.dtype)
                    for part in key_value_parts
                ]
            if block.is_diagonal:
                query_grad[block.queries].copy_(query_part[block.real_rows])
            else:
                query_grad[block.queries].add_(query_part[block.real_rows])
            for total, part in zip(key_value_grads, key_value_parts, strict=True):
                if shares_keys:
                    block.keys.add(total, part)
                else:  # so the block's keys are its queries
                    total[block.queries].copy_(part[block.real_rows])
        sinks_grad = None
        if sinks is not None:
            sinks_grad = -((sinks - lse).exp() * (gradient.to(sinks.dtype) * output).sum(2)).sum(0)
        return *(total.to(query.dtype)[None] for total in (query_grad, *key_value_grads)), sinks_grad, None, None, None


def _buffer(first_part: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor that has a row for each token, to collect the blocks' results in.

    If the first block's result fits, as for one long sequence, it serves itself. PyTorch skips a copy onto itself.
    """
    if len(first_part) == tokens and first_part.dtype == dtype and first_part.is_contiguous():
        return first_part
    return first_part.new_empty((tokens, *first_part.shape[1:]), dtype=dtype)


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
