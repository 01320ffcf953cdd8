"""The order in which training rows are drawn: the shuffled mix of sources, and `data.sampling: informative`.

A group is "flat" if all its responses got the same reward, so that it gives no gradient.
"""

import copy
import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from statistics import fmean

import numpy as np

from rlhf.config.data import SourceConfig
from rlhf.data.mix import HALF, Mix, Place
from rlhf.data.table import RowTable


@dataclass(frozen=True)
class SourcePlace:
    """One source's part of a `Place`, as a checkpoint stores it."""

    fingerprint: str  # of its rows
    shuffle_key: int  # its index in the mix that it was first part of, which seeds its order
    drawn: int = 0
    wait: str = str(HALF)


class Order:
    """The endless sequence of rows drawn from a weighted mix of tables, each reshuffled every epoch."""

    def __init__(self, tables: Sequence[RowTable], seed: int, shuffle: bool, salt: str = "") -> None:
        self.sources, self.sizes = [table.source for table in tables], [len(table) for table in tables]
        self.mix, self._seed, self._shuffle, self._salt = Mix(self.sources, self.sizes), seed, shuffle, salt
        self.fingerprints = [table.fingerprint for table in tables]
        self.fingerprint = self._hash(self.fingerprints)  # by which a resume knows the rows
        self.start = self.seek([SourcePlace(rows, index) for index, rows in enumerate(self.fingerprints)])

    def seek(self, saved: Sequence[SourcePlace], position: int = 0) -> Place:
        """Take up each source's `saved` order, and return their place, advanced to `position` if that is further."""
        self._shuffle_keys = [source.shuffle_key for source in saved]
        self._permutations: dict[int, tuple[int, np.ndarray]] = {}  # by source: its latest epoch, and that one's order
        place = Place(tuple(source.drawn for source in saved), tuple(Fraction(source.wait) for source in saved))
        self._is_steady = not self.mix.has_schedule and place == self.mix.place_after(place.position)
        if self._is_steady and position > place.position:
            place = self.mix.place_after(position)
        while place.position < position:  # steps were replayed since
            _, place = self.mix.advance(place, 1)
        # The draws of one epoch. A source that the run never draws from does not count.
        counted = zip(self.sources, self.sizes, place.drawn, strict=True)
        self.epoch_size = sum(size for source, size, drawn in counted if drawn or not source.is_switched_off)
        return place

    def to_save(self, place: Place) -> tuple[SourcePlace, ...]:
        """Return `place` in the form that `seek` takes."""
        return tuple(map(SourcePlace, self.fingerprints, self._shuffle_keys, place.drawn, map(str, place.waits)))

    def old_place(
        self, fingerprint: str, position: int, weights: Sequence[float | None], fingerprints: Sequence[str | None]
    ) -> Place | None:
        """Return the place of a checkpoint that has only a `position`, or None if its rows were not `fingerprints`.

        Its `fingerprint` also covers its `weights`, which were constant. With none given, they are today's.
        """
        if len(weights) not in (0, len(self.sizes)):
            return None
        mix = Mix([SourceConfig(path="-", weight=weight) for weight in weights], self.sizes) if weights else self.mix
        is_same = fingerprint == self._hash(list(zip(fingerprints, map(str, mix.shares(1)), strict=True)))
        return mix.place_after(position) if is_same else None

    def after(self, place: Place, step: int) -> Iterator[tuple[int, int, Place]]:
        """Yield the source index, row index and next place of every draw after `place`, by the weights of `step`."""
        while True:
            source, place = self.mix.advance(place, step)
            yield source, self.row(source, place.drawn[source] - 1), place

    def epoch_of(self, source: int, place: Place) -> float:
        """Return how many passes over one source the draws up to `place` make. With weights, sources differ."""
        if self._is_steady:  # the weights have never changed
            return place.position * float(self.mix.shares(1)[source]) / self.sizes[source]
        return place.drawn[source] / self.sizes[source]

    def row(self, source: int, draw: int) -> int:
        """Return the index of the row that a source gives at its draw number `draw`, counted from 0."""
        size = self.sizes[source]
        epoch, index = divmod(draw, size)
        if not self._shuffle:
            return index
        if source not in self._permutations or self._permutations[source][0] != epoch:
            # NumPy promises that RandomState, unlike Generator, gives the same order in every release.
            generator = np.random.RandomState(np.random.MT19937([self._shuffle_keys[source], epoch, self._seed]))
            self._permutations[source] = epoch, generator.permutation(size)
        return int(self._permutations[source][1][index])

    def copy(self) -> "Order":
        """Return the same order with a cache of its own, for a reader that is epochs ahead."""
        order = copy.copy(self)
        order._permutations = {}
        return order

    def _hash(self, sources: Sequence[object]) -> str:
        return hashlib.sha256((repr(sources) + self._salt).encode()).hexdigest()[:16]


_ENTRY = np.dtype(
    [("draws", "u4"), ("compared", "u4"), ("flat", "f4"), ("reward", "f4"), ("step", "u4"), ("epoch", "f4")]
)
_UNSEEN = np.array((0, 0, math.nan, math.nan, 0, 0.0), _ENTRY)
_PRIOR_GROUPS = 0.25  # an unseen prompt is taken to have had this many groups, none of them flat
_MAX_GROUPS = 4  # a longer history counts for no more, since the policy changes
_HALF_LIFE = 4.0  # of a result's weight, in epochs of the prompt's source


class PromptRecord:
    """Each training prompt's results so far: its draws, its mean reward and how often its groups were flat.

    An entry takes 24 bytes. docs/reference/data.md describes the file that `save` writes.
    """

    def __init__(self) -> None:
        self._sources: dict[int, np.ndarray] = {}
        self._latest_step = 0
        self._replaced: list[tuple[int, int, np.void]] = []  # the entries that the latest step has overwritten

    def __bool__(self) -> bool:
        return bool(self._sources)

    def resize(self, sizes: Sequence[int]) -> None:
        """Allocate an entry for every row of sources with these numbers of rows, keeping the existing entries."""
        for source, size in enumerate(sizes):
            known, entries = self._sources.get(source, ()), np.full(size, _UNSEEN)
            if len(known):
                entries[: len(known)] = known
            self._sources[source] = entries

    def rearrange(self, origins: Sequence[int | None]) -> None:
        """Give each source the entries of the one whose index is in `origins`, or none. Call `resize` afterwards."""
        known = self._sources
        self._sources = {source: known[old] for source, old in enumerate(origins) if old is not None and old in known}

    def is_new(self, source: int, row: int) -> bool:
        """Return True if no group of this prompt has been recorded."""
        return not self._sources[source][row]["draws"]

    def add(self, source: int, row: int, step: int, epoch: float, rewards: Sequence[float], is_flat: bool) -> None:
        """Update a prompt's draw count and moving averages with the `rewards` of one group's scored responses.

        `step` is the training step, and `epoch` the number of passes over the prompt's source. `is_flat` says that the
        rewards were all equal, and is ignored with fewer than two.
        """
        entry = self._sources[source][row]
        if step != self._latest_step:
            self._latest_step, self._replaced = step, []
        self._replaced.append((source, row, entry.copy()))
        entry["draws"] += 1
        entry["step"] = step
        if rewards:
            entry["reward"] = _moving_average(entry["reward"], fmean(rewards))
        if len(rewards) > 1:
            entry["compared"] += 1
            entry["flat"], entry["epoch"] = _moving_average(entry["flat"], is_flat), epoch

    def take_back(self, step: int) -> None:
        """Undo what was added for `step`, the latest step, whose training has failed."""
        while self._replaced and step == self._latest_step:
            source, row, entry = self._replaced.pop()
            self._sources[source][row] = entry

    def informative_probability(self, source: int, row: int, epoch: float) -> float:
        """Estimate the probability that the rewards of a prompt's next group differ, when its source is at `epoch`."""
        _, compared, flat, _, _, last_epoch = self._sources[source].item(row)
        if not compared:
            return 1.0
        groups = min(compared, _MAX_GROUPS) * 0.5 ** (max(epoch - last_epoch, 0) / _HALF_LIFE)
        return 1 - flat * groups / (groups + _PRIOR_GROUPS)

    def flat_share(self) -> float:
        """Return the fraction of all prompts whose recent groups mostly had equal rewards."""
        sources = self._sources.values()
        return sum(int(np.count_nonzero(entries["flat"] > 0.5)) for entries in sources) / sum(map(len, sources))

    def save(self, path: Path) -> None:
        """Write the entries of the prompts that have been drawn to a Parquet file."""
        import pyarrow.parquet

        parts = []
        for source, entries in sorted(self._sources.items()):
            rows = np.flatnonzero(entries["draws"])
            columns = {"source": np.full(len(rows), source, np.int32), "row": rows}
            columns |= {name: entries[name][rows] for name in _ENTRY.names or ()}
            parts.append(pyarrow.table(columns))
        with path.open("wb") as file:  # Python's own errors name the file
            pyarrow.parquet.write_table(pyarrow.concat_tables(parts), file)

    def load(self, path: Path) -> None:
        """Read the entries that `save` wrote. Call `resize` afterwards, as the file lacks the undrawn rows."""
        import pyarrow.parquet

        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read(use_threads=False)
        sources, rows = table["source"].to_numpy(), table["row"].to_numpy()
        for source in np.unique(sources).tolist():
            own = sources == source
            self._sources[source] = entries = np.full(rows[own].max() + 1, _UNSEEN)
            for name in _ENTRY.names or ():
                entries[name][rows[own]] = table[name].to_numpy()[own]


def _moving_average(mean: float, newest: float) -> float:
    """Return the average in which the newest value weighs as much as all earlier ones. `mean` is NaN at first."""
    return float(newest) if math.isnan(mean) else (float(mean) + newest) / 2


MIN_SAMPLING_PROBABILITY = 0.02


def sampling_probability(informative_probability: float) -> float:
    """Return the probability that a prompt is picked when its turn comes: the argument cubed, and at least 0.02.

    `informative_probability` is the chance that the rewards of its next group differ. It is cubed so that one group of
    equal rewards lowers the result sharply.
    """
    return max(informative_probability**3, MIN_SAMPLING_PROBABILITY)


class InformativePicker:
    """Picks rows in each source's usual order, but skips most prompts whose recent groups had equal rewards.

    Each source has a cursor, which counts the rows of its order that were considered, whether picked or skipped.
    `decided` holds the cursors of picks that the run had made ahead before it was resumed. They are repeated as they
    are, since the record has changed since then.
    """

    def __init__(
        self, order: Order, record: PromptRecord, seed: int, cursors: Sequence[int], decided: Sequence[int]
    ) -> None:
        self._order, self._record, self._seed = order, record, seed
        self.cursors, self.decided = list(cursors), deque(decided)
        self._excluded: dict[int, set[int]] = defaultdict(set)  # by source: rows picked in this round, or unusable

    def begin_round(self) -> None:
        """Start a new round of picks. Within a round, a row repeats only if its source runs out of others."""
        self._excluded.clear()

    def pick(self, source: int, epoch: float, is_usable: Callable[[int, int], bool]) -> int:
        """Advance the cursor of `source` to the next row to train on, and return that row's index.

        `epoch` is the number of passes over the source, by which old results fade. Rows for which `is_usable(source,
        row)` is False are skipped, and the call never returns if all are.
        """
        excluded = self._excluded[source]
        if self.decided:
            self.cursors[source] = self.decided.popleft()
            row = self._order.row(source, self.cursors[source] - 1)
            excluded.add(row)
            if is_usable(source, row):
                return row
            # The prompt has become too long, as when a tool's docstring grew. Its replacement moves the cursor on, so
            # the remaining old picks would repeat rows.
            self.decided.clear()
        while True:
            if len(excluded) == self._order.sizes[source]:  # the round needs more rows than there are
                excluded.clear()
            cursor = self.cursors[source]
            self.cursors[source] += 1
            row = self._order.row(source, cursor)
            if row in excluded:
                continue
            probability = sampling_probability(self._record.informative_probability(source, row, epoch))
            if self._uniform(source, cursor) < probability:
                excluded.add(row)
                if is_usable(source, row):
                    return row

    def _uniform(self, source: int, cursor: int) -> float:
        """Return a pseudo-random number in [0, 1). It is a hash, so that there is no generator state to save."""
        digest = hashlib.blake2b(b"%d %d %d" % (self._seed, source, cursor), digest_size=6).digest()
        return int.from_bytes(digest, "big") / 2**48
