"""Linear layers, with or without LoRA, that save little for the backward pass.

On a CPU they use the faster of MKL and oneDNN. That is chosen by the CPU's model and not by timing, so that a resumed
run rounds as the first one did.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
    prefers_onednn = (_MKL_IS_SLOW or inputs.dtype == torch.bfloat16) and not torch.compiler.is_compiling()
    if _suits_onednn(inputs) and (prefers_onednn or weight.is_mkldnn):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def _is_emulated(tensor: Tensor) -> bool:
    """Return True for bfloat16 on a CPU without instructions for it, where PyTorch's product is 8 to 30 times slower.

    A float32 product that is rounded once gives the same result, as bfloat16 kernels also add in float32.
    """
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not _HAS_BFLOAT16


def _suits_onednn(tensor: Tensor) -> bool:
    return _HAS_ONEDNN and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def _add_product(total: Tensor | None, inputs: Tensor, weight: Tensor) -> Tensor:
    """Add inputs · weightᵀ to `total` in place, and return that. Without a `total`, return the product."""
    if total is None:
        return product(inputs, weight)
    return total.addmm_(inputs, weight.t()) if total.is_cuda else total.add_(product(inputs, weight))


class Projection(NamedTuple):
    """The weights of a linear layer and of its LoRA adapter, with their formulas on [tokens, width] matrices.

    It holds the parameters themselves and no views of them, so ZeRO-3 can release and gather them between the passes.
    """

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Any = None
    lora_b: Any = None
    lora_scale: float = 1.0

    @classmethod
    def of(cls, layer: Any) -> "Projection":
        """Read the current weights of a layer that `is_plain_linear` accepts."""
        if "base_layer" not in layer._modules:
            return cls(layer.weight, layer.bias)
        base = layer.base_layer
        if layer.disable_adapters:
            return cls(base.weight, base.bias)
        factors = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        return cls(base.weight, base.bias, *factors, layer.scaling["default"])

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.lora_a, self.lora_b

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = product(inputs, self.weight, self.bias)
        return outputs if self.lora_a is None else _add_product(outputs, self._low_rank(inputs), self.lora_b)

    def backward(
        self, gradient: Tensor, inputs: Any, input_grad: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """Return the gradients of the inputs and of `parameters()`. The first is added to `input_grad` if given.

        `inputs` may be None if no parameter is trained.
        """
        input_grad = _add_product(input_grad, gradient, self.weight.t())
        weight_grad = product(gradient.t(), inputs.t()) if self.weight.requires_grad else None
        bias_grad = gradient.sum(0) if self.bias is not None and self.bias.requires_grad else None
        if self.lora_a is None:
            return input_grad, (weight_grad, bias_grad, None, None)
        low_rank_grad = product(gradient, self.lora_b.t()).mul_(self.lora_scale)
        lora_grads = product(low_rank_grad.t(), inputs.t()), product(gradient.t(), self._low_rank(inputs).t())
        return _add_product(input_grad, low_rank_grad, self.lora_a.t()), (weight_grad, bias_grad, *lora_grads)

    def _low_rank(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.lora_a).mul_(self.lora_scale)


class FrozenLinear(nn.Module):
    """A linear layer for generation, its weight laid out once for products with up to about 64 rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        if _is_emulated(weight):
            weight = weight.float()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64) if _suits_onednn(weight) else weight
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.weight, self.bias)


def is_plain_linear(layer: nn.Module) -> bool:
    """Return True for PyTorch's own linear layer, bare or under PEFT's LoRA, and for a `FrozenLinear`."""
    if hasattr(layer, "lora_A") and not hasattr(layer, "parameter_name"):  # with that, it adapts experts' weights
        layer = layer.get_submodule("base_layer")
    return type(layer) in (nn.Linear, FrozenLinear)


def mark_recomputable(tensor: Tensor, recompute: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Tag `tensor` so that a linear layer saves `source` instead, and calls `recompute(source)` in backward."""
    tensor.recompute = recompute, source  # type: ignore[attr-defined]
    return tensor


def speed_up_linear_layers(model: nn.Module) -> None:
    """Replace `forward` in place on each layer that `is_plain_linear` accepts, by one that saves less for backward.

    On a CPU it also uses the faster of MKL and oneDNN. No weight changes.
    """
    for layer in filter(is_plain_linear, model.modules()):
        layer.forward = functools.partial(_run_linear, layer)


def _run_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    projection = Projection.of(layer)
    return _Linear.apply(projection, inputs, *projection.parameters())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, inputs: Tensor, *parameters: Tensor | None) -> Tensor:
        ctx.projection = projection
        ctx.recompute, source = getattr(inputs, "recompute", (None, inputs))
        ctx.save_for_backward(source if any(ctx.needs_input_grad[2:]) else None)
        outputs = projection.forward(inputs.reshape(-1, inputs.shape[-1]))
        # Autograd refuses an in-place change, such as an activation's, to a view that a Function returns.
        return torch.ops.aten._unsafe_view(outputs, (*inputs.shape[:-1], outputs.shape[1]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [inputs] = ctx.saved_tensors
        if inputs is not None:
            inputs = (ctx.recompute(inputs) if ctx.recompute else inputs).flatten(0, -2).contiguous()
        input_grad, parameter_grads = ctx.projection.backward(gradient.flatten(0, -2), inputs)
        return None, input_grad.view(*gradient.shape[:-1], input_grad.shape[1]), *parameter_grads
