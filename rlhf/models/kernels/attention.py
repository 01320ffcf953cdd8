"""Attention over a prefix tree: the hook into transformers, Ulysses sequence parallelism, and the GPU kernel.

On a GPU it is one FlexAttention kernel, which skips fully masked tiles. The CPU's kernel is in `block_attention`, and
`cudnn_attention` has a faster one for long segments on a GPU.
"""

import re
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import AttentionInterface

from rlhf.models.kernels.block_attention import BlockAttention
from rlhf.models.kernels.compiling import compiled, mark_dynamic
from rlhf.models.kernels.cudnn_attention import CudnnAttention
from rlhf.models.packing import GPU_TOKENS, to_device
from rlhf.models.prefix_tree import PrefixTree
from rlhf.runtime.errors import RunError, first_line

IMPLEMENTATION = "rlhf"  # the `attn_implementation` that selects this attention in transformers

# Positions are in the tree, nothing is cached, dropout is off, and `recurrence` is for other layers.
_IGNORED_ARGUMENTS = frozenset({"position_ids", "use_cache", "dropout", "recurrence"})

BLOCK = 128  # the kernel's tile
MIN_HEAD_SIZE = 16  # the smallest size that Triton's matrix product accepts
# Tokens always fill their tiles. PyTorch cannot tell, and its kernel for ragged tiles overflows a 4090's shared memory.
OPTIONS = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
# For heads of over 256, as in Gemma 4, PyTorch's own forward tiles overflow even an H100's shared memory.
WIDE_OPTIONS = OPTIONS | {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1}


class Attention(Protocol):
    """A function that computes one layer's attention on tensors of [1, tokens, heads, head size].

    `window` is the sliding window in tokens. With `softcap`, a score becomes softcap × tanh(score / softcap). `sinks`
    has one logit per head, which joins the softmax as a key with no value.
    """

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip


def refuse_unknown_arguments(arguments: dict[str, Any]) -> None:
    """Raise RunError for any argument to attention that is not None, such as a mask, unless it is safe to ignore.

    Safe are `position_ids`, `use_cache`, `dropout` and `recurrence`.
    """
    if unknown := [name for name, value in arguments.items() if value is not None and name not in _IGNORED_ARGUMENTS]:
        raise RunError(f"the model gives attention {', '.join(unknown)}, which attention over a prefix tree lacks.")


def _transformers_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *,
    attention: Attention, scaling: float | None = None, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Adapt a call from a transformers layer to the `attention` function that was passed to the model's forward.

    Each forward pass brings its own function, so nothing in the process is patched.
    """
    refuse_unknown_arguments(others | {"attention_mask": attention_mask})
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    size = value.shape[3]
    widest = max(size, key.shape[3])  # kernels and caches take one head size
    if size != key.shape[3]:
        query, key, value = (nn.functional.pad(x, (0, widest - x.shape[3])) for x in (query, key, value))
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    sinks = None if s_aux is None else s_aux.to(torch.promote_types(s_aux.dtype, torch.float32), copy=True)
    output = attention(query, key, value, module.layer_idx, scale, sliding_window, softcap, sinks)  # type: ignore[arg-type]
    return output if size == widest else output[..., :size], None


AttentionInterface.register(IMPLEMENTATION, _transformers_attention)


def packed_attention(
    tree: PrefixTree, device: torch.device, sequence_group: Any = None, deterministic: bool = True
) -> Attention:
    """Return the attention function for one micro-batch's prefix tree, sequence-parallel if given a process group.

    Unless it must be `deterministic`, its gradients on a GPU may differ in their last bits from call to call.
    """
    local: Attention
    if device.type != "cuda":
        local = BlockAttention(tree)
    elif deterministic:
        local = FlexAttention(tree, device)
    else:
        local = CudnnAttention(tree, device, FlexAttention)
    return local if sequence_group is None else _ulysses(local, sequence_group)


def _ulysses(local: Attention, group: Any) -> Attention:
    """Wrap `local` in Ulysses all-to-alls, so that each rank attends over all tokens for its share of the heads."""
    from deepspeed.sequence.layer import DistributedAttention

    distributed = DistributedAttention(local, group, scatter_idx=2, gather_idx=1)
    ranks = group.size()

    def attend(
        query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        heads, key_heads = query.shape[2], key.shape[2]
        copies = key_head_copies(heads, key_heads, ranks)
        if copies > 1:
            key, value = (states.repeat_interleave(copies, dim=2) for states in (key, value))
        if missing := -key.shape[2] % ranks:
            query = nn.functional.pad(query, (0, 0, 0, missing * heads // key.shape[2]))
            key, value = (nn.functional.pad(states, (0, 0, 0, missing)) for states in (key, value))
        if sinks is not None:
            sinks = nn.functional.pad(sinks, (0, query.shape[2] - heads)).view(ranks, -1)[group.rank()]
        return distributed(query, key, value, 0, None, layer, scale, window, softcap, sinks)[:, :, :heads]

    return attend


def key_head_copies(heads: int, key_heads: int, ranks: int) -> int:
    """Return how many times to repeat each key-value head so that Ulysses gives a rank the fewest query heads.

    The key-value heads are then padded to a multiple of `ranks`, and repeating them can reduce that padding.
    """
    queries_per_key = heads // key_heads
    divisors = [copies for copies in range(1, queries_per_key + 1) if queries_per_key % copies == 0]
    return min(divisors, key=lambda copies: -(-key_heads * copies // ranks) * (queries_per_key // copies))


class FlexAttention:
    """The GPU implementation of `Attention` for one prefix tree. Block masks are cached for each window size."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._padding_tokens = -len(tree) % GPU_TOKENS
        tree = tree.padded(len(tree) + self._padding_tokens)
        self._ends, self._positions = to_device([tree.ends, tree.positions], device).int()
        self._masks: dict[int | None, tuple[Tensor, ...]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if window not in self._masks:
            self._masks[window] = _mask_tensors(self._ends, self._positions, window)
        _, tokens, _, size = query.shape
        padding = (0, max(0, MIN_HEAD_SIZE - size), 0, 0, 0, self._padding_tokens)  # zeros change no score
        if any(padding):
            query, key, value = (nn.functional.pad(states, padding) for states in (query, key, value))
        attend = compiled(_attend, rounds_as_eager=False) if query.is_cuda else _attend
        query, key, value = (mark_dynamic(states.contiguous(), 1) for states in (query, key, value))
        try:
            output = attend(query, key, value, scale, softcap, sinks, *self._masks[window])
        except torch._dynamo.exc.ShortenTraceback as error:  # what the compiler's failures derive from
            raise RunError(_compile_failure(error)) from None
        return output[:, :tokens, :, :size] if any(padding) else output


def _compile_failure(error: Exception) -> str:
    """Describe the compiler's failure, naming the tools that it needs only if one of them is the cause."""
    cause = getattr(error, "inner_exception", error)
    if re.search(r"C compiler|\b(gcc|cc|clang)\b|Python\.h|working triton", str(cause)):
        return f"attention does not compile. On a GPU it needs Triton, gcc and Python.h: {first_line(cause)}"
    return f"attention does not compile: {first_line(cause)}"


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, sinks: Tensor | None,
    ends: Tensor, positions: Tensor, earliest: Tensor, *blocks: Tensor,
) -> Tensor:  # fmt: skip
    """Run FlexAttention under the tree's mask, which the last arguments give as `_mask_tensors` returns them."""

    def visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (column <= row) & (row < ends[column]) & (earliest[row] <= positions[column])

    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)  # type: ignore[operator]

    tokens = query.shape[1]
    mask = BlockMask((tokens, tokens), *blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible)  # type: ignore[misc,arg-type]
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output, extra = flex_attention(  # type: ignore[call-overload]
        query, key, value, capped if softcap else None, mask, scale, enable_gqa=True,
        kernel_options=WIDE_OPTIONS if query.shape[3] > 256 else OPTIONS, return_aux=AuxRequest(lse=sinks is not None),
    )  # fmt: skip
    if sinks is not None:  # scale down by the probability that the sink takes
        output = (output * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(output.dtype)
    return output.transpose(1, 2)


def _mask_tensors(ends: Tensor, positions: Tensor, window: int | None) -> tuple[Tensor, ...]:
    """Return each token's subtree end, position and earliest visible position, then the tables of a `BlockMask`.

    The tables are computed from each tile's minima and maxima, which costs tiles² and not tokens².
    """
    # The window is passed as each query's earliest visible position, so one kernel serves windowed and full layers.
    earliest = torch.zeros_like(positions) if window is None else positions - window + 1
    (min_end, max_end), (min_position, max_position), (min_earliest, max_earliest) = (
        column.view(-1, BLOCK).aminmax(dim=1) for column in (ends, positions, earliest)
    )
    keys = torch.arange(0, len(ends), BLOCK, device=ends.device)  # the first of each tile
    queries = keys[:, None]
    # The tiles of keys that some query of a tile may see, and those that all its queries see whole.
    some = (keys <= queries) & (queries < max_end) & (min_earliest[:, None] <= max_position)
    whole = (keys < queries) & (queries + BLOCK <= min_end) & (max_earliest[:, None] <= min_position)
    partial = some & ~whole
    columns = [mark_dynamic(column.clone(), 0) for column in (ends, positions, earliest)]
    return *columns, *(table for chosen in (partial, whole, partial.t(), whole.t()) for table in _block_table(chosen))


def _block_table(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a boolean matrix of tiles to `BlockMask`'s format: a count per row, and indices with the chosen first."""
    chosen = chosen.contiguous().int()[None, None]
    indices = chosen.argsort(dim=3, descending=True, stable=True).int()
    return mark_dynamic(chosen.sum(3, dtype=torch.int32), 2), mark_dynamic(indices, 2, 3)
