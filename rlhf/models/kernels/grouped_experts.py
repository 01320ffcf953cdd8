"""Mixture-of-experts layers on a GPU, through the grouped matrix product and within that kernel's limits.

A token has a row for each expert that it chose, so whatever touches those rows at the model's width is costly. Here
that is one gather and one sum in each direction, besides the products.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_mm

GROUPED_EXPERTS = "rlhf"  # the `experts_implementation` that selects this code in transformers
ALIGNMENT = 16  # bytes, of a weight's address and of each of its rows


def _forward(experts: Any, hidden: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    """Run the experts with the grouped product, or with the model's own loop for a dtype or layout that it refuses."""
    weight = experts.down_proj
    aligned_rows = all(size * weight.itemsize % ALIGNMENT == 0 for size in weight.shape[1:])
    is_gated_mlp = experts.has_gate and not getattr(experts, "has_post_expert_norm", False)  # not in transformers 5.17
    if aligned_rows and is_gated_mlp and weight.dtype != torch.float64:
        return _grouped_forward(experts, hidden, *routing, **named_routing)
    return inspect.unwrap(type(experts).forward)(experts, hidden, *routing, **named_routing)


def _grouped_forward(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Return the weighted sum of each token's experts. The routing's two tensors are [tokens, experts per token]."""
    numbers = torch.arange(experts.num_experts, device=hidden.device)
    row_experts, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(row_experts, numbers, right=True, out_int32=True)
    row_tokens = order // top_k_index.shape[1]
    token_rows = order.argsort().view_as(top_k_index)

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        if weight.data_ptr() % ALIGNMENT:
            weight = weight.clone()  # DeepSpeed lays parameters end to end, so one may start at any address
        return _grouped_mm(rows, weight if experts.is_transposed else weight.mT, ends)

    # Biases are chosen by products, which sum their gradients in float32. Indexing would sum them in bfloat16.
    inner = project(_ToRows.apply(hidden, row_tokens, token_rows), experts.gate_up_proj)
    if experts.has_bias:
        inner = inner.addmm_((row_experts[:, None] == numbers).to(inner.dtype), experts.gate_up_proj_bias)
    # The down projection is linear, so the routing weights can scale its input, which is narrower than its output.
    weights = top_k_weights.to(inner.dtype)
    inner = experts._apply_gate(inner) * weights.flatten().gather(0, order)[:, None]
    bias = None
    if experts.has_bias:
        bias = weights.new_zeros(len(hidden), len(numbers)).scatter(1, top_k_index, weights) @ experts.down_proj_bias
    # Nothing after this product saves a tensor, so a checkpoint's recomputation stops before it.
    output = _ToTokens.apply(project(inner, experts.down_proj), row_tokens, token_rows)
    return (output if bias is None else output + bias).to(hidden.dtype)


class _ToRows(torch.autograd.Function):
    """Copies each token into one row per chosen expert. `row_tokens` maps rows to tokens, and `token_rows` back."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_tokens: Tensor, token_rows: Tensor) -> Tensor:
        ctx.indices = row_tokens, token_rows
        return tokens.index_select(0, row_tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ToTokens.apply(gradient, *ctx.indices), None, None


class _ToTokens(torch.autograd.Function):
    """Sums each token's rows in one pass, in float32 and in the order of its choices. It is `_ToRows` transposed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_tokens: Tensor, token_rows: Tensor) -> Tensor:
        ctx.indices = row_tokens, token_rows
        return nn.functional.embedding_bag(token_rows, rows.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ToRows.apply(gradient, *ctx.indices), None, None


ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, _forward)
