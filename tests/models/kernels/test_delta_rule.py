"""The chunked delta rule, against its definition token by token in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.models.kernels.delta_rule import CHUNK, chunked_delta_rule
from tests.support.operators import Operators


def token_by_token(inputs, state):
    query, key, value, log_decay, strength = inputs
    query, key = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    outputs = []
    for q, k, v, g, beta in zip(*(x.unbind(1) for x in (query, key, value, log_decay, strength)), strict=True):
        state = state * g.exp()[..., None, None]
        write = beta[..., None] * (v - torch.einsum("shk,shkv->shv", k, state))
        state = state + torch.einsum("shk,shv->shkv", k, write)
        outputs.append(torch.einsum("shk,shkv->shv", q, state) / q.shape[2] ** 0.5)
    return torch.stack(outputs, 1), state


def random_leaves(sequences, tokens, decay=0.1):
    torch.manual_seed(tokens)
    shape = (sequences, tokens, 3)
    vectors = [torch.randn(*shape, size) for size in (8, 8, 12)]
    return [*vectors, -decay * torch.rand(shape), torch.rand(shape), torch.randn(sequences, 3, 8, 12)]


def assert_follows_the_definition(leaves, device="cpu"):
    upstream = torch.randn_like(leaves[2]), torch.randn_like(leaves[5])
    results = []
    for rule, dtype in ((chunked_delta_rule, torch.float32), (token_by_token, torch.float64)):
        *inputs, state = own = [leaf.detach().to(device, dtype).requires_grad_() for leaf in leaves]
        outputs = rule(inputs, state)
        results.append([*outputs, *torch.autograd.grad(outputs, own, [each.to(state) for each in upstream])])
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1e-4 * exact.norm() + 1e-5


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 3 * CHUNK) | st.sampled_from([CHUNK, 2 * CHUNK]))
def test_outputs_states_and_gradients_follow_the_definition(sequences, tokens):
    assert_follows_the_definition(random_leaves(sequences, tokens))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decay", [0, 0.1, 10])
def test_no_decay_is_so_strong_that_it_overflows(decay, device):
    assert_follows_the_definition(random_leaves(2, 150, decay), device)


def test_one_key_written_again_and_again_at_full_strength():
    leaves = random_leaves(1, 150, decay=0)
    leaves[1][:], leaves[4][:] = leaves[1][:, :1].clone(), 1
    assert_follows_the_definition(leaves)


def test_a_token_of_zeros_has_finite_gradients():
    leaves = random_leaves(1, 70)
    for leaf in leaves[:5]:
        leaf[:, 30] = 0
    assert_follows_the_definition(leaves)


def test_no_state_means_zeros():
    *inputs, state = random_leaves(2, 70)
    torch.testing.assert_close(chunked_delta_rule(inputs, None), chunked_delta_rule(inputs, 0 * state))


def test_a_chunk_adds_six_operations_to_a_forward_and_backward_pass():
    counts = []
    for chunks in (2, 12):
        *inputs, state = (leaf.requires_grad_() for leaf in random_leaves(1, chunks * CHUNK))
        with Operators() as operators:
            chunked_delta_rule(inputs, state)[0].sum().backward()
        counts.append(operators.calls.total())
    assert counts[1] - counts[0] == 6 * 10
