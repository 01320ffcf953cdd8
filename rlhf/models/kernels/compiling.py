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
# Inductor would otherwise choose the order of a sum by timing, and by the sizes that it happens to meet first. A
# resumed run would then round differently.
_FIXED_ROUNDING: dict[str, Any] = {
    "emulate_precision_casts": True,
    "deterministic": True,
    "triton.mix_order_reduction": False,
}


def fused(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """Return `function` compiled for any number of tokens if `enabled`, and otherwise unchanged.

    The compiled function runs without autograd. Its tensor arguments must have a row per token. Weights go inside
    a list or a tuple.
    It compiles when first called. Once any such build has failed, it runs uncompiled, after one warning.
    """
    return _compiled_with_fallback(function) if enabled else function


@functools.cache
def compiled(function: Callable[..., Any], rounds_as_eager: bool = True) -> Callable[..., Any]:
    """Return `function` under `torch.compile`, as one graph with static shapes. It compiles when first called.

    `rounds_as_eager` keeps eager PyTorch's roundings to bfloat16, and gives each sum one fixed order. Unlike with
    `fused`, a failed build raises.
    """
    # Each width, dtype and gradient mode is a variant.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, dynamic=False, fullgraph=True, options=_FIXED_ROUNDING if rounds_as_eager else {})


def mark_dynamic(tensor: Tensor, *dimensions: int) -> Tensor:
    """Mark these dimensions of `tensor` as dynamic, so that one compilation serves every size, and return it."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def warn_eager_fallback(fault: str) -> None:
    """Log a warning that training continues without compiled layers because of `fault`."""
    log.warning(
        "Training without compiled layers, which is slower. Here the compiled code %s. "
        "train.compile=false skips this attempt.",
        fault,
    )


@functools.cache
def _compiled_with_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for any number of rows. Once any build has failed, call it uncompiled."""

    def prepare(value: Any) -> Any:
        return mark_dynamic(value.data.contiguous(), 0) if isinstance(value, Tensor) else value

    def call(*arguments: Any) -> Any:
        if not _build_failures:
            try:
                return compiled(function)(*map(prepare, arguments))
            except torch._dynamo.exc.ShortenTraceback as error:  # at any step, since a rare size is a new variant
                _build_failures.append(first_line(error))
                warn_eager_fallback(f"does not build: {_build_failures[0]}")
        return function(*arguments)

    return call
