"""Batches take each usable row once an epoch, and the run's last step is always one that has rows."""

from contextlib import closing
from types import SimpleNamespace

from hypothesis import assume, given
from hypothesis import strategies as st

import rlhf
from rlhf.data.examples import OVERLONG
from rlhf.methods.offline import ExampleSource, last_step
from rlhf.runs.state import DataState
from rlhf.runtime.clock import Clock


class Rows(list):
    fingerprint, source = "", SimpleNamespace(weight=None)

    def draw(self, index):
        return (index,) if self[index] else OVERLONG


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_epochs(usable, size, epochs, shuffle):
    assume(any(usable))
    keys = {"data": {"train": "-", "shuffle": shuffle}, "train": {"epochs": epochs, "batch_size": size}}
    recipe = rlhf.load_recipe({"model": {"name": "-"}, "algorithm": {"name": "sft"}, **keys})
    state, batches, dropped = DataState(), [], 0
    with closing(ExampleSource(recipe, [Rows(usable)], state)) as straight:
        while len(batches) < straight.last_step(len(batches)):
            with closing(ExampleSource(recipe, [Rows(usable)], state)) as resumed:
                examples, metrics = resumed.next_batch(len(batches) + 1, Clock())
            assert (examples, metrics) == straight.next_batch(len(batches) + 1, Clock())
            assert resumed.state == straight.state
            state, dropped = resumed.state, dropped + metrics[OVERLONG]
            batches.append(examples)
    whole, rest = divmod(sum(usable), size)
    assert list(map(len, batches)) == ([size] * whole + [rest] * bool(rest)) * epochs
    assert sorted(row for batch in batches for (row,) in batch) == sorted(
        [index for index, fits in enumerate(usable) if fits] * epochs
    )
    assert dropped == usable.count(False) * epochs and state.epoch == epochs
    if all(usable):
        assert last_step(recipe.train, len(usable), DataState(), 0) == len(batches)
