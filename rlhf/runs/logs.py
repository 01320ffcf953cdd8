"""The JSON logs of a run folder: their file names, their rows, and how they are read.

Every row has a `step`, and a log is in order of step. A log may hold gigabytes, and a live run may be appending to it.
The rows of `rollouts.jsonl` are defined in `rollout_log.py`.
"""

import json
import math
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rlhf.runtime.errors import InputError
from rlhf.types import Failure, Message

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
CHANGES = "changes.jsonl"
EVALUATIONS = "eval.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
EVAL_SETTINGS = "eval_settings.jsonl"
EVAL_FIGURES = "eval.json"  # `rlhf eval` writes this in place of eval.jsonl
PASS_RATES = "pass_rates.jsonl"

EVAL_DETAILS = (EVAL_SAMPLES, EVAL_SETTINGS)  # their rows of a step count only once eval.jsonl has that step
TRAINING_LOGS = (METRICS, ROLLOUTS, CHANGES, EVALUATIONS, *EVAL_DETAILS)
EVAL_COMMAND_LOGS = (PASS_RATES, EVAL_SETTINGS, EVAL_SAMPLES)  # what `rlhf eval` writes beside eval.json

JsonObject = dict[str, Any]
Parsed = TypeVar("Parsed")

_STEP = re.compile(rb'"step":\s*(\d+)')
# What parsing raises on text that is not JSON, or on a row of the wrong shape.
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class _Row(BaseModel):
    def encode(self) -> bytes:
        """Return the row as one line of JSON, with only the fields that were set."""
        # Pydantic's own JSON writer and parser refuse lone surrogates, which users' text may hold.
        return json.dumps({name: value for name, value in self if name in self.model_fields_set}).encode()


class EvaluationRow(_Row):
    """The figures of one evaluation: a row of `eval.jsonl`, or the whole of `eval.json`."""

    step: int = 0
    model: str | None = None  # only in eval.json
    fingerprint: str | None = None  # of the held-out rows, settings and rewards; older releases wrote none
    metric: str | None = None  # the headline metric of an RL run
    sets: dict[str, dict[str, Any]]  # each held-out set's result, by name


class ResponseRow(_Row):
    """One response to a held-out prompt: a row of `eval_samples.jsonl`."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    step: int
    set: str
    row: int  # the prompt's index in its set
    greedy: bool
    prompt: str | list[Message]
    response: str
    reward: float | None
    correct: bool | None = None  # older releases wrote none
    failure: Failure | None = None
    reference: Any = None
    rewards: dict[str, float | None] = Field(default_factory=dict)
    messages: list[Message] | None = None  # only for an episode


class SettingsRow(_Row):
    """The recipe settings that one evaluation depended on: a row of `eval_settings.jsonl`."""

    step: int
    settings: dict[str, Any]


class ChangeRow(_Row):
    """A setting or file that changed at a resume, in effect from `step` on: a row of `changes.jsonl`."""

    step: int
    key: str
    before: Any = None
    after: Any = None
    description: str = ""
    kind: Literal["setting", "files"] = "setting"


def finite_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` without the NaN and infinite values, which JSON cannot hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def encode_metrics(step: int, metrics: dict[str, float]) -> bytes:
    """Return a step's line of `metrics.jsonl`."""
    return json.dumps({"step": step, **metrics}).encode()


def responses_draft(output_dir: str | Path) -> Path:
    """Return the hidden file that collects rows for `eval_samples.jsonl` until their evaluation is complete."""
    return Path(output_dir).expanduser() / f".{EVAL_SAMPLES}.draft"


def read_metrics(folder: Path) -> dict[int, JsonObject]:
    """Return the metrics that a run has logged, by step and name, oldest step first."""
    rows = {line.step: line.row for line in read_rows(folder / METRICS, dict)}
    return {step: {name: value for name, value in rows[step].items() if name != "step"} for step in sorted(rows)}


def read_evaluations(folder: Path) -> list[EvaluationRow]:
    """Return a training run's finished evaluations, oldest first."""
    return [line.row for line in read_rows(folder / EVALUATIONS, EvaluationRow.model_validate)]


def read_eval_settings(folder: Path) -> dict[int, JsonObject]:
    """Return the settings that each of a folder's evaluations depended on, by step."""
    return {line.step: line.row.settings for line in read_rows(folder / EVAL_SETTINGS, SettingsRow.model_validate)}


def read_changes(folder: Path) -> list[ChangeRow]:
    """Return the settings and files that changed when the run was resumed, oldest first."""
    return [line.row for line in read_rows(folder / CHANGES, ChangeRow.model_validate)]


def read_responses(path: Path) -> Iterator[ResponseRow]:
    """Yield the held-out responses in an `eval_samples.jsonl` or its draft."""
    return (line.row for line in read_rows(path, ResponseRow.model_validate))


class Line(NamedTuple, Generic[Parsed]):
    """A parsed row of a log, with its step and its position in the file."""

    step: int
    span: range  # of bytes
    row: Parsed


def read_rows(
    path: Path, parse: Callable[[JsonObject], Parsed], offset: int = 0, only_step: int | None = None
) -> Iterator[Line[Parsed]]:
    """Yield the rows of a log from the line that starts at byte `offset`, each converted by `parse`.

    A missing log has no rows. A row that is not JSON, or that `parse` fails on, raises InputError with its line number,
    unless it is the unfinished last line. With `only_step`, rows of other steps are skipped without being parsed.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        end = file.seek(offset)
        for text in file:
            start, end = end, end + len(text)
            if text.isspace() or (only_step is not None and _step_of(text) not in (only_step, None)):
                continue
            try:
                row = json.loads(text)
                line = Line(int(row["step"]), range(start, end), parse(row))
            except _DAMAGE as error:
                if not text.endswith(b"\n"):  # the run is still writing it
                    return
                raise _damage_error(f"{path}, line {_line_number(path, start)}", error) from None
            yield line


def read_step(path: Path, step: int, parse: Callable[[JsonObject], Parsed]) -> Iterator[Line[Parsed]]:
    """Yield the rows of one step, each converted by `parse`. They are found by bisection, even in a huge log."""
    with path.open("rb") as file:
        start = end_of_step(file, step - 1)
    return takewhile(lambda line: line.step == step, read_rows(path, parse, start))


def read_row_at(path: Path, offset: int, parse: Callable[[JsonObject], Parsed]) -> Parsed:
    """Return the row that starts at byte `offset` of a log, converted by `parse`."""
    return next(read_rows(path, parse, offset)).row


def read_json(path: Path, parse: Callable[[JsonObject], Parsed]) -> Parsed:
    """Return the content of a JSON file, converted by `parse`. Raise InputError if it is damaged."""
    try:
        return parse(json.loads(path.read_bytes()))
    except _DAMAGE as error:
        raise _damage_error(str(path), error) from None


def read_lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of a file, unparsed and without their line breaks."""
    with path.open("rb") as file:
        yield from (line.removesuffix(b"\n") for line in file)


def last_logged_step(path: Path) -> int | None:
    """Return the step of a log's last row, or None if the log is missing or empty."""
    steps = [step for step in map(_step_of, read_lines(path)) if step is not None] if path.exists() else []
    return steps[-1] if steps else None


def end_of_step(file: BinaryIO, step: int) -> int:
    """Return the byte offset in a log at which the complete rows up to and including `step` end."""

    def seek_next_line(offset: int) -> int:
        if not offset:
            return file.seek(0)
        file.seek(offset - 1)
        file.readline()
        return file.tell()

    def is_past_step(offset: int) -> bool:
        seek_next_line(offset)
        for text in file:
            if text.endswith(b"\n") and (logged := _step_of(text)) is not None:
                return logged > step
        return True

    size = file.seek(0, os.SEEK_END)
    return seek_next_line(bisect_left(range(size), True, key=is_past_step))


def _step_of(text: bytes) -> int | None:
    """Return a line's step without parsing the line, or None if it has none. Every row begins with its step."""
    found = _STEP.search(text)
    return int(found[1]) if found else None


def _line_number(path: Path, offset: int) -> int:
    """Return the number, counted from 1, of the line that starts at byte `offset`."""
    with path.open("rb") as file:
        return 1 + sum(1 for _ in takewhile(lambda end: end <= offset, accumulate(map(len, file))))


def _damage_error(place: str, error: Exception) -> InputError:
    cause = str(error)
    if isinstance(error, KeyError):
        cause = f"it has no {error}"
    elif isinstance(error, json.JSONDecodeError):
        cause = f"it is not JSON ({error.msg})"
    elif isinstance(error, ValidationError):
        fault = error.errors()[0]
        field = fault["loc"][0] if fault["loc"] else "the row"
        cause = f"it has no {field!r}" if fault["type"] == "missing" else f"{field}: {fault['msg'].lower()}"
    return InputError(f"{place} is damaged: {cause}")
