"""A run's `metrics.jsonl` as the report draws it. Each row is parsed once, however often the page is rewritten."""

import math
from pathlib import Path
from typing import NamedTuple

from rlhf.reporting.report.excerpts import shown_number
from rlhf.runs.logs import JsonObject, read_rows
from rlhf.runtime.text import printable

_TAIL_BYTES = 2**16


class FileStamp(NamedTuple):
    """What tells one state of a file from another, without reading it."""

    modified: int  # in nanoseconds
    size: int
    inode: int


def file_stamp(path: Path) -> FileStamp | None:
    """Return the stamp of a file or folder, or None if there is none at `path`."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileStamp(status.st_mtime_ns, status.st_size, status.st_ino)


class MetricLog:
    """The metrics of the rows that have been read so far from a log, which may grow."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0  # in bytes, of the first row that has not been read
        self._tail: bytes | None = b""  # the bytes before that offset
        self._rows: dict[int, dict[str, float | None]] = {}  # by step
        self._nonfinite: dict[int, list[str]] = {}  # by step: the metrics that were NaN or infinite
        self._names: dict[str, str] = {}  # as the page shows them; the rows share these strings

    @property
    def steps(self) -> list[int]:
        return sorted(self._rows)

    def was_rewound(self) -> bool:
        """Return whether rows that were read have been cut from the log, even if it has since grown past them.

        A step that is taken again has other timings, and so other bytes.
        """
        return self._tail is None or self._read_tail() != self._tail

    def read_new_rows(self) -> None:
        """Read the complete rows that were appended since the last call."""
        for step, span, row in read_rows(self._path, dict, self._offset):
            del row["step"]
            self._names |= {name: printable(name) for name in row.keys() - self._names.keys()}
            self._rows[step] = {self._names[name]: shown_number(value) for name, value in row.items()}
            self._nonfinite[step] = _nonfinite_names(row)
            self._offset = span.stop
        self._tail = self._read_tail()

    def columns(self) -> dict[str, list[float | None]]:
        """Return each metric's value at every step, with None where it is missing or not finite."""
        rows = [self._rows[step] for step in self.steps]
        columns = {name: [row.get(name) for row in rows] for name in sorted(self._names.values())}
        return {name: values for name, values in columns.items() if any(value is not None for value in values)}

    def nonfinite_steps(self) -> dict[str, list[int]]:
        """Return the steps at which each metric was NaN or infinite, by the metric's name."""
        steps: dict[str, list[int]] = {}
        for step in self.steps:
            for name in self._nonfinite[step]:
                steps.setdefault(printable(name), []).append(step)
        return steps

    def _read_tail(self) -> bytes | None:
        """Return the last bytes before the offset, or None if the log no longer reaches it."""
        if not self._offset:
            return b""
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            size = self._offset - file.seek(max(0, self._offset - _TAIL_BYTES))
            tail = file.read(size)
        return tail if len(tail) == size else None


def _nonfinite_names(row: JsonObject) -> list[str]:
    names = {name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)}
    if row.get("nonfinite_updates"):  # the trainer counts such a gradient, and does not log its norm
        names.add("grad_norm")
    return sorted(names)
