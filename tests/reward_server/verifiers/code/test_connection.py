"""Sending values between the test process and the program's process."""

from collections import Counter, OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_server.verifiers.code.connection import Codec


class Node:
    def __init__(self, after=None):
        self.after = after


class Side(Codec):
    def _substitute(self, value):
        return value

    def _reference(self, value):
        raise TypeError(value)

    def _is_record(self, kind):
        return kind is Node

    def _describe_class(self, kind):
        return ("Node",)

    def _find_class(self, name):
        return Node


def pair():
    return SimpleNamespace(tests=Side(0, {}), program=Side(1, {}))


def crossed(value):
    sides = pair()
    return sides.tests.unpack(sides.program.pack(value))[0]


atoms = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.fractions()),
    *(st.dates(), st.datetimes(), st.times(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False)),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(
        *(st.lists(inner), st.tuples(inner, inner), st.dictionaries(atoms, inner), st.frozensets(atoms)),
        *(st.sets(atoms), st.lists(inner).map(deque), st.lists(atoms).map(Counter)),
        st.dictionaries(atoms, inner).map(OrderedDict),
    ),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(values)
def test_plain_values_cross_unchanged(value):
    assert (crossed(value), type(crossed(value))) == (value, type(value))


def test_a_long_ring_keeps_its_shape_and_its_changes_come_back():
    head = last = Node()
    for _ in range(3000):
        head = Node(head)
    last.after, sides = head, pair()
    (theirs, end), reached = sides.program.unpack(sides.tests.pack((head, last)))
    assert end.after is theirs
    end.after = None
    assert sides.tests.unpack(sides.program.pack(end, reached))[0] is last
    assert last.after is None


FRAME = pd.DataFrame(
    {
        "n": np.array([1, 2], "int8"),
        "text": ["a", None],
        "any": pd.array([[1], "b"], dtype=object),
        "gap": pd.array([1, None], dtype="Int64"),
        "when": pd.date_range("2020-01-01", periods=2, tz="UTC"),
        "span": pd.to_timedelta([1, None], unit="D"),
        "month": pd.period_range("2020-01", periods=2, freq="M"),
        "bin": pd.cut([1, 9], 2),
    }
)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index(["n", "bin"]),
        FRAME.set_axis(pd.date_range("2020-01-01", periods=2, freq="D")),
        FRAME[["n", "n"]],
        FRAME[:0],
        pd.DataFrame(),
    ],
)
def test_frames_cross_unchanged(frame):
    pd.testing.assert_frame_equal(crossed(frame), frame, check_exact=True, check_index_type=True)
