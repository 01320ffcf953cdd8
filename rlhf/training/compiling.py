"""`torch.compile` for functions whose only changing size is the number of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def fused(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """`function` has no gradient. Its matrices have a row for each token, and its vectors are weights."""
    return _for_any_rows(function) if enabled else function


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Each width, dtype and gradient mode is a variant.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, dynamic=False, fullgraph=True)


def varying(tensor: Tensor, *dimensions: int) -> Tensor:
    """Has the first compilation serve every size of these dimensions."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


@functools.cache
def _for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    def plain(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return varying(value.data.contiguous(), 0) if value.dim() > 1 else value.data

    return lambda *arguments: compiled(function)(*map(plain, arguments))
