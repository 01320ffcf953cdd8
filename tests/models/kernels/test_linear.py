import copy

import pytest
import torch
from torch import nn

from rlhf.models.kernels import linear


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(linear, "_MKL_IS_SLOW", request.param)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 37])
def test_a_layer_gives_the_output_and_gradients_of_float64(either_library, rows, bias):
    torch.manual_seed(0)
    layer, inputs, upstream = nn.Linear(24, 40, bias), torch.randn(1, rows, 24), torch.randn(1, rows, 40)
    exact = copy.deepcopy(layer).double()
    linear.speed_up_linear_layers(layer)

    def output_and_gradients(module, dtype):
        own = inputs.to(dtype).requires_grad_()
        output = module(own)
        return output, *torch.autograd.grad(output, [own, *module.parameters()], upstream.to(dtype))

    expected = output_and_gradients(exact, torch.float64)
    torch.testing.assert_close(
        output_and_gradients(layer, torch.float32), expected, check_dtype=False, atol=1e-5, rtol=0
    )
    frozen = linear.FrozenLinear(layer.weight.detach(), layer.bias.detach() if bias else None)
    torch.testing.assert_close(frozen(inputs.detach()), expected[0], check_dtype=False, atol=1e-5, rtol=0)


@pytest.mark.parametrize("native", {False, linear._HAS_BFLOAT16})
def test_in_bfloat16_a_product_is_rounded_once(monkeypatch, native):
    monkeypatch.setattr(linear, "_HAS_BFLOAT16", native)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(37, 600).bfloat16(), torch.randn(40, 600).bfloat16(), torch.randn(40).bfloat16()
    expected = inputs.double() @ weight.double().T + bias.double()
    for output in (linear.product(inputs, weight, bias), linear.FrozenLinear(weight, bias)(inputs)):
        assert output.dtype == torch.bfloat16
        torch.testing.assert_close(output.double(), expected, rtol=2**-8, atol=1e-4)
