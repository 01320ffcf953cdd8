"""Attention over a prefix tree on cuDNN, which beats FlexAttention on long segments from Hopper on.

cuDNN's backward pass adds the query's gradient in no fixed order, and PyTorch has no switch for its ordered variant.
So it runs only under `train.deterministic=false`.
"""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.models.kernels.block_attention import Block, Kernel, MergedBlocks, Tiling, tree_blocks
from rlhf.models.packing import GPU_TOKENS
from rlhf.models.prefix_tree import PrefixTree
from rlhf.runtime.errors import first_line

log = logging.getLogger(__name__)

Fallback = Callable[[PrefixTree, torch.device], Callable[..., Tensor]]  # makes the `Attention` for a tree

HEAD_SIZES = (64, 128)
# cuDNN takes about 0.1 s to plan each new shape, so sizes are rounded. A shared block has two sizes, so one is coarse.
TILING = Tiling(row_cost=600, key_unit=GPU_TOKENS, shared_row_unit=8 * GPU_TOKENS)
# Costs in units of one query-key pair in FlexAttention. The first is from an H100, with 16 heads of 128.
PAIR_COST = 0.7
BLOCK_COST = 2e6  # an estimate for a block's launches and copies

# Each sequence's tokens in common with the first, and its own. They make padded, shared and gathered blocks.
PROBE = ((0, 4000), (2100, 1100), (2100, 900), (0, 2192))
TOLERANCE = 0.02  # relative error; on an H100 the kernels agreed within 0.006


def _forward(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, attn_mask: None, scale: float
) -> tuple[Tensor, Tensor]:
    output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(_dense, (query, key, value)), None, True, 0.0, is_causal, False, scale=scale
    )
    return output, lse.view(query.shape[:3])


def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, dropout: float,
    is_causal: bool, *, attn_mask: None, scale: float,
) -> Sequence[Tensor]:  # fmt: skip
    seed = query.new_empty((), dtype=torch.int64)  # only dropout reads it
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *map(_dense, (gradient, query, key, value, output)), lse.contiguous()[..., None], seed, seed,
        None, None, None, query.shape[2], key.shape[2], dropout, is_causal, scale=scale,
    )  # fmt: skip


def _dense(states: Tensor) -> Tensor:
    """Return [1, heads, tokens, size] stored token by token with no gaps.

    PyTorch reuses a plan whatever the strides of the output and its gradient are, so they must never vary.
    """
    _, heads, _, size = states.shape
    if states.stride()[1:] == (size, heads * size, 1):
        return states
    return states.transpose(1, 2).contiguous().transpose(1, 2)


CUDNN = Kernel(_forward, _backward)


class CudnnAttention:
    """An `Attention` for one prefix tree that runs a layer on cuDNN where that is faster, and on `fallback` if not.

    The choice depends on shapes alone, so a recomputed layer makes the same one.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, fallback: Fallback) -> None:
        self._fallback, self._otherwise = fallback, fallback(tree, device)
        self._blocks = tree_blocks(tree, TILING)
        self._is_faster = cudnn_is_faster(tree, self._blocks)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        wanted = self._is_faster and window is None and not softcap and _suits_cudnn(query)
        if wanted and _passes_check(self._fallback, query.device, query.shape[2], *key.shape[2:]):
            return MergedBlocks.apply(query, key, value, sinks, self._blocks, CUDNN, scale)
        return self._otherwise(query, key, value, layer, scale, window, softcap, sinks)


def cudnn_is_faster(tree: PrefixTree, blocks: list[Block]) -> bool:
    """Return True if cuDNN should take less time over these blocks than FlexAttention over their tree."""
    pairs = int(tree.positions.sum(dtype=np.int64)) + len(tree)
    return sum(PAIR_COST * block.pairs + BLOCK_COST for block in blocks) < pairs


def _suits_cudnn(query: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and query.shape[3] in HEAD_SIZES and _is_hopper_or_later(query.device)


@functools.cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def _passes_check(fallback: Fallback, device: torch.device, heads: int, key_heads: int, size: int) -> bool:
    """Return True if cuDNN matches `fallback` here for such heads, forward and backward. Warn if not."""
    try:
        fault = _find_fault(fallback, device, heads, key_heads, size)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # cuDNN may be missing, or have no plan for this GPU
        fault = f"does not run here: {first_line(error)}"
    if fault:
        log.warning("Attention stays on FlexAttention, which is slower on long samples, because cuDNN's %s", fault)
    return not fault


def _probe_tree() -> PrefixTree:
    return PrefixTree.build([np.repeat([0, number], lengths) for number, lengths in enumerate(PROBE)])


# The caller may need no gradients, or be inside a checkpointed layer, which counts the tensors that are saved.
@torch.inference_mode(False)
@torch.enable_grad()
def _find_fault(fallback: Fallback, device: torch.device, heads: int, key_heads: int, size: int) -> str | None:
    """Run cuDNN twice and `fallback` once on seeded random inputs, and describe what is wrong with cuDNN's results."""
    tree = _probe_tree()
    generator, scale, blocks = torch.Generator(device).manual_seed(0), size**-0.5, tree_blocks(tree, TILING)
    upstream, *states = (
        torch.randn(1, len(tree), count, size, generator=generator, dtype=torch.bfloat16, device=device)
        for count in (heads, heads, key_heads, key_heads)
    )
    leaves = [tensor.requires_grad_() for tensor in states]

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        expected = with_gradients(fallback(tree, device)(*leaves, 0, scale, None))
        first, second = (with_gradients(MergedBlocks.apply(*leaves, None, blocks, CUDNN, scale)) for _ in range(2))
    pairs = zip(first + second, expected + expected, strict=True)
    distance = torch.stack([(ours.float() - exact).norm() / exact.float().norm() for ours, exact in pairs]).max().item()
    if not distance <= TOLERANCE:  # also if it is NaN
        return f"differs from it here by {distance:.0%}"
    if not first[0].equal(second[0]):  # a recomputed layer must give the same output
        return "gives two outputs for one input here"
    return None
