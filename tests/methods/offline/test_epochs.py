"""Batches take each usable row once an epoch, and the run's last step is always one that has rows."""

from types import SimpleNamespace

from hypothesis import assume, given
from hypothesis import strategies as st
from rlhf.methods.offline.source import Epochs

import rlhf
from rlhf.data.examples import OVERLONG
from rlhf.methods.offline import last_step
from rlhf.runs.state import DataState


class Rows(list):
    fingerprint, source = "", SimpleNamespace(weight=None)

    def draw(self, index):
        return (index,) if self[index] else OVERLONG


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_epochs(usable, size, epochs, shuffle):
    assume(any(usable))
    keys = {"data": {"train": "-", "shuffle": shuffle}, "train": {"epochs": epochs, "batch_size": size}}
    recipe = rlhf.load_recipe({"model": {"name": "-"}, "algorithm": {"name": "sft"}, **keys})
    state, batches = DataState(), []
    straight = Epochs(recipe, [Rows(usable)], state).batches()
    while len(batches) < last_step(recipe.train, len(usable), state, len(batches)):
        batches.append(next(Epochs(recipe, [Rows(usable)], state).batches()))  # as after a resume
        assert batches[-1] == next(straight)
        state = batches[-1].state
    whole, rest = divmod(sum(usable), size)
    assert [len(batch.examples) for batch in batches] == ([size] * whole + [rest] * bool(rest)) * epochs
    assert sorted(row for batch in batches for (row,) in batch.examples) == sorted(
        [index for index, fits in enumerate(usable) if fits] * epochs
    )
    assert sum(batch.dropped[OVERLONG] for batch in batches) == usable.count(False) * epochs and state.epoch == epochs
    if all(usable):
        assert last_step(recipe.train, len(usable), DataState(), 0) == len(batches)
