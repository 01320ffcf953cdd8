"""Weights and their schedules: what a recipe may say, and which source each draw comes from."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.config import dump_recipe, load_recipe
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.mix import Mix
from rlhf.runtime.errors import InputError

TWO = {"model": {"name": "m"}, "data": {"train": ["a.csv", {"path": "b.csv", "weight": {1: 3, 200: 0}}]}}
quick = settings(max_examples=40, derandomize=True, deadline=None)


def draws(weights, steps, per_step, sizes=None):
    """Yield each step's sources, and the place after them."""
    mix = Mix([SourceConfig(path="-", weight=weight) for weight in weights], sizes or [1] * len(weights))
    place = mix.place_after(0)
    for step in range(1, steps + 1):
        sources = []
        for _ in range(per_step):
            source, place = mix.advance(place, step)
            sources.append(source)
        yield sources, place, mix


@quick
@given(st.lists(st.sampled_from([0.1, 1 / 3, 1, 2, 3, 7.25, 1e-3]), min_size=1, max_size=5))
def test_constant_weights_give_the_order_of_every_release(weights):
    due = [((2 * k + 1) / Fraction(str(weight)), source) for source, weight in enumerate(weights) for k in range(60)]
    [(sources, place, mix)] = draws(weights, 1, 60)
    assert sources == [source for _, source in sorted(due)[:60]] and place == mix.place_after(60)


@quick
@given(st.lists(st.dictionaries(st.integers(0, 40), st.integers(0, 9), min_size=1), min_size=1, max_size=3))
def test_counts_follow_any_schedule_and_a_weight_of_0_draws_nothing(schedules):
    schedules = [{1: 1}, *schedules]
    expected = np.zeros(len(schedules))
    for step, (sources, place, _) in enumerate(draws(schedules, 50, 3), 1):
        weights = np.array([np.interp(step, *zip(*sorted(each.items()), strict=True)) for each in schedules])
        expected += 3 * weights / weights.sum()
        assert weights[sources].all() and np.abs(expected - place.drawn).max() < len(schedules)


def test_a_share_of_less_than_a_row_a_step_is_kept_and_the_place_stays_small():
    *_, (_, place, _) = draws([{1: 0.01, 1001: 0.03}, {1: 0.99, 1001: 0.97}, {1: 0.001, 1001: 0.002}], 1000, 1)
    assert place.drawn[0] == 20 and len(str(place)) < 600


def test_a_weight_of_0_leaves_the_others_weighted_by_their_rows():
    [(_, place, _)] = draws([None, 0, None], 1, 40, sizes=[30, 5, 10])
    assert place.drawn == (30, 0, 10)


@pytest.mark.parametrize(
    ("overrides", "schedule"),
    [
        ([], {1: 3, 200: 0}),
        (["data.train.1.weight={5: 1, 9: 2e-1}"], {5: 1, 9: 0.2}),
        (['data.train.1.weight={"9": 2, "5": 1}'], {5: 1, 9: 2}),
        (["data.train.1.weight.200=4", "data.train.1.weight.50=1"], {1: 3, 50: 1, 200: 4}),
        (["data.train.1.weight=0", "data.train.0.weight=2"], 0),
    ],
)
def test_a_schedule_is_replaced_whole_or_step_by_step_and_is_stored(overrides, schedule, write):
    recipe = load_recipe(TWO, overrides)
    assert recipe.data.train[1].weight == schedule and recipe.data.train[0].path == "a.csv"
    assert load_recipe(write("again.yaml", dump_recipe(recipe))) == recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train.0.weight=0", "every source's weight is 0 at step 200"),
        ("data.train=a.csv data.train.weight=0", "every source's weight is 0 at step 1"),
        ("data.train.0.weight=0 algorithm.name=sft", "every source's weight is 0"),
        ("data.train.1.weight={}", r"data.train.1.weight=\{\}: should be a number of at least 0, or a mapping"),
        ("data.train.1.weight.end=1", "should be a number of at least 0, or a mapping"),
        ("data.train.1.weight.5=-1", "should be a number of at least 0, or a mapping"),
        ("data.train.1.environment=false", "data.train.1.environment=false: should be `none`, or a section"),
        ("data.train.1.environment.max_turns=2", "data.train.1.environment needs one of tools"),
        ("data.train.1.environment.tool=[a:b]", "data.train.1.environment.tool is not a recipe key. Did you mean"),
        ("data.train.1.environment.factory=a:b rewards=[]", "nothing to score data.train.0."),
        ("data.train.1.max_new_tokens=8 algorithm.overlong_buffer=9", "above data.train.1.max_new_tokens=8"),
        ("data.train.1.max_new_tokens=8 algorithm.name=sft", "data.train.1.max_new_tokens has no effect"),
        ("data.eval=e.csv data.eval.environment=none algorithm.name=dpo", "data.eval.environment has no effect"),
    ],
)
def test_a_mistake_gets_one_line(overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_recipe(TWO, overrides.split())
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("train", "names"),
    [
        (["a.csv"], []),
        (["x/a.jsonl.gz", {"path": "openai/gsm8k", "subset": "main"}], ["a", "gsm8k-main"]),
        (["math/train.csv", "code/train.csv"], ["train-math", "train-code"]),
        (["a.csv", "a.csv", {"path": "b.csv", "data_source": "a"}], ["a-0", "a-1", "a"]),
    ],
)
def test_the_sources_of_a_mix_have_distinct_names(train, names):
    assert list(DataConfig(train=train).names_in_the_mix().values()) == names
