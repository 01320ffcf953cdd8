"""Fused kernels on a GPU. On a CPU, compiling would need a toolchain and cost more than it saves."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def fused(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    return _compiled(function) if device.type == "cuda" else function


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Each gradient mode, head count and window is a variant. Past the limit, PyTorch would silently run the plain
    # function, whose memory grows as tokens squared.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function)
