import math

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.order import MIN_SAMPLING_PROBABILITY, PromptRecord, sampling_probability

FLAT, MIXED = [1.0, 1.0], [0.0, 1.0]


def record_of(*groups, epoch=0.0):
    record = PromptRecord()
    record.resize([3])
    for step, rewards in enumerate(groups, 1):
        record.add(0, 1, step, epoch, rewards, len(set(rewards)) < 2)
    return record


def informative_probability(*groups, age=0.0):
    return record_of(*groups).informative_probability(0, 1, age)


def test_the_chances_that_the_manual_gives():
    assert informative_probability() == informative_probability(MIXED) == 1
    assert [round(sampling_probability(informative_probability(FLAT, age=age)), 2) for age in (0, 4, 12)] == [
        0.02,
        0.04,
        0.3,
    ]
    assert sampling_probability(informative_probability(FLAT, FLAT)) == MIN_SAMPLING_PROBABILITY == 0.02
    assert (
        round(sampling_probability(informative_probability(MIXED, FLAT)), 2)
        == round(sampling_probability(informative_probability(FLAT, MIXED)), 2)
        == 0.17
    )


@given(st.lists(st.sampled_from([FLAT, MIXED]), max_size=12), st.floats(0, 100))
def test_a_chance_is_never_0_and_rises_with_a_useful_group_and_with_age(groups, age):
    assert (
        0
        < sampling_probability(informative_probability(*groups, FLAT, age=age))
        <= sampling_probability(informative_probability(*groups, MIXED, age=age))
        <= 1
    )
    assert informative_probability(*groups, FLAT) < informative_probability(*groups, MIXED)
    assert informative_probability(*groups, FLAT, age=age) < informative_probability(*groups, FLAT, age=age + 1) < 1


def test_a_newer_result_counts_for_more():
    assert informative_probability(FLAT, FLAT, MIXED) > informative_probability(FLAT, MIXED, FLAT)


@pytest.mark.parametrize("silent", [[], [1.0]])
def test_a_group_with_under_two_scores_says_nothing(silent):
    assert informative_probability(silent) == 1 and informative_probability(FLAT, silent) == informative_probability(
        FLAT
    )


def test_the_file_has_the_rows_that_were_drawn_and_gives_the_record_back(tmp_path):
    record = record_of([0.0, 0.0], [0.5, 1.5], [], epoch=0.25)
    record.resize([3, 2, 1_000_000])
    record.add(2, 999_998, 7, 1.5, [], True)
    record.save(tmp_path / "a")
    first, second = pyarrow.parquet.read_table(tmp_path / "a").to_pylist()
    assert first == {
        "source": 0,
        "row": 1,
        "draws": 3,
        "compared": 2,
        "flat": 0.5,
        "reward": 0.5,
        "step": 3,
        "epoch": 0.25,
    }
    assert (second["source"], second["row"], second["draws"]) == (2, 999_998, 1) and math.isnan(second["reward"])
    again = PromptRecord()
    again.load(tmp_path / "a")
    again.resize([3, 2, 1_000_000])
    assert all(np.array_equal(again._sources[n].view("u1"), record._sources[n].view("u1")) for n in range(3))
    assert again._sources[2].nbytes == 24_000_000
