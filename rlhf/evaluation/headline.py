"""The one figure by which a run's evaluations are told apart, and which evaluations may be compared."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rlhf.evaluation.figures import MODES, why_no_headline

__all__ = [
    "MODES", "are_comparable", "choose_metric", "headlines", "interval_of", "metric_of", "on_one_floor",
    "why_no_headline", "written",
]  # fmt: skip


def are_comparable(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two rows of `eval.jsonl` measured the same thing. Rows of older releases match only each other."""
    return first.get("fingerprint") == second.get("fingerprint")


def choose_metric(asked: str | None, evaluations: Iterable[dict[str, Any]]) -> str:
    """Unless one is asked for: accuracy while every reward is 1 or 0, or every one is 1 or -1, and else the reward."""
    results = [result for sets in evaluations for result in sets.values()]
    scored = [result[mode] for result in results for mode in MODES if "reward" in result.get(mode, {})]
    is_verdict = any(all(_is_one_or(wrong, figures) for figures in scored) for wrong in (0, -1))
    return asked or ("accuracy" if is_verdict else "reward")


def _is_one_or(wrong: float, figures: dict[str, Any]) -> bool:
    """A reward between the two would part the mean from the accuracy. Older rows have no least and greatest."""
    ends = (figures.get(key, wrong) for key in ("reward_min", "reward_max"))
    mean = figures["accuracy"] + wrong * (1 - figures["accuracy"])
    is_close = (math.isclose(end, 1) or math.isclose(end, wrong) for end in ends)
    return all(is_close) and math.isclose(_with_floor(figures, "reward", wrong), mean, abs_tol=1e-9)


def metric_of(rows: Sequence[dict[str, Any]]) -> str:
    """Name a run's headline, from the rows of `eval.jsonl`: the newest decides."""
    return rows[-1].get("metric", "accuracy") if rows else "accuracy"


def headlines(rows: Sequence[dict[str, Any]]) -> dict[int, float]:
    """Return the headline of each step that is comparable with the newest row. Higher is better.

    It is the mean over the sets that ever have the figure. A step has none if one of those lacks the figure, or if
    too little of any set was scored.
    """
    metric = metric_of(rows)
    sets = {row["step"]: row["sets"] for row in rows if are_comparable(row, rows[-1])}
    values: dict[int, list[float | None]] = {step: [] for step in sets}
    for name in dict.fromkeys(name for each in sets.values() for name in each):
        series = _series([each.get(name, {}) for each in sets.values()], metric)
        if any(value is not None for value in series):
            for step, value in zip(sets, series, strict=True):
                values[step].append(value)
    return {
        step: fmean(value for value in found if value is not None)
        for step, found in values.items()
        if found and None not in found and not any(map(why_no_headline, sets[step].values()))
    }


def on_one_floor(evaluations: Sequence[dict[str, Any]], metric: str) -> list[float | None]:
    """Return `metric` of each evaluation of one set and mode, with unscored responses at the same value in all.

    A model that has learned to crash where it once earned -1 shows no -1 of its own, and must not gain by that.
    """
    floor = min((_unscored_as(figures, metric)["value"] for figures in evaluations), default=0.0)
    return [_with_floor(figures, metric, floor) if metric in figures else None for figures in evaluations]


def interval_of(figures: dict[str, Any], metric: str) -> Sequence[float] | None:
    return figures.get("interval") if metric == "accuracy" else figures.get("intervals", {}).get(metric)


def written(value: float, metric: str) -> str:
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.3g}"


def _series(results: Sequence[dict[str, Any]], metric: str) -> list[float | None]:
    """Return one set's figure at each evaluation. Sampled responses decide, as they are less noisy than greedy ones."""
    if any("rows" in result for result in results):  # of an offline method
        return [-result["loss"] if "loss" in result else None for result in results]
    return on_one_floor([result.get("sampled", result.get("greedy", {})) for result in results], metric)


def _unscored_as(figures: dict[str, Any], metric: str) -> dict[str, float]:
    return figures.get("unscored_as", {}).get(metric, {"value": 0.0, "share": 0.0})


def _with_floor(figures: dict[str, Any], metric: str, floor: float) -> float:
    unscored = _unscored_as(figures, metric)
    return figures[metric] + unscored["share"] * (floor - unscored["value"])
