"""Packed attention for long samples: cuDNN's causal kernel on each sample, with its prompt copied in front.

On an H100 that kernel is so much faster than FlexAttention that it repays computing a short prompt's attention again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rlhf.training.packing import Span

UNIT = 512  # cuDNN builds a plan for each new length, so lengths are multiples of this
SPEEDUP = 1.4  # over FlexAttention, for each pair of a query and a key
CALL_PAIRS = 1500**2  # what a call and its copies cost, in pairs
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def has_fast_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] == 9


def copied_tokens(spans: Sequence[Span]) -> int:
    """The tokens of all calls together."""
    return sum(_padded(span.prefix + branch) for span in spans for branch in span.branches or [0])


def beats_flex(spans: Sequence[Span]) -> bool:
    alone = sum(
        _padded(span.prefix + branch) ** 2 / 2 + CALL_PAIRS for span in spans for branch in span.branches or [0]
    )
    shared = sum(span.prefix**2 / 2 + sum(b * (span.prefix + b / 2) for b in span.branches) for span in spans)
    return alone < shared * SPEEDUP


def causal_attention(spans: Sequence[Span], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    sizes = [size for span in spans for size in (span.prefix, *span.branches)]
    segments = zip(*(states.split(sizes, dim=1) for states in (query, key, value)), strict=True)
    outputs = []
    for span in spans:
        prefix = next(segments)
        for number, length in enumerate(span.branches or [0]):
            branch = next(segments) if span.branches else [states[:, :0] for states in prefix]
            filler = _padded(span.prefix + length) - span.prefix - length  # it comes last, so no real token sees it
            queries, keys, values = (
                torch.cat([first, second, first.new_zeros(1, filler, *first.shape[2:])], dim=1).transpose(1, 2)
                for first, second in zip(prefix, branch, strict=True)
            )
            with sdpa_kernel(_BACKENDS, set_priority=True):
                output = scaled_dot_product_attention(
                    queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
                )
            outputs.append(output.transpose(1, 2)[:, span.prefix if number else 0 : span.prefix + length])
    return torch.cat(outputs, dim=1)


def _padded(tokens: int) -> int:
    return max(1, -(-tokens // UNIT)) * UNIT
