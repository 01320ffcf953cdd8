import math

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.informative import LEAST_CHANCE, chance
from rlhf.data.record import PromptRecord

FLAT, MIXED = [1.0, 1.0], [0.0, 1.0]


def record_of(*groups, epoch=0.0):
    record = PromptRecord()
    record.make_room([3])
    for step, rewards in enumerate(groups, 1):
        record.add(0, 1, step, epoch, rewards, len(set(rewards)) < 2)
    return record


def promise(*groups, age=0.0):
    return record_of(*groups).promise(0, 1, age)


def test_the_chances_that_the_manual_gives():
    assert promise() == promise(MIXED) == 1
    assert [round(chance(promise(FLAT, age=age)), 2) for age in (0, 4, 12)] == [0.02, 0.04, 0.3]
    assert chance(promise(FLAT, FLAT)) == LEAST_CHANCE == 0.02
    assert round(chance(promise(MIXED, FLAT)), 2) == round(chance(promise(FLAT, MIXED)), 2) == 0.17


@given(st.lists(st.sampled_from([FLAT, MIXED]), max_size=12), st.floats(0, 100))
def test_a_chance_is_never_0_and_rises_with_a_useful_group_and_with_age(groups, age):
    assert 0 < chance(promise(*groups, FLAT, age=age)) <= chance(promise(*groups, MIXED, age=age)) <= 1
    assert promise(*groups, FLAT) < promise(*groups, MIXED)
    assert promise(*groups, FLAT, age=age) < promise(*groups, FLAT, age=age + 1) < 1


def test_a_newer_result_counts_for_more():
    assert promise(FLAT, FLAT, MIXED) > promise(FLAT, MIXED, FLAT)


@pytest.mark.parametrize("silent", [[], [1.0]])
def test_a_group_with_under_two_scores_says_nothing(silent):
    assert promise(silent) == 1 and promise(FLAT, silent) == promise(FLAT)


def test_the_file_has_the_rows_that_were_drawn_and_gives_the_record_back(tmp_path):
    record = record_of([0.0, 0.0], [0.5, 1.5], [], epoch=0.25)
    record.make_room([3, 2, 1_000_000])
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
    again.make_room([3, 2, 1_000_000])
    assert all(np.array_equal(again._sources[n].view("u1"), record._sources[n].view("u1")) for n in range(3))
    assert again._sources[2].nbytes == 24_000_000
