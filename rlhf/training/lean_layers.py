"""Halves what a layer keeps for the backward pass, by recomputing its norms and its gate."""

from typing import Any

import torch
from torch import Tensor, nn

from rlhf.training.linear import remakeable


def store_less(backbone: Any) -> None:
    for layer in backbone.layers:
        for name in ("input_layernorm", "post_attention_layernorm"):
            getattr(layer, name).__class__ = _Norm
        if backbone.config.hidden_act == "silu":
            layer.mlp.__class__ = _Mlp


class _Norm(nn.Module):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        scale = hidden.detach().float().square().mean(-1, keepdim=True).add_(self.variance_epsilon).rsqrt_()
        return remakeable(_RmsNorm.apply(hidden, self.weight, scale), lambda: _normed(hidden, self.weight, scale))


class _Mlp(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        return self.down_proj(remakeable(_Gate.apply(gate, up), lambda: _gated(gate, up)))


def _normed(hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Rounds as transformers does: normalized in float32, then weighted in the model's dtype."""
    return (hidden * scale).to(hidden.dtype).mul_(weight)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), _gated(gate, gradient)


class _RmsNorm(torch.autograd.Function):
    """`scale` is 1 / RMS of `hidden`, and the backward pass accounts for that."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, scale)
        return _normed(hidden, weight, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normalized, inner = hidden * scale, (gradient * weight).float()
        for_weight = (gradient * normalized).flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along = (inner * normalized).mean(-1, keepdim=True)
        return inner.addcmul_(normalized, along, value=-1).mul_(scale).to(hidden.dtype), for_weight, None
