"""The held-out figures of a training run or of `rlhf eval`, and the step that `train.keep_best` kept."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reward_server.secrets import for_sharing
from rlhf.evaluation.figures import why_no_headline
from rlhf.evaluation.headline import choose_metric, metric_of
from rlhf.reporting.report.logs import DAMAGE, Parsed, Row, damaged, number, read_rows
from rlhf.reporting.report.messages import shown_text
from rlhf.runtime.text import printable

_COUNTS = ("prompts", "dropped_prompts", "rows", "samples")


@dataclass(frozen=True)
class Evaluations:
    steps: list[int]  # those that measured what the newest did
    metric: str
    entries: list[Row]  # one for each step, set and mode; an offline method has no mode
    model: str | None = None  # of `rlhf eval` only


class _Evaluation(NamedTuple):
    fingerprint: str
    metric: str
    entries: list[Row]


def read_evaluations(folder: Path) -> Evaluations:
    trained = any((folder / log).exists() for log in ("metrics.jsonl", "eval.jsonl"))
    if not trained and (folder / "eval.json").exists():
        return _read_json(folder / "eval.json", _evaluated_model)
    rows = dict(read_rows(folder / "eval.jsonl", _evaluation))
    steps = sorted(rows)
    if not steps:
        return Evaluations([], metric_of([]), [])
    newest, until = rows[steps[-1]], {rows[step].fingerprint: step for step in steps}
    entries = []
    for step in steps:
        # Figures of other rows or settings get a name of their own, so that no line or "before" leads across.
        fingerprint = rows[step].fingerprint
        label = "" if fingerprint == newest.fingerprint else f" (as measured until step {until[fingerprint]})"
        entries += [entry | {"set": entry["set"] + label} for entry in rows[step].entries]
    comparable = [step for step in steps if rows[step].fingerprint == newest.fingerprint]
    return Evaluations(comparable, newest.metric, entries)


def read_best(folder: Path) -> Row | None:
    """Return the best step by the newest measure: that of `best/`, or of the last of `best-2/`, `best-3/`..."""

    def parse(best: Row) -> Row:
        return {"step": int(best["step"]), "metric": shown_text(best["metric"]), "value": number(best["value"])}

    later = (path for path in folder.glob("best-*/best.json") if re.fullmatch(r"best-\d+", path.parent.name))
    newest = max(later, key=lambda path: int(path.parent.name.removeprefix("best-")), default=None)
    try:
        return _read_json(newest or folder / "best" / "best.json", parse)
    except (FileNotFoundError, NotADirectoryError):  # a live run may be replacing it
        return None


def _read_json(path: Path, parse: Callable[[Row], Parsed]) -> Parsed:
    try:
        return parse(json.loads(path.read_bytes()))
    except DAMAGE as error:
        raise damaged(path, error) from None


def _evaluation(row: Row) -> _Evaluation:
    return _Evaluation(str(row.get("fingerprint")), _metric(row), _entries(row, int(row["step"])))


def _evaluated_model(row: Row) -> Evaluations:
    return Evaluations([0], _metric(row), _entries(row, 0), shown_text(for_sharing(row["model"])))


def _metric(row: Row) -> str:
    """A row that names none is judged by its rewards, as a new run would be."""
    return str(row.get("metric") or choose_metric(None, [row["sets"]]))


def _entries(row: Row, step: int) -> list[Row]:
    return [
        {"step": step, "set": printable(name), "mode": mode, "caveat": _caveat(result, mode)}
        | _figures(result[mode] if mode else result)
        for name, result in row["sets"].items()
        for mode in ([""] if "rows" in result else [mode for mode in ("greedy", "sampled") if mode in result])
    ]


def _caveat(result: Row, mode: str) -> str:
    """Say how much of a set went without a score of its own, as the console does."""
    if reason := why_no_headline(result):
        return printable(f"no headline: {reason}")
    counts = {
        "unscored": result[mode].get("unscored") if mode else 0,
        "dropped": result.get("dropped_prompts") or result.get("dropped_rows"),
    }
    return ", ".join(f"{int(count):,} {name}" for name, count in counts.items() if count)


def _figures(result: Row) -> Row:
    figures = {printable(name): number(value) for name, value in result.items() if name not in _COUNTS}
    intervals = (result.get("intervals") or {}) | {"accuracy": result.get("interval")}
    bounds = {printable(name): list(map(number, ends)) for name, ends in intervals.items() if ends}
    return {
        "figures": {name: value for name, value in figures.items() if value is not None},
        "intervals": {name: ends for name, ends in bounds.items() if None not in ends},
    }
