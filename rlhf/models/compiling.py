"""`torch.compile` for functions whose only changing size is the number of tokens."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf.runtime.errors import first_line

log = logging.getLogger(__name__)

_build_failures: list[str] = []  # after the first, nothing more is tried


def fused(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """`function` has no gradient. Its matrices have a row for each token, and its vectors are weights."""
    return _for_any_rows(function) if enabled else function


@functools.cache
def compiled(function: Callable[..., Any], rounds_as_eager: bool = True) -> Callable[..., Any]:
    """Compile `function`. By default it keeps eager PyTorch's roundings to bfloat16, which the sampler makes too."""
    # Each width, dtype and gradient mode is a variant.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, dynamic=False, fullgraph=True, options={"emulate_precision_casts": rounds_as_eager})


def varying(tensor: Tensor, *dimensions: int) -> Tensor:
    """Has the first compilation serve every size of these dimensions."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def warn_of_giving_way(fault: str) -> None:
    log.warning(
        "Training without compiled layers, which is slower. Here the compiled code %s. "
        "train.compile=false skips this attempt.",
        fault,
    )


@functools.cache
def _for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    def plain(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return varying(value.data.contiguous(), 0) if value.dim() > 1 else value.data

    def call(*arguments: Any) -> Any:
        if not _build_failures:
            try:
                return compiled(function)(*map(plain, arguments))
            except torch._dynamo.exc.ShortenTraceback as error:  # at any step, since a rare size is a new variant
                _build_failures.append(first_line(error))
                warn_of_giving_way(f"does not build: {_build_failures[0]}")
        return function(*arguments)

    return call
