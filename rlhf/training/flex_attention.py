"""Packed attention on a GPU: one fused FlexAttention kernel, which skips the blocks that no token sees."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from rlhf.training.compiling import fused
from rlhf.training.packing import Span, to_device

BLOCK = 128  # the kernel's tile; the mask is also read in the last tile's unused slots


class FlexAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        owners: list[int] = []  # the start of a token's segment
        prefixes: list[int] = []  # the start of the prefix that it sees
        positions: list[int] = []
        for span in spans:
            for first, length in ((0, span.prefix), *((span.prefix, branch) for branch in span.branches)):
                # A branch after an empty prefix must not pass for that prefix.
                prefixes += [span.start if span.prefix else -1] * length
                owners += [len(owners)] * length
                positions += range(first, first + length)
        self._tokens, self._device = len(owners), device
        unused = [0] * (-self._tokens % BLOCK)
        self._layout = [to_device(column + unused, device) for column in (owners, prefixes, positions)]
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        attend = fused(flex_attention, self._device)
        # Under 128 tokens PyTorch would choose its decoding kernel, which does not build for most head ratios.
        options = {"BACKEND": "TRITON"}
        return attend(
            query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True, kernel_options=options
        ).transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        owners, prefixes, positions = self._layout

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & ((owners[key] == owners[query]) | (owners[key] == prefixes[query]))
            return seen if window is None else seen & (positions[query] - positions[key] < window)

        # Compiled, it never holds a tokens × tokens tensor.
        create = fused(create_block_mask, self._device)
        return create(visible, None, None, self._tokens, self._tokens, device=self._device, BLOCK_SIZE=BLOCK)
