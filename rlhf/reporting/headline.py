"""The one figure by which a run's evaluations are told apart."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

MODES = ("greedy", "sampled")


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
    return all(is_close) and math.isclose(figures["reward"], mean, abs_tol=1e-9)


def metric_of(rows: Sequence[dict[str, Any]]) -> str:
    """Of a run, from the rows of `eval.jsonl`: the newest decides."""
    return rows[-1].get("metric", "accuracy") if rows else "accuracy"


def headlines(rows: Sequence[dict[str, Any]]) -> dict[int, float]:
    """By step, the mean over the sets that ever have the figure. A step at which one of those lacks it is left out."""
    metric = metric_of(rows)
    figures = {row["step"]: {name: _figure(one, metric) for name, one in row["sets"].items()} for row in rows}
    counted = {name for row in figures.values() for name, value in row.items() if value is not None}
    kept = {step: [value for name, value in row.items() if name in counted] for step, row in figures.items()}
    return {step: fmean(row) for step, row in kept.items() if row and None not in row}


def interval_of(figures: dict[str, Any], metric: str) -> Sequence[float] | None:
    return figures.get("interval") if metric == "accuracy" else figures.get("intervals", {}).get(metric)


def written(value: float, metric: str) -> str:
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.3g}"


def _figure(result: dict[str, Any], metric: str) -> Any:
    """Higher is better. Sampled responses decide where there are any, as they are less noisy than the greedy one."""
    if "rows" in result:  # of an offline method
        return -result["loss"] if "loss" in result else None
    return result.get("sampled", result.get("greedy", {})).get(metric)
