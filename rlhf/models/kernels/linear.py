"""Linear layers that save little for the backward pass, and on a CPU use the faster of MKL and oneDNN.

The library is chosen by the CPU's model and not by timing, so that a resumed run rounds as the first one did.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CPU_CAPABILITY in ("AVX2", "AVX512")
_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
# MKL, the default, leaves AVX-512 unused on other makers' CPUs. Elsewhere it is faster, most of all for gradients.
_MKL_IS_SLOW = _CPU_CAPABILITY == "AVX512" and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return inputs · weightᵀ + bias from the fastest library for this device and dtype, without autograd."""
    if _is_emulated(inputs):
        return product(inputs.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
    if _suits_onednn(inputs) and (weight.is_mkldnn or _MKL_IS_SLOW or inputs.dtype == torch.bfloat16):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def _is_emulated(tensor: Tensor) -> bool:
    """Return True for bfloat16 on a CPU without instructions for it, where PyTorch's product is 8 to 30 times slower.

    A float32 product that is rounded once gives the same result, as bfloat16 kernels also add in float32.
    """
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not _HAS_BFLOAT16


def _suits_onednn(tensor: Tensor) -> bool:
    return _HAS_ONEDNN and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def mark_recomputable(tensor: Tensor, recompute: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Tag `tensor` so that a linear layer saves `sources` instead, and calls `recompute(*sources)` in backward."""
    tensor.recompute = recompute, sources  # type: ignore[attr-defined]
    return tensor


def speed_up_linear_layers(model: nn.Module) -> None:
    """Switch every plain `nn.Linear` in `model`, in place, to use `product` and to honour `mark_recomputable`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear


class FrozenLinear(nn.Module):
    """A linear layer for generation, its weight laid out once for products with up to about 64 rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        if _is_emulated(weight):
            weight = weight.float()
        self.matrix = torch.ops.mkldnn._reorder_linear_weight(weight, 64) if _suits_onednn(weight) else weight
        self.offset = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.matrix, self.offset)


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.recompute, sources = getattr(inputs, "recompute", (None, [inputs]))
        # The parameter itself is saved, not a view of it, so that ZeRO-3 can release and gather it in between.
        ctx.save_for_backward(weight, *(sources if weight.requires_grad else ()))
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *sources = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        if ctx.recompute and needs_weight_grad:
            sources = [ctx.recompute(*sources)]
        rows = gradient.flatten(0, -2)
        return (
            product(gradient, weight.t()) if needs_input_grad else None,
            product(rows.t(), sources[0].flatten(0, -2).contiguous().t()) if needs_weight_grad else None,
            rows.sum(0) if needs_bias_grad else None,
        )
