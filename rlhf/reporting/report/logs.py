"""Reads the logs of a run, which may be writing to them at this moment."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, TypeVar

from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

Row = dict[str, Any]
Parsed = TypeVar("Parsed")
DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError)  # from parsing a row of the wrong shape


def read_rows(path: Path, parse: Callable[[Row], Parsed], offset: int = 0) -> Iterator[tuple[int, Parsed]]:
    """The step and the parsed content of each row that begins at or after the byte `offset`."""
    return ((step, parsed) for step, _, parsed in _located_rows(path, parse, offset))


def read_step(path: Path, step: int, parse: Callable[[Row], Parsed]) -> Iterator[tuple[range, Parsed]]:
    """The bytes and the parsed content of a step's rows. A log is in order of step, so bisection finds them."""

    def step_from(offset: int) -> int:
        return next(read_rows(path, len, offset), (step, 0))[0]

    start = bisect_left(range(path.stat().st_size), step, key=step_from)
    rows = takewhile(lambda row: row[0] == step, _located_rows(path, parse, start))
    return ((span, parsed) for _, span, parsed in rows)


def coarse_to_fine(steps: Sequence[int]) -> list[int]:
    """The last, the first, and then those between by repeated halving: any beginning of this covers the whole run."""
    earlier = sorted(range(len(steps) - 1), key=lambda index: f"{index:032b}"[::-1])
    return [steps[-1], *(steps[index] for index in earlier)]


def read_metrics(path: Path) -> tuple[list[int], dict[str, list[float | None]]]:
    """The steps, and each metric's value at each of them."""
    rows = dict(read_rows(path, lambda row: {printable(name): number(value) for name, value in row.items()}))
    steps = sorted(rows)
    names = {name for row in rows.values() for name, value in row.items() if value is not None} - {"step"}
    return steps, {name: [rows[step].get(name) for step in steps] for name in sorted(names)}


def read_nonfinite(path: Path) -> dict[str, list[int]]:
    """By metric, the steps at which it was NaN or infinite. The trainer logs no such gradient norm, but counts it."""

    def names(row: Row) -> set[str]:
        logged = {name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)}
        return logged | ({"grad_norm"} if row.get("nonfinite_updates") else set())

    steps: dict[str, list[int]] = {}
    for step, found in sorted(dict(read_rows(path, names)).items()):
        for name in sorted(found):
            steps.setdefault(printable(name), []).append(step)
    return steps


def number(value: Any) -> float | None:
    """Six significant digits, which keep the page small, or None for what cannot be drawn."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and math.isfinite(value) else None


def damaged(what: object, error: Exception) -> InputError:
    return InputError(f"{what} is damaged: {f'it has no {error}' if isinstance(error, KeyError) else error}")


def _located_rows(path: Path, parse: Callable[[Row], Parsed], offset: int) -> Iterator[tuple[int, range, Parsed]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        if offset:
            file.seek(offset - 1)
            file.readline()
        for line in filter(bytes.strip, file):
            end = file.tell()
            try:
                row = json.loads(line)
                yield int(row["step"]), range(end - len(line), end), parse(row)
            except DAMAGE as error:
                if not line.endswith(b"\n"):
                    return  # it is still being written
                raise damaged(f"{path}, row {_row_ending_at(path, end)}", error) from None


def _row_ending_at(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in takewhile(lambda end: end <= offset, accumulate(map(len, file))))
