"""Batches take each usable row once an epoch, and the run's last step is always one that has rows."""

from contextlib import closing

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.config.data import SourceConfig
from rlhf.data.examples import OVERLONG
from rlhf.methods.offline import ExampleSource, last_step
from rlhf.runs.state import DataState
from rlhf.runtime.clock import Clock


class Rows(list):
    fingerprint, source = "", SourceConfig(path="-")

    def draw(self, index):
        return (index,) if self[index] else OVERLONG


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_epochs(usable, size, epochs, shuffle):
    assume(any(usable))
    keys = {"data": {"train": "-", "shuffle": shuffle}, "train": {"epochs": epochs, "batch_size": size}}
    recipe = rlhf.load_recipe({"model": {"name": "-"}, "algorithm": {"name": "sft"}, **keys})
    state, batches, dropped = DataState(), [], 0
    with closing(ExampleSource(recipe, [Rows(usable)], state, 0)) as straight:
        while len(batches) < straight.last_step(len(batches)):
            with closing(ExampleSource(recipe, [Rows(usable)], state, len(batches))) as resumed:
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


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=6), st.integers(1, 5))
def test_each_batch_has_the_weights_of_its_step_and_resumes(usable, size):
    train = [{"path": "-", "weight": {3: 1, 6: 0}}, {"path": "-", "weight": {3: 0, 6: 1}}]
    keys = {"data": {"train": train}, "train": {"steps": 9, "batch_size": size}}
    recipe = rlhf.load_recipe({"model": {"name": "-"}, "algorithm": {"name": "sft"}, **keys})
    tables, state = [Rows([True, *usable]), Rows([False] * 7 + [True] * 2)], DataState()  # row 7 and 8 mark the second
    for table, source in zip(tables, recipe.data.train, strict=True):
        table.source = source
    with closing(ExampleSource(recipe, tables, state, 0)) as straight:
        for step in range(1, 10):
            with closing(ExampleSource(recipe, tables, state, step - 1)) as resumed:
                examples, _ = batch = resumed.next_batch(step, Clock())
            assert (batch, resumed.state) == (straight.next_batch(step, Clock()), straight.state)
            assert step in (4, 5) or all((row >= 7) == (step >= 6) for (row,) in examples)
            state = resumed.state
