import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.algorithms.advantages import cut_into_updates, token_weights
from rlhf.algorithms.losses import PolicyInputs, fixed_band, policy_loss
from tests.support.samples import algorithm, trajectory

REDUCTIONS = ("sequence_mean", "token_mean", "token_budget")


def weighted(lengths, advantages, reduction, budget):
    config = algorithm(
        norm_std="none", reduction=reduction, token_budget=budget if reduction == "token_budget" else None
    )
    batch = [
        trajectory(length=length, group=index % 3, advantages=torch.full((length,), advantage, dtype=torch.float64))
        for index, (length, advantage) in enumerate(zip(lengths, advantages, strict=True))
    ]
    cut_into_updates(batch, config, 1)
    return batch, config


def loss_and_gradient(batch, config):
    logprobs = torch.full((sum(t.length for t in batch),), -1.0, dtype=torch.float64, requires_grad=True)
    outputs = {"logprobs": logprobs, "entropy": -logprobs.detach()}
    loss = sum(policy_loss(PolicyInputs.of(batch), outputs, config, fixed_band(config)).terms.values())
    return loss.item(), torch.autograd.grad(loss, logprobs)[0]


@pytest.mark.parametrize(
    ("reduction", "weights", "loss"),
    [("sequence_mean", [1 / 4, 1 / 12], 0), ("token_mean", [1 / 8] * 2, 0.25), ("token_budget", [1 / 16] * 2, 0.125)],
)
def test_worked_numbers(reduction, weights, loss):
    assert token_weights([2, 6], reduction, 8) == weights
    assert loss_and_gradient(*weighted([2, 6], [0.5, -0.5], reduction, 8))[0] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("reduction", "short", "long"),
    [("sequence_mean", 1 / 16, 1 / 1024), ("token_mean", 1 / 520, 1 / 520), ("token_budget", 1 / 1200, 1 / 1200)],
)
def test_responses_of_8_and_512_tokens_get_the_stated_weights(reduction, short, long):
    _, gradient = loss_and_gradient(*weighted([8, 512], [1.0, 1.0], reduction, 600))
    assert (-gradient).tolist() == pytest.approx([short] * 8 + [long] * 512)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(-2, 2), st.integers(0, 3)), min_size=1, max_size=9),
    st.sampled_from(REDUCTIONS),
)
def test_any_split_of_a_batch_gives_the_same_loss_and_weights(rows, reduction):
    lengths, advantages, parts = zip(*rows, strict=True)
    batch, config = weighted(lengths, advantages, reduction, 30)
    whole, gradient = loss_and_gradient(batch, config)
    expected, total = dict(zip(batch, gradient.split(lengths), strict=True)), 0
    for part in set(parts):
        members = [t for t, own in zip(batch, parts, strict=True) if own == part]
        loss, gradient = loss_and_gradient(members, config)
        total += loss
        assert torch.equal(gradient, torch.cat([expected[t] for t in members]))
    assert total == pytest.approx(whole, abs=1e-12)


def test_updates_take_whole_groups_in_order_and_count_only_what_is_in_the_loss():
    batch = [trajectory(length=2, group=group, in_loss=index != 0) for index, group in enumerate("abcdeabcde")]
    updates = cut_into_updates(batch, algorithm(), 3)
    assert ["".join(t.group for t in update) for update in updates] == ["abb", "ccdd", "ee"]
    assert [update[0].weight for update in updates] == [1 / 6, 1 / 8, 1 / 4]
