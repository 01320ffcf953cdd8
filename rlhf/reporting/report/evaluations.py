"""The held-out figures of a training run or of `rlhf eval`, and the step that `train.keep_best` kept."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlhf.reporting.headline import choose_metric, metric_of
from rlhf.reporting.report.logs import DAMAGE, Parsed, Row, damaged, number, read_rows
from rlhf.reporting.report.masking import without_secrets
from rlhf.reporting.report.messages import shown_text
from rlhf.runtime.text import printable

_COUNTS = ("prompts", "dropped_prompts", "rows", "samples")


@dataclass(frozen=True)
class Evaluations:
    steps: list[int]
    metric: str
    entries: list[Row]  # one for each step, set and mode; an offline method has no mode
    model: str | None = None  # of `rlhf eval` only


def read_evaluations(folder: Path) -> Evaluations:
    trained = any((folder / log).exists() for log in ("metrics.jsonl", "eval.jsonl"))
    if not trained and (folder / "eval.json").exists():
        return _read_json(folder / "eval.json", _evaluated_model)
    rows = dict(read_rows(folder / "eval.jsonl", lambda row: (_metric(row), _entries(row, int(row["step"])))))
    steps = sorted(rows)
    metric = rows[steps[-1]][0] if steps else metric_of([])
    return Evaluations(steps, metric, [entry for step in steps for entry in rows[step][1]])


def read_best(folder: Path) -> Row | None:
    def parse(best: Row) -> Row:
        return {"step": int(best["step"]), "metric": shown_text(best["metric"]), "value": number(best["value"])}

    try:
        return _read_json(folder / "best" / "best.json", parse)
    except (FileNotFoundError, NotADirectoryError):  # a live run may be replacing it
        return None


def _read_json(path: Path, parse: Callable[[Row], Parsed]) -> Parsed:
    try:
        return parse(json.loads(path.read_bytes()))
    except DAMAGE as error:
        raise damaged(path, error) from None


def _evaluated_model(row: Row) -> Evaluations:
    return Evaluations([0], _metric(row), _entries(row, 0), shown_text(without_secrets(row["model"])))


def _metric(row: Row) -> str:
    """A row that names none is judged by its rewards, as a new run would be."""
    return str(row.get("metric") or choose_metric(None, [row["sets"]]))


def _entries(row: Row, step: int) -> list[Row]:
    return [
        {"step": step, "set": printable(name), "mode": mode, **_figures(result[mode] if mode else result)}
        for name, result in row["sets"].items()
        for mode in ([""] if "rows" in result else [mode for mode in ("greedy", "sampled") if mode in result])
    ]


def _figures(result: Row) -> Row:
    figures = {printable(name): number(value) for name, value in result.items() if name not in _COUNTS}
    intervals = (result.get("intervals") or {}) | {"accuracy": result.get("interval")}
    bounds = {printable(name): list(map(number, ends)) for name, ends in intervals.items() if ends}
    return {
        "figures": {name: value for name, value in figures.items() if value is not None},
        "intervals": {name: ends for name, ends in bounds.items() if None not in ends},
    }
