"""Fused replacements for a layer's attention projections, SwiGLU MLP and RMS norms, with hand-written gradients.

A layer becomes two blocks, one before attention and one for the MLP, each with the norm that precedes it. A block is
one autograd node, and one compiled call in each direction, so the host has little to do. It saves only its input and
its projections, and recomputes the rest. Attention stays outside, so Ulysses never meets the compiler.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.models.families import family_of, modules_of_class
from rlhf.models.kernels.attention import Attention, refuse_unknown_arguments
from rlhf.models.kernels.compiling import fused
from rlhf.models.kernels.linear import Projection, is_plain_linear, mark_recomputable

# A block's name in its layer, and that of the norm whose output only it reads, in the families that name their norm.
NORM_BEFORE = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}

Tensors = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]


def fuse_layers(model: Any, compile: bool = False, config: Any = None) -> None:
    """Replace the norms, MLPs and attention layers in `model` by fused ones, in place.

    Only the classes that the model's `Family` lists are replaced. Pass `config` if `model` has none of its own. The
    local engine calls this too, so that it rounds as the trainer does.
    """
    config = model.config if config is None else config
    family = family_of(config)
    for module in modules_of_class(model, family.norm):
        _replace_class(module, _FusedNorm, compile)
    for module in filter(_has_plain_projections, modules_of_class(model, family.mlp)):
        if config.hidden_act == "silu":
            _replace_class(module, _FusedMlp, compile)
    for module in filter(_has_plain_projections, modules_of_class(model, family.attention)):
        module.sliding_window = family.window(module)
        _replace_class(module, _FusedAttention, compile)
    for layer in model.modules():
        for block_name, norm_name in NORM_BEFORE.items():
            block, norm = getattr(layer, block_name, None), getattr(layer, norm_name, None)
            if isinstance(block, _FusedMlp | _FusedAttention) and isinstance(norm, _FusedNorm):
                vars(block)["input_norm"] = norm  # not as a submodule, which would give its weight a second name
                norm.is_in_next_block = True


def _has_plain_projections(module: nn.Module) -> bool:
    return all(is_plain_linear(child) for name, child in module.named_children() if name.endswith("_proj"))


def _replace_class(module: Any, kind: type, compile: bool) -> None:
    module.__class__, module.compiled = kind, compile


class _FusedNorm(nn.Module):
    """An RMS norm whose output the next linear layers recompute instead of saving.

    If `is_in_next_block`, it returns its input unchanged, and the MLP or attention after it applies the norm.
    """

    compiled: bool
    is_in_next_block = False

    def forward(self, hidden: Tensor) -> Tensor:
        if self.is_in_next_block:
            return hidden
        norm = _Norm.of(self)
        [normed] = _run_block(_norm_forward, _norm_backward, [norm], self.compiled, hidden)
        return mark_recomputable(normed, lambda saved: fused(_normed, self.compiled)(_rows(saved), norm), hidden)


class _FusedMlp(nn.Module):
    """A SwiGLU MLP, which first applies its layer's RMS norm if `input_norm` is set."""

    compiled: bool
    input_norm = None

    def forward(self, hidden: Tensor) -> Tensor:
        parts = [_Norm.of(self.input_norm), *map(Projection.of, (self.gate_proj, self.up_proj, self.down_proj))]
        return _run_block(_mlp_forward, _mlp_backward, parts, self.compiled, hidden)[0]


class _FusedAttention(nn.Module):
    """A Llama-style attention layer, which calls the `attention` that it is given."""

    o_proj: nn.Module
    layer_idx: int
    scaling: float
    sliding_window: int | None
    compiled: bool
    input_norm = None

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention: Attention, **others: Any
    ) -> tuple[Tensor, None]:
        refuse_unknown_arguments(others)
        norms = map(_Norm.of, (self.input_norm, self._modules.get("q_norm"), self._modules.get("k_norm")))
        parts = [*norms, *map(Projection.of, (self.q_proj, self.k_proj, self.v_proj))]
        query, key, value = _run_block(
            _qkv_forward, _qkv_backward, parts, self.compiled, hidden_states, *position_embeddings
        )
        output = attention(query, key, value, self.layer_idx, self.scaling, self.sliding_window)
        return self.o_proj(output.flatten(2)), None


def _run_block(
    forward: Callable[..., Any], backward: Callable[..., Any], parts: list[Any], compiled: bool, *inputs: Tensor
) -> Tensors:
    """Run a hand-written `forward` and `backward` as one autograd node, on the norms and projections in `parts`.

    `forward(parts, *inputs)` returns the outputs and what to save. `backward(parts, *inputs, *saved, *output_grads)`
    returns the gradients of the hidden states and of each part's `parameters()`. Both work on a row for each token.
    Of the `inputs`, only the first, the hidden states, gets a gradient.
    """
    if not torch.is_grad_enabled():
        return _shaped_like(inputs[0], fused(forward, compiled)(parts, *map(_rows, inputs))[0])
    parameters = (parameter for part in parts for parameter in part.parameters())
    return _Block.apply(fused(forward, compiled), fused(backward, compiled), parts, inputs[1:], inputs[0], *parameters)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, parts: Any, others: Tensors, hidden: Tensor, *_: Any) -> Tensors:
        ctx.compute_gradients, ctx.parts, ctx.shape = backward, parts, hidden.shape
        inputs = [_rows(tensor) for tensor in (hidden, *others)]
        outputs, saved = forward(parts, *inputs)
        ctx.save_for_backward(*inputs, *saved)
        return _shaped_like(hidden, outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        rows = (gradient.flatten(0, len(ctx.shape) - 2) for gradient in gradients)
        hidden_grad, *parameter_grads = ctx.compute_gradients(ctx.parts, *ctx.saved_tensors, *rows)
        return None, None, None, None, hidden_grad.view(ctx.shape), *parameter_grads


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _shaped_like(hidden: Tensor, outputs: Tensors) -> Tensors:
    """Undo `_rows` on a block's outputs."""
    return tuple(output.unflatten(0, hidden.shape[:-1]) for output in outputs)


class _Norm(NamedTuple):
    """The weight of an RMS norm over the last dimension. Without a weight there is no norm."""

    weight: Any = None
    epsilon: float = 0.0

    @classmethod
    def of(cls, module: Any) -> "_Norm":
        return cls() if module is None else cls(module.weight, module.variance_epsilon)

    def parameters(self) -> tuple[Tensor | None]:
        return (self.weight,)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    return hidden.float().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()


def _normed(hidden: Tensor, norm: _Norm) -> Tensor:
    """Apply the RMS norm as transformers does: normalize in float32, then apply the weight in the input's dtype."""
    if norm.weight is None:
        return hidden
    return (hidden * _inverse_rms(hidden, norm.epsilon)).to(hidden.dtype).mul_(norm.weight)


def _norm_gradients(gradient: Tensor, hidden: Tensor, norm: _Norm) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of an RMS norm's input and weight."""
    if norm.weight is None:
        return gradient, None
    scale = _inverse_rms(hidden, norm.epsilon)
    normalized, inner = hidden * scale, (gradient * norm.weight).float()
    along = (inner * normalized).mean(-1, keepdim=True)
    hidden_grad = inner.addcmul_(normalized, along, value=-1).mul_(scale).to(hidden.dtype)
    if not norm.weight.requires_grad:
        return hidden_grad, None
    return hidden_grad, _rows(gradient * normalized).sum(0).to(norm.weight.dtype)


def _norm_forward(parts: list[Any], hidden: Tensor) -> tuple[Tensors, Tensors]:
    return (_normed(hidden, parts[0]),), ()


def _norm_backward(parts: list[Any], hidden: Tensor, gradient: Tensor) -> Gradients:
    return _norm_gradients(gradient, hidden, parts[0])


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


def _mlp_forward(parts: list[Any], hidden: Tensor) -> tuple[Tensors, Tensors]:
    norm, gate_proj, up_proj, down_proj = parts
    normed = _normed(hidden, norm)
    gate, up = gate_proj.forward(normed), up_proj.forward(normed)
    return (down_proj.forward(_gated(gate, up)),), (gate, up)


def _mlp_backward(parts: list[Any], hidden: Tensor, gate: Tensor, up: Tensor, gradient: Tensor) -> Gradients:
    norm, gate_proj, up_proj, down_proj = parts
    gated_grad, down_grads = down_proj.backward(gradient, _gated(gate, up))
    normed = _normed(hidden, norm)
    normed_grad, up_grads = up_proj.backward(_gated(gate, gated_grad), normed)
    gate_grad = torch.ops.aten.silu_backward(gated_grad.mul_(up), gate)
    normed_grad, gate_grads = gate_proj.backward(gate_grad, normed, normed_grad)
    return *_norm_gradients(normed_grad, hidden, norm), *gate_grads, *up_grads, *down_grads


def _qkv_forward(parts: list[Any], hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensors, tuple[Any, ...]]:
    """Return the rotated queries and keys and the values, as [tokens, heads, head size]."""
    norm, q_norm, k_norm, *projections = parts
    normed = _normed(hidden, norm)
    query, key, value = (each.forward(normed).unflatten(1, (-1, cos.shape[1])) for each in projections)
    outputs = _rotated(_normed(query, q_norm), cos, sin), _rotated(_normed(key, k_norm), cos, sin), value
    return outputs, (None, None) if q_norm.weight is None else (query, key)


def _qkv_backward(
    parts: list[Any], hidden: Tensor, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor,
    query_grad: Tensor, key_grad: Tensor, value_grad: Tensor,
) -> Gradients:  # fmt: skip
    norm, q_norm, k_norm, q_proj, k_proj, v_proj = parts
    normed = _normed(hidden, norm)
    # The gradient of a rotation is the rotation back.
    query_grad, q_norm_grad = _norm_gradients(_rotated(query_grad, cos, -sin), query, q_norm)
    key_grad, k_norm_grad = _norm_gradients(_rotated(key_grad, cos, -sin), key, k_norm)
    normed_grad, q_grads = q_proj.backward(query_grad.flatten(1), normed)
    normed_grad, k_grads = k_proj.backward(key_grad.flatten(1), normed, normed_grad)
    normed_grad, v_grads = v_proj.backward(value_grad.flatten(1), normed, normed_grad)
    return *_norm_gradients(normed_grad, hidden, norm), q_norm_grad, k_norm_grad, *q_grads, *k_grads, *v_grads


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to [tokens, heads, head size].

    The result is rounded once, compiled or not. Keys as large as Qwen2.5's would otherwise round differently, which
    moves attention scores by several units.
    """
    wide = states.to(torch.promote_types(states.dtype, torch.float32))
    first, second = wide.chunk(2, dim=2)
    turned = torch.cat([-second, first], dim=2)
    return turned.mul_(sin[:, None]).add_(wide * cos[:, None]).to(states.dtype)
