"""Mixture-of-experts layers on a GPU, through transformers' grouped matrix product and within that kernel's limits."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

GROUPED_EXPERTS = "rlhf"  # the `experts_implementation` that selects this code in transformers
ALIGNMENT = 16  # bytes, of a weight's address and of each of its rows
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_BIASES = tuple(f"{name}_bias" for name in _WEIGHTS)


def _forward(experts: Any, hidden: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    """Run the experts with the grouped product, or with the model's own loop for a dtype or size that it refuses."""
    weight = experts.down_proj
    aligned_rows = all(size * weight.itemsize % ALIGNMENT == 0 for size in weight.shape[1:])
    if aligned_rows and weight.dtype != torch.float64:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](_Operands(experts), hidden, *routing, **named_routing)
    return inspect.unwrap(type(experts).forward)(experts, hidden, *routing, **named_routing)


class _Operands:
    """A view of an experts module, with weights that the kernel accepts and biases whose gradients are accurate."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        if name in _WEIGHTS and value.data_ptr() % ALIGNMENT:
            return value.clone()  # DeepSpeed lays parameters end to end, so one may start at any address
        if name in _BIASES and value.requires_grad:
            return _Biases(value)
        return value


class _Biases:
    """A table of experts' biases that is indexed by a one-hot product, so that its gradient is summed in float32.

    Plain indexing would add thousands of tokens' gradients one by one in bfloat16, and a float32 copy is twice as
    large.
    """

    def __init__(self, biases: Tensor) -> None:
        self._biases = biases

    def __getitem__(self, chosen: Tensor) -> Tensor:
        one_hot = chosen[:, None] == torch.arange(len(self._biases), device=chosen.device)
        return one_hot.to(self._biases.dtype) @ self._biases


ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, _forward)
