"""What each prompt's groups have come to so far. docs/sampling.md describes the file."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

_ENTRY = np.dtype(
    [("draws", "u4"), ("compared", "u4"), ("flat", "f4"), ("reward", "f4"), ("step", "u4"), ("epoch", "f4")]
)
_UNSEEN = np.array((0, 0, math.nan, math.nan, 0, 0.0), _ENTRY)

_PRIOR_GROUPS = 0.25  # an unseen prompt is taken to have had this many groups, none of them flat
_MOST_GROUPS = 4  # no run of results counts for more, since the policy moves
_HALF_LIFE = 4.0  # in epochs of the prompt's source


class PromptRecord:
    """One entry for each row of each source, of 24 bytes."""

    def __init__(self) -> None:
        self._sources: dict[int, np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def make_room(self, sizes: Sequence[int]) -> None:
        """For sources of so many rows."""
        for source, size in enumerate(sizes):
            known, entries = self._sources.get(source, ()), np.full(size, _UNSEEN)
            if len(known):
                entries[: len(known)] = known
            self._sources[source] = entries

    def is_new(self, source: int, row: int) -> bool:
        return not self._sources[source][row]["draws"]

    def add(self, source: int, row: int, step: int, epoch: float, rewards: Sequence[float], is_flat: bool) -> None:
        """One group's scored `rewards`. Fewer than two say nothing about whether the prompt's groups are flat."""
        entry = self._sources[source][row]
        entry["draws"] += 1
        entry["step"] = step
        if rewards:
            entry["reward"] = _faded(entry["reward"], fmean(rewards))
        if len(rewards) > 1:
            entry["compared"] += 1
            entry["flat"], entry["epoch"] = _faded(entry["flat"], is_flat), epoch

    def promise(self, source: int, row: int, epoch: float) -> float:
        """The estimated chance that the prompt's next group is not flat, when its source is at `epoch`."""
        _, compared, flat, _, _, then = self._sources[source].item(row)
        if not compared:
            return 1.0
        groups = min(compared, _MOST_GROUPS) * 0.5 ** (max(epoch - then, 0) / _HALF_LIFE)
        return 1 - flat * groups / (groups + _PRIOR_GROUPS)

    def flat_share(self) -> float:
        """Of all rows, those whose faded share of flat groups is above ½."""
        sources = self._sources.values()
        return sum(int(np.count_nonzero(entries["flat"] > 0.5)) for entries in sources) / sum(map(len, sources))

    def save(self, path: Path) -> None:
        import pyarrow.parquet

        parts = []
        for source, entries in self._sources.items():
            rows = np.flatnonzero(entries["draws"])
            columns = {"source": np.full(len(rows), source, np.int32), "row": rows}
            columns |= {name: entries[name][rows] for name in _ENTRY.names or ()}
            parts.append(pyarrow.table(columns))
        with path.open("wb") as file:  # Python's own errors name the file
            pyarrow.parquet.write_table(pyarrow.concat_tables(parts), file)

    def load(self, path: Path) -> None:
        import pyarrow.parquet

        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read(use_threads=False)
        sources, rows = table["source"].to_numpy(), table["row"].to_numpy()
        for source in np.unique(sources).tolist():
            own = sources == source
            self._sources[source] = entries = np.full(rows[own].max() + 1, _UNSEEN)
            for name in _ENTRY.names or ():
                entries[name][rows[own]] = table[name].to_numpy()[own]


def _faded(mean: float, newest: float) -> float:
    """The newest result counts as much as all before it."""
    return float(newest) if math.isnan(mean) else (float(mean) + newest) / 2
