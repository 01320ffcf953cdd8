"""Attention over a prefix tree on a GPU: one fused FlexAttention kernel, which skips the tiles that no token sees."""

import re

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rlhf.models.compiling import compiled, varying
from rlhf.models.packing import GPU_TOKENS, to_device
from rlhf.models.prefix_tree import PrefixTree
from rlhf.runtime.errors import RunError, first_line

BLOCK = 128  # the kernel's tile
LEAST_HEAD_SIZE = 16  # of Triton's matrix product
# Tokens always fill their tiles. PyTorch cannot tell, and its kernel for ragged tiles overflows a 4090's shared memory.
OPTIONS = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
# For heads of over 256, as in Gemma 4, PyTorch's own forward tiles overflow even an H100's shared memory.
WIDE_OPTIONS = OPTIONS | {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1}


class FlexAttention:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._filler = -len(tree) % GPU_TOKENS
        tree = tree.padded(len(tree) + self._filler)
        self._ends, self._positions = to_device([tree.ends, tree.positions], device).int()
        self._masks: dict[int | None, tuple[Tensor, ...]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if window not in self._masks:
            self._masks[window] = _mask(self._ends, self._positions, window)
        _, tokens, _, size = query.shape
        padding = (0, max(0, LEAST_HEAD_SIZE - size), 0, 0, 0, self._filler)  # zeros change no score
        if any(padding):
            query, key, value = (nn.functional.pad(states, padding) for states in (query, key, value))
        attend = compiled(_attend, rounds_as_eager=False) if query.is_cuda else _attend
        query, key, value = (varying(states.contiguous(), 1) for states in (query, key, value))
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
    if sinks is not None:  # the share of the softmax that the sink leaves
        output = (output * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(output.dtype)
    return output.transpose(1, 2)


def _mask(ends: Tensor, positions: Tensor, window: int | None) -> tuple[Tensor, ...]:
    """What `visible` reads of each token, then `BlockMask`'s tables, at a cost of tiles² and not tokens²."""
    # The window is data, the earliest position that each query sees, so that one kernel serves layers with and without.
    earliest = torch.zeros_like(positions) if window is None else positions - window + 1
    (least_end, most_end), (least_position, most_position), (least_earliest, most_earliest) = (
        column.view(-1, BLOCK).aminmax(dim=1) for column in (ends, positions, earliest)
    )
    keys = torch.arange(0, len(ends), BLOCK, device=ends.device)  # the first of each tile
    queries = keys[:, None]
    # The tiles of keys that some query of a tile may see, and those that all its queries see whole.
    some = (keys <= queries) & (queries < most_end) & (least_earliest[:, None] <= most_position)
    whole = (keys < queries) & (queries + BLOCK <= least_end) & (most_earliest[:, None] <= least_position)
    partial = some & ~whole
    columns = [varying(column.clone(), 0) for column in (ends, positions, earliest)]
    return *columns, *(table for chosen in (partial, whole, partial.t(), whole.t()) for table in _listed(chosen))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many tiles are chosen, and their indices first."""
    chosen = chosen.contiguous().int()[None, None]
    indices = chosen.argsort(dim=3, descending=True, stable=True).int()
    return varying(chosen.sum(3, dtype=torch.int32), 2), varying(indices, 2, 3)
