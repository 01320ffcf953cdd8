"""Batches of a data set's rows. The next is tokenized while this one trains."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction

from rlhf.config.offline import OfflineRecipe, OfflineTrainConfig
from rlhf.data.examples import FAILED, OVERLONG, ExampleTable
from rlhf.data.order import Order
from rlhf.methods.rl.source import DataState, with_fingerprint
from rlhf.runtime.errors import InputError
from rlhf.runtime.topology import Topology
from rlhf.types import Example


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    dropped: dict[str, int]  # rows, by cause
    state: DataState  # once it is used up


class Epochs:
    """On rank 0. A dropped row gives its place to the next, and an epoch's last batch may be short."""

    def __init__(self, recipe: OfflineRecipe, tables: Sequence[ExampleTable], state: DataState) -> None:
        self._config, self._tables = recipe.train, tables
        self._order = Order(tables, recipe.seed, recipe.data.shuffle)
        self.rows = sum(map(len, tables))
        differs = state.fingerprint not in (None, self._order.fingerprint)
        if differs and state.fingerprint == self._order.fingerprint_of([one.legacy_fingerprint() for one in tables]):
            state = replace(state, fingerprint=self._order.fingerprint)
        self.start = with_fingerprint(state, self._order.fingerprint, recipe.output_dir)

    def batches(self) -> Iterator[Batch]:
        state, end = self.start, last_position(self._config, self.rows)
        places = itertools.islice(self._order.after(state.position), end and max(end - state.position, 0))
        draws = (self._tables[table].draw(index) for table, index in places)
        examples, dropped, epoch = list[Example](), Counter[str](), 0
        # A batch closes only at the next usable row, so that no last step is left with nothing to train.
        for position, drawn in enumerate(itertools.chain(draws, [None]), state.position):
            if isinstance(drawn, str):
                dropped[drawn] += 1
                continue
            if examples and (not drawn or len(examples) == self._config.batch_size or position // self.rows > epoch):
                state = replace(
                    state, position=position, groups=state.groups + len(examples), epoch=position / self.rows
                )
                yield Batch(examples, {cause: dropped[cause] for cause in (OVERLONG, FAILED)}, state)
                examples, dropped = [], Counter()
            if drawn:
                examples.append(drawn)
                epoch = position // self.rows
        raise InputError(f"train.epochs={self._config.epochs} leaves only rows that are dropped. Raise it.")


class ExampleSource:
    """Rank 0 alone has `epochs`. A batch that is ready ahead is not in `state`, so a resumed run draws it again."""

    def __init__(self, config: OfflineTrainConfig, epochs: Epochs | None, topology: Topology) -> None:
        self._config, self._from_lead = config, topology.from_lead
        self.state, self._rows = topology.from_lead(lambda: (epochs.start, epochs.rows))  # type: ignore[union-attr]
        self._batches = epochs.batches() if epochs else iter(())
        self._reader = ThreadPoolExecutor(1, "tokenizer")
        self._ahead: Future[Batch] | None = None
        if epochs:
            self._read_ahead()

    def last_step(self, steps_done: int) -> int:
        return last_step(self._config, self._rows, self.state, steps_done)

    def has_batch(self) -> bool:
        return True

    def take_batch(self) -> tuple[list[Example], dict[str, float]]:
        self.state = self._from_lead(lambda: self._ahead.result().state)  # type: ignore[union-attr]
        if not self._ahead:
            return [], {}
        batch = self._ahead.result()
        self._read_ahead()
        return batch.examples, {"epoch": batch.state.epoch, **batch.dropped}

    def sync(self, steps_done: int) -> None: ...
    def generate(self, step: int) -> None: ...
    def score(self) -> None: ...
    def release(self) -> None: ...
    def finish(self, steps_done: int) -> None: ...

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read_ahead(self) -> None:
        self._ahead = self._reader.submit(next, self._batches)


def last_position(config: OfflineTrainConfig, rows: int) -> int | None:
    return None if config.epoch_limit is None else math.ceil(Fraction(str(config.epoch_limit)) * rows)


def last_step(config: OfflineTrainConfig, rows: int, state: DataState, steps_done: int) -> int:
    """Rows are not tokenized in advance, so it assumes that they go on being dropped at the rate so far."""
    if (end := last_position(config, rows)) is None:
        return config.steps or 0
    per_row = (Fraction(state.groups, state.position) if state.position else Fraction(1)) / config.batch_size
    left = max(end - state.position, 0)
    first = min(left, -state.position % rows)
    whole, rest = divmod(left - first, rows)
    steps = steps_done + math.ceil(first * per_row) + whole * math.ceil(rows * per_row) + math.ceil(rest * per_row)
    return min(steps, config.steps or steps)
