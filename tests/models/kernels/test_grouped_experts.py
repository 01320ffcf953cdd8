"""The experts' GPU path, run on a CPU, against each model's own loop over experts in float64."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from rlhf.models.backbones import kernels
from tests.support.models import load
from tests.support.operators import Operators


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def errors_of(folder, dtype, tokens, prepare=lambda experts: None, device="cpu"):
    """The relative error of the output and of each gradient."""
    ours = experts_of(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **kernels(on_gpu=True)))
    exact = experts_of(load(folder))
    exact.load_state_dict(ours.state_dict())
    prepare(ours.to(device))
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, ours.config.hidden_size, generator=generator).to(dtype)
    weights, chosen = torch.rand(tokens, ours.num_experts, generator=generator).to(dtype).topk(2)
    results = []
    upstream = 1 + torch.randn(hidden.shape, generator=generator).to(dtype)
    for experts, wide, place in ((ours, dtype, device), (exact, torch.float64, "cpu")):
        leaves = {"hidden": hidden, "weights": weights}
        leaves = {name: leaf.detach().to(place, wide).requires_grad_() for name, leaf in leaves.items()}
        output = experts(leaves["hidden"], chosen.to(place), leaves["weights"])
        output.backward(upstream.to(output))
        leaves |= dict(experts.named_parameters())
        results.append({"output": output} | {name: leaf.grad for name, leaf in leaves.items()})
    return {name: ((results[0][name].cpu() - value).norm() / value.norm()).item() for name, value in results[1].items()}


@pytest.fixture
def products(monkeypatch):
    """Records each grouped product, and refuses an unaligned weight as CUDA's kernel does and the CPU's does not."""
    grouped_mm, calls = nn.functional.grouped_mm, []

    def checked(inputs, weight, **keywords):
        assert weight.data_ptr() % 16 == 0
        calls.append(weight.shape)
        return grouped_mm(inputs, weight, **keywords)

    monkeypatch.setattr(nn.functional, "grouped_mm", checked)
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "family",
    ["mixtral", "qwen3_moe", "glm4_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "qwen3_next", "gemma4_text"],
)
def test_each_familys_experts_with_all_their_gradients(tiny, products, family, device):
    # With one token, most experts are idle.
    for dtype, tokens, tolerance in ((torch.float32, 1, 1e-5), (torch.float32, 50, 1e-5), (torch.bfloat16, 500, 0.02)):
        errors = errors_of(tiny(family), dtype, tokens, device=device)
        assert all(error < tolerance for error in errors.values()), errors
    assert len(products) == 6


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_recomputation_skips_the_down_projection_and_nothing_is_scattered_into_the_tokens(tiny, family):
    experts = experts_of(AutoModelForCausalLM.from_pretrained(tiny(family), **kernels(on_gpu=True)))
    hidden = torch.randn(50, experts.config.hidden_size, dtype=experts.down_proj.dtype, requires_grad=True)
    weights, chosen = torch.rand(50, experts.num_experts, requires_grad=True).topk(2)
    with Operators() as operators:
        checkpoint(experts, hidden, chosen, weights, use_reentrant=False).sum().backward()
    assert operators.calls["_grouped_mm"] == 2 + 1 + 4  # forward, recomputed, backward
    assert not {"index_add", "index_add_", "index_put", "index_put_"} & set(operators.calls)


def test_in_bfloat16_a_bias_gets_the_gradient_of_16k_tokens(tiny, products):
    errors = errors_of(tiny("gpt_oss"), torch.bfloat16, 16_384)
    assert len(products) == 2 and {"gate_up_proj_bias", "down_proj_bias"} < set(errors)
    assert max(errors.values()) < 0.01, errors


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_weights_may_start_at_any_address(tiny, products, family):
    def lay_end_to_end(experts):
        flat = torch.cat([torch.zeros(1), *(weight.data.flatten() for weight in experts.parameters())])
        nn.utils.vector_to_parameters(flat[1:], experts.parameters())
        assert experts.down_proj.data_ptr() % 16

    assert max(errors_of(tiny(family), torch.float32, 50, lay_end_to_end).values()) < 1e-5
    assert len(products) == 2


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float64, {}), (torch.float32, {"moe_intermediate_size": 9}), (torch.float32, {"hidden_size": 30})],
)
def test_what_the_grouped_product_refuses_runs_expert_by_expert(tiny, dtype, sizes):
    assert max(errors_of(tiny("qwen3_moe", **sizes), dtype, 50).values()) < 1e-5
