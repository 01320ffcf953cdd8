"""The difference between two evaluations, prompt by prompt."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.reporting.compare.matching import Pair, matching_prompts, matching_sets
from rlhf.reporting.compare.reading import Answered, Evaluation, Response
from rlhf.reporting.headline import MODES
from rlhf.rollout.intervals import mean_interval
from rlhf.runtime.errors import InputError


class _Change(NamedTuple):
    by: float
    first: float
    second: float
    pair: Pair


def compare(folders: Sequence[Path], steps: Sequence[int | None], metric: str | None, worst: int) -> dict[str, Any]:
    """The second less the first, as JSON would hold it."""
    try:
        return _Comparison(*map(Evaluation, folders, steps)).result(metric, worst)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None


class _Comparison:
    def __init__(self, first: Evaluation, second: Evaluation) -> None:
        self._first, self._second = self._both = first, second
        self._warnings: list[str] = []

    def result(self, metric: str | None, worst: int) -> dict[str, Any]:
        first, second = self._both
        names = list(matching_sets(first, second))
        if not names:
            raise InputError(
                f"{first.folder} ({', '.join(first.sets)}) and {second.folder} ({', '.join(second.sets)}) share no "
                "held-out prompt. Run `rlhf eval` on both models with the same data.eval and prompt template."
            )
        metric = self._metric(metric)
        self._warnings += self._unlike()
        for side, each in enumerate(self._both):
            lone = (name for name in each.sets if name not in (pair[side] for pair in names))
            self._warnings += [
                f"{name} of {each.folder} is left out: the other has none of its prompts." for name in lone
            ]
        found = [one for pair in names for mode in MODES if (one := self._difference(pair, mode, metric, worst))]
        if not found:
            raise InputError(f"{first.folder} and {second.folder} share no prompt that has {metric} in both.")
        return {
            "runs": [{"folder": str(each.folder), "step": each.step} for each in self._both],
            "metric": metric,
            "warnings": list(dict.fromkeys(self._warnings)),
            "differences": found,
        }

    def _metric(self, asked: str | None) -> str:
        """Where the headlines differ, a named reward that both have decides, or else the whole reward."""
        if unscored := next((each for each in self._both if not each.metrics), None):
            raise InputError(f"{unscored.folder} has no scored response at step {unscored.step}.")
        choices = [name for name in self._first.metrics if name in self._second.metrics]
        if asked and asked not in choices:
            raise InputError(f"--metric {asked} is not a figure of both. Choose from {', '.join(choices)}.")
        own = (self._second.metric, self._first.metric)
        usable = (name for name in own if name in choices and (name != "accuracy" or own[0] == own[1]))
        return asked or next(usable, "reward")

    def _unlike(self) -> Iterator[str]:
        first, second = self._both
        if first.folder.samefile(second.folder) and first.step == second.step:
            yield "Both are the same evaluation. For a run's start against its end, add --steps 0 last."
        if first.settings is None or second.settings is None:
            yield "The settings of an evaluation are not recorded, so they may differ."
            return
        for key in first.settings | second.settings:
            ours, theirs = first.settings.get(key), second.settings.get(key)
            if ours != theirs:
                what = "rewards" if key.startswith("rewards.") else "evaluation settings"
                values = f"{json.dumps(ours)} in the first, {json.dumps(theirs)} in the second"
                yield f"The {what} differ: {key} is {values}."

    def _difference(self, names: tuple[str, str], mode: str, metric: str, worst: int) -> dict[str, Any] | None:
        ours, theirs = (each.sets[name].get(mode, {}).values() for each, name in zip(self._both, names, strict=True))
        title = " / ".join(dict.fromkeys(names))
        if not (ours and theirs):
            if ours or theirs:
                self._warnings.append(f"Only one has {mode} responses to {title}, so those are left out.")
            return None
        pairs = list(matching_prompts(ours, theirs))
        if not len(pairs) == len(ours) == len(theirs):
            self._warnings.append(
                f"{title}: {len(pairs)} prompts are shared, of {len(ours)} and {len(theirs)}. The others are left out."
            )
        if changed := sum(one.reference != other.reference for one, other in pairs):
            self._warnings.append(f"{title}: the reference differs for {changed} of the shared prompts.")
        changes = [change for pair in pairs if (change := _change(pair, metric))]
        if unscored := len(pairs) - len(changes):
            self._warnings.append(f"{title}, {mode}: one has no {metric} for {unscored} prompts, which are left out.")
        if not changes:
            return None
        fallen = sorted((change for change in changes if change.by < 0), key=lambda change: change.by)
        return {
            "set": title,
            "mode": mode,
            "prompts": len(changes),
            "first": fmean(change.first for change in changes),
            "second": fmean(change.second for change in changes),
            "difference": fmean(change.by for change in changes),
            "interval": mean_interval([change.by for change in changes]),
            "better": sum(change.by > 0 for change in changes),
            "worse": len(fallen),
            "worst": [self._example(change, metric) for change in fallen[:worst]],
        }

    def _example(self, change: _Change, metric: str) -> dict[str, Any]:
        """The first's best response beside the second's worst."""
        before = _response(self._first, change.pair[0], metric, max)
        after = _response(self._second, change.pair[1], metric, min)
        return {
            "prompt": after.prompt,
            "first": {"row": before.row, "value": change.first, "response": before.response},
            "second": {"row": after.row, "value": change.second, "response": after.response},
        }


def _change(pair: Pair, metric: str) -> _Change | None:
    first, second = (answered.mean(metric) for answered in pair)
    if first is None or second is None:
        return None
    return _Change(0.0 if math.isclose(first, second, rel_tol=1e-12) else second - first, first, second, pair)


def _response(evaluation: Evaluation, answered: Answered, metric: str, pick: Callable[..., Any]) -> Response:
    _, offset = pick((figures[metric], offset) for offset, figures in answered.scores if metric in figures)
    return evaluation.response_at(offset)
