"""The experts' GPU path, run on a CPU, against each model's own loop over experts in float64."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from rlhf.models.backbones import kernels
from tests.support.models import load


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def errors_of(folder, dtype, tokens, prepare=lambda experts: None):
    """The relative error of the output and of each gradient."""
    ours = experts_of(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **kernels(on_gpu=True)))
    exact = experts_of(load(folder))
    exact.load_state_dict(ours.state_dict())
    prepare(ours)
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, ours.config.hidden_size, generator=generator).to(dtype)
    weights, chosen = torch.rand(tokens, ours.num_experts, generator=generator).to(dtype).topk(2)
    results = []
    for experts, wide in ((ours, dtype), (exact, torch.float64)):
        output = experts(hidden.to(wide), chosen, weights.to(wide))
        output.backward(torch.ones_like(output))
        results.append({"output": output} | {name: weight.grad for name, weight in experts.named_parameters()})
    return {name: ((results[0][name] - value).norm() / value.norm()).item() for name, value in results[1].items()}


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
