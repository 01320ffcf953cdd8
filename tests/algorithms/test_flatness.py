"""Rewards that differ only by rounding are one reward, wherever that is decided."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.algorithms.advantages import Moments, assign_advantages, is_flat
from rlhf.algorithms.filters import needs_another_round, sample_dynamically
from rlhf.reporting.metrics import sample_metrics
from tests.support.samples import algorithm, sample, trajectory

FLAT = [
    (0.1 + 0.2, 0.3),
    (0.1 + 0.2 - 0.3, 0.0),
    (100.1 + 200.2 - 300.3, 0.0),
    (-(1e9 + 0.1 + 0.2), -(1e9 + 0.3)),
    (0.7, 0.7),
]
DIFFERENT = [(0.3 + 1e-9, 0.3), (1e-9, 0.0), (2e-11, 1e-11), (1e6 + 1, 1e6), (1e12 + 1, 1e12), (1e-9, -1e-9)]
CASES = [(pair, pair in FLAT) for pair in FLAT + DIFFERENT]


@pytest.mark.parametrize(("rewards", "flat"), CASES)
def test_dynamic_sampling_and_the_metric(rewards, flat):
    samples = [sample(reward) for reward in rewards]
    assert is_flat(rewards) == flat
    assert sample_metrics(1, samples, has_rewards=True)["flat_group_fraction"] == flat
    assert needs_another_round(samples, 1, 1, algorithm("dapo")) == flat
    assert sample_dynamically(samples, 1)[1]["dynamic_sampling/dropped_groups"] == flat


@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"name": name}
            for name in ("grpo", "dr_grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline")
        ),
        {"norm_mean": "batch", "norm_std": "none"},
        {"norm_mean": "none", "norm_std": "running"},
    ],
    ids=str,
)
def test_advantages_are_exactly_zero_only_when_flat(keys):
    config = algorithm(**keys)
    for rewards, flat in CASES:
        batch = [trajectory(reward, length=2) for reward in rewards]
        assign_advantages(batch, config, Moments())
        first, second = (t.advantages.tolist() for t in batch)
        assert first == second == [0, 0] if flat else min(first) > max(second), rewards


def test_one_reward_or_none_is_flat():
    assert is_flat([]) and is_flat([3.0]) and Moments().flat


@given(st.lists(st.integers(-5000, 5000), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_the_order_of_a_sum_makes_no_difference_and_a_billionth_does(hundredths, rng):
    totals = [sum(hundredths) / 100]
    for _ in range(4):
        total = 0.0
        for term in rng.sample(hundredths, len(hundredths)):
            total += term / 100  # the built-in sum would correct its own rounding
        totals.append(total)
    assert is_flat(totals) and not is_flat([*totals, totals[0] + 1e-9])
