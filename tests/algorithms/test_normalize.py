import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.algorithms.advantages import Moments, normalize

SOURCES = ("group", "batch", "running", "none")
PAIRS = list(itertools.product(SOURCES, SOURCES))
rewards = st.none() | st.sampled_from([0.0, 0.7, 1.0]) | st.integers(-800, 800).map(lambda value: value / 8)
steps = st.lists(st.tuples(rewards, st.sampled_from("abc")), min_size=1, max_size=12)


def run(step, mean="group", std="group", running=None):
    return normalize(*zip(*step, strict=True), mean, std, running or Moments())


def one_group(*values):
    return [(value, 0) for value in values]


@pytest.mark.parametrize(
    ("step", "mean", "std", "expected"),
    [
        (one_group(1, 0, 0, 0), "group", "group", [1.499997, -0.499999, -0.499999, -0.499999]),
        (one_group(1, 0, 0, 0), "group", "none", [0.75, -0.25, -0.25, -0.25]),
        (one_group(1, 0, None, 0), "group", "group", [1.15470, -0.57735, 0, -0.57735]),
        ([(1, "a"), (0, "a"), (1, "b"), (1, "b")], "batch", "group", [0.35355, -1.06066, 0, 0]),
        ([(1, "a"), (0, "a"), (1, "b"), (1, "b")], "batch", "none", [0.25, -0.75, 0.25, 0.25]),
    ],
)
def test_worked_numbers(step, mean, std, expected):
    assert run(step, mean, std)[0] == pytest.approx(expected, abs=5e-6)


def test_running_statistics_are_updated_once_and_before_use():
    _, running = run(one_group(1, 0), "running", "running")
    values, running = run(one_group(1, 1, 0, 1), "running", "running", running)
    assert (running.count, running.mean, running.std) == pytest.approx((6, 0.66667, 0.51640), abs=1e-5)
    assert values == pytest.approx([0.64550, 0.64550, -1.29099, 0.64550], abs=1e-5)
    assert run(one_group(None), "running", "running", running) == ([0.0], running)


@pytest.mark.parametrize("reward", [0.7, 1.0, 0.1, -1e9])
@pytest.mark.parametrize(("mean", "std"), [pair for pair in PAIRS if pair != ("none", "none")])
def test_a_flat_population_gives_exactly_zero(reward, mean, std):
    assert run(one_group(*[reward] * 7), mean, std)[0] == [0.0] * 7


@given(steps, steps, st.sampled_from(PAIRS))
def test_each_pair_is_its_formula(earlier, step, pair):
    values, _ = run(step, *pair, run(earlier)[1])
    assert len(values) == len(step)
    for value, (reward, group) in zip(values, step, strict=True):
        pools = {"group": [row for row in step if row[1] == group], "batch": step, "running": earlier + step}
        centre, spread = ([r for r, _ in pools.get(source, []) if r is not None] for source in pair)
        if reward is None or any(len(set(pool)) == 1 for pool in (centre, spread)):
            assert value == 0
        else:
            expected = (reward - statistics.mean(centre or [0])) / (statistics.stdev(spread) + 1e-6 if spread else 1)
            assert value == pytest.approx(expected, abs=1e-9)


@given(steps, st.sampled_from(PAIRS), st.randoms(use_true_random=False))
def test_order_and_unscored_samples_change_nothing(step, pair, rng):
    values = run(step, *pair)[0]
    order = rng.sample(range(len(step)), len(step))
    assert run([(None, "a"), *(step[index] for index in order)], *pair)[0] == [0, *(values[index] for index in order)]
