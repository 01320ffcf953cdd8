import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.planning import plan_micro_batches
from tests.support.samples import sequence
from tests.support.trees import distinct_prefixes, forests, token_sequences


@given(forests(30, most=20) | st.just([]), st.integers(1, 200), st.integers(1, 5), st.none() | st.integers(1, 12))
def test_each_unit_runs_once_within_the_budget_and_replicas_run_equally_often(shape, budget, replicas, kinds):
    sequences = token_sequences(shape)
    units = random.Random(budget).choices(range(kinds), k=len(sequences)) if kinds else None
    batches = plan_micro_batches(sequences, budget, replicas, units)
    assert batches and len(batches) % replicas == 0
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    held = [{units[index] if units else index for index in batch} for batch in batches]
    assert sum(map(len, held)) == len(set().union(*held)), "a unit is parted"
    for batch, its_units in zip(batches, held, strict=True):
        assert distinct_prefixes([sequences[index] for index in batch]) <= budget or len(its_units) == 1
        assert sum(sequences[index].length for index in batch) <= 4 * budget or len(its_units) == 1


def test_equal_responses_cost_no_tokens_and_are_bounded_by_their_outputs():
    group = [sequence(prompt=[5], response_tokens=[6] * 100) for _ in range(64)]
    assert list(map(len, plan_micro_batches(group, 100, 1))) == [4] * 16


def test_one_group_is_split_rather_than_leave_a_replica_idle():
    group = [sequence(prompt=[5] * 5, response_tokens=[token] * 10) for token in range(8)]
    assert list(map(len, plan_micro_batches(group, 4096, 4))) == [2, 2, 2, 2]


def groups_after(shared, groups):
    """Each is 30 tokens of its own and 4 responses of which a model reads 10, in no order."""
    prompts = [[5] * shared + [10 + group] * 30 for group in range(groups)]
    return [sequence(prompt=prompt, response_tokens=[token] * 11) for token in range(4) for prompt in prompts]


def test_the_budget_counts_a_shared_prefix_once():
    assert plan_micro_batches(groups_after(300, 3), 300 + 3 * 70, 1) == [list(range(12))]


def test_cuts_fall_between_groups_where_they_can():
    batches = plan_micro_batches(groups_after(300, 6), 300 + 2 * 70 + 45, 1)
    assert sorted(sorted({index % 6 for index in batch}) for batch in batches) == [[0, 1], [2, 3], [4, 5]]


def test_a_unit_stays_whole_beyond_the_budget_though_it_shares_nothing():
    sequences = [sequence(prompt=[token] * 5, response_tokens=[9] * 6) for token in range(4)]
    assert sorted(plan_micro_batches(sequences, 10, 1, units="abab")) == [[0, 2], [1, 3]]


def test_replicas_get_even_shares_of_what_barely_exceeds_one_micro_batch():
    sequences = [sequence(prompt=[token] * 5, response_tokens=[9] * 6) for token in range(12)]
    assert list(map(len, plan_micro_batches(sequences, 110, 2))) == [6, 6]


def step_of(sizes):
    """A group for each (prompt, response), behind a system prompt of 20 tokens. Sequence `i` is of group `i // 8`."""
    return [
        sequence(prompt=[3] * 20 + [10 + group] * (prompt - 20), response_tokens=[token] * response)
        for group, (prompt, response) in enumerate(sizes)
        for token in range(8)
    ]


def groups_of(batches):
    return sorted(group for batch in batches for group in {index // 8 for index in batch})


@pytest.mark.parametrize("budget", range(16_384, 32_769, 4096))
@pytest.mark.parametrize(("groups", "replicas"), [(5, 1), (6, 2), (16, 4)])
def test_groups_that_fill_over_half_a_micro_batch_stay_whole(budget, groups, replicas):
    assert groups_of(plan_micro_batches(step_of([(512, 1984)] * groups), budget, replicas)) == list(range(groups))


@given(st.lists(st.tuples(st.integers(21, 200), st.integers(2, 40)), min_size=1, max_size=12), st.integers(0, 600))
def test_one_replica_never_parts_a_group_that_fits(sizes, spare):
    budget = max(prompt + 8 * response for prompt, response in sizes) + spare
    assert groups_of(plan_micro_batches(step_of(sizes), budget, 1)) == list(range(len(sizes)))


@pytest.mark.parametrize("seed", range(5))
def test_replicas_get_even_shares_of_whole_groups(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(50, 100), rng.randint(10, 120)) for _ in range(96)]
    sequences = step_of(sizes)
    batches = plan_micro_batches(sequences, 2048, 8)
    assert groups_of(batches) == list(range(96))
    tokens = [distinct_prefixes([sequences[index] for index in batch]) for batch in batches]
    assert sum(max(tokens[at : at + 8]) for at in range(0, len(tokens), 8)) < 1.1 * sum(tokens) / 8


def test_samples_that_fit_on_average_but_not_in_pairs_each_get_a_micro_batch():
    sequences = [sequence(prompt=[token] * 4, response_tokens=[9] * 4) for token in range(8)]  # 7 tokens each
    assert list(map(len, plan_micro_batches(sequences, 8, 1))) == [1] * 8


def test_a_group_that_exceeds_the_budget_is_the_only_one_that_is_parted():
    parts = groups_of(plan_micro_batches(step_of([(40, 30), (40, 100), (40, 30), (40, 30)]), 450, 1))
    assert parts == [0, 1, 1, 2, 3]
