"""Fused replacements for a layer's RMS norm, SwiGLU gate and rotary embedding, with hand-written gradients.

The outputs of norms and gates are recomputed in the backward pass, which halves the activations that a layer saves.
Matrix products and attention stay outside the compiled code, so ZeRO-3, LoRA and Ulysses never meet the compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.families import family_of, modules_of_class
from rlhf.models.kernels.attention import Attention, refuse_unknown_arguments
from rlhf.models.kernels.compiling import fused
from rlhf.models.kernels.linear import mark_recomputable


def fuse_layers(model: Any, compile: bool = False, config: Any = None) -> None:
    """Replace the norms, MLPs and attention layers in `model` by fused ones, in place.

    Only the classes that the model's `Family` lists are replaced. Pass `config` if `model` has none of its own.
    """
    if config is None:
        config = model.config
    family = family_of(config)
    for module in model.modules():
        name = type(module).__name__
        if name == family.norm:
            _replace_class(module, _Norm, compile)
        elif name == family.mlp and config.hidden_act == "silu":
            _replace_class(module, _Mlp, compile)
    fuse_attention(model, config, compile)


def fuse_attention(model: Any, config: Any, compile: bool) -> None:
    """Replace the attention layers in `model` by fused ones, in place.

    The local engine calls this too, so that it rounds its keys as the trainer does.
    """
    family = family_of(config)
    for module in modules_of_class(model, family.attention):
        module.sliding_window, module.normed_heads = family.window(module), family.normed_heads
        _replace_class(module, _SelfAttention, compile)


def _replace_class(module: Any, kind: type, compile: bool) -> None:
    module.__class__, module.compiled = kind, compile


class _Norm(nn.Module):
    """An RMS norm whose output the next linear layers recompute instead of saving."""

    weight: nn.Parameter
    variance_epsilon: float
    compiled: bool

    def forward(self, hidden: Tensor) -> Tensor:
        def recompute(hidden: Tensor) -> Tensor:
            return fused(_normed, self.compiled)(_rows(hidden), self.weight, self.variance_epsilon)

        normed = _RmsNorm.apply(hidden, self.weight, self.variance_epsilon, self.compiled)
        return mark_recomputable(normed, recompute, hidden)


class _Mlp(nn.Module):
    """A SwiGLU MLP that saves only its gate and up projections for the backward pass."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    compiled: bool

    def forward(self, hidden: Tensor) -> Tensor:
        # The gradient of an index would be a copy into zeros, and that of a squeeze is a view.
        gate, up = self.gate_proj(hidden).squeeze(0), self.up_proj(hidden).squeeze(0)
        gated = mark_recomputable(_Gate.apply(gate, up, self.compiled), fused(_gated, self.compiled), gate, up)
        return self.down_proj(gated)[None]


class _SelfAttention(nn.Module):
    """A Llama-style attention layer with a fused rotary embedding, which calls the `attention` that it is given."""

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    head_dim: int
    layer_idx: int
    scaling: float
    sliding_window: int | None
    normed_heads: bool
    compiled: bool

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention: Attention, **others: Any
    ) -> tuple[Tensor, None]:
        refuse_unknown_arguments(others)
        query, key, value = (
            project(hidden_states).unflatten(2, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.normed_heads:
            query, key = self.q_norm(query), self.k_norm(key)  # type: ignore[operator]
        query, key = (_Rotary.apply(states, *position_embeddings, self.compiled) for states in (query, key))
        output = attention(query, key, value, self.layer_idx, self.scaling, self.sliding_window)
        return self.o_proj(output.flatten(2)), None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, compiled: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.epsilon, ctx.compiled = epsilon, compiled
        return fused(_normed, compiled)(_rows(hidden), weight, epsilon).view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        hidden_grad, weight_grad = fused(_norm_gradients, ctx.compiled)(
            _rows(gradient), _rows(hidden), weight, ctx.epsilon
        )
        return hidden_grad.view_as(hidden), weight_grad, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.compiled = compiled
        return fused(_gated, compiled)(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *fused(_gate_gradients, ctx.compiled)(gradient, *ctx.saved_tensors), None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.compiled = compiled
        return fused(_rotated, compiled)(states[0], cos[0], sin[0], False)[None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return fused(_rotated, ctx.compiled)(gradient[0], cos[0], sin[0], True)[None], None, None, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    return hidden.float().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()


def _normed(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply the RMS norm as transformers does: normalize in float32, then multiply by `weight` in the input's dtype."""
    return (hidden * _inverse_rms(hidden, epsilon)).to(hidden.dtype).mul_(weight)


def _norm_gradients(gradient: Tensor, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scale = _inverse_rms(hidden, epsilon)
    normalized, inner = hidden * scale, (gradient * weight).float()
    along = (inner * normalized).mean(-1, keepdim=True)
    hidden_grad = inner.addcmul_(normalized, along, value=-1).mul_(scale)
    return hidden_grad.to(hidden.dtype), (gradient * normalized).sum(0).to(weight.dtype)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


def _gate_gradients(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(gradient * up, gate), _gated(gate, gradient)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, back: bool) -> Tensor:
    """Apply the rotary embedding, or with `back` its inverse, which is its gradient.

    The result is rounded once, compiled or not. Keys as large as Qwen2.5's would otherwise round differently, which
    moves attention scores by several units.
    """
    wide = states.to(torch.promote_types(states.dtype, torch.float32))
    first, second = wide.chunk(2, dim=2)
    turned = torch.cat([second, -first] if back else [-second, first], dim=2)
    return turned.mul_(sin[:, None]).add_(wide * cos[:, None]).to(states.dtype)
