"""The difference between two evaluations, prompt by prompt."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.evaluation.compare.matching import Pair, matching_prompts, matching_rows, matching_sets
from rlhf.evaluation.compare.reading import Answered, Evaluation
from rlhf.evaluation.figures import MAX_OUTAGES, MODES
from rlhf.evaluation.intervals import mean_interval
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
        self._outages: list[str] = []  # why a set is not compared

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
        if not found and self._outages:
            raise InputError(" ".join([*self._outages, "Evaluate it again."]))
        if not found:
            raise InputError(f"{first.folder} and {second.folder} share no prompt that has {metric} in both.")
        return {
            "runs": [
                {"folder": str(each.folder), "step": each.step} | ({"model": each.model} if each.model else {})
                for each in self._both
            ],
            "metric": metric,
            "warnings": list(dict.fromkeys(self._warnings + self._outages)),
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
            is_in_both = key in first.settings and key in second.settings
            if ours != theirs and (is_in_both or key.startswith("rewards.")):
                what = "rewards" if "rewards." in key else "evaluation settings"
                values = f"{json.dumps(ours)} in the first, {json.dumps(theirs)} in the second"
                yield f"The {what} differ: {key} is {values}."

    def _difference(self, names: tuple[str, str], mode: str, metric: str, worst: int) -> dict[str, Any] | None:
        ours, theirs = (each.sets[name].get(mode, {}).values() for each, name in zip(self._both, names, strict=True))
        title = " / ".join(dict.fromkeys(names))
        if not (ours and theirs):
            if ours or theirs:
                self._warnings.append(f"Only one has {mode} responses to {title}, so those are left out.")
            return None
        if not self._is_measured(names, mode):
            return None
        pairs = self._pairs(names, mode, title)
        floor = min(each.floors[name, metric] for each, name in zip(self._both, names, strict=True))
        changes = [_change(pair, metric, floor) for pair in pairs if all(_counts(one, metric) for one in pair)]
        if not any(one.has(metric) for change in changes for one in change.pair):
            return None
        if left_out := len(pairs) - len(changes):
            self._warnings.append(f"{title}, {mode}: {metric} does not apply to {left_out} prompts.")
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

    def _is_measured(self, names: tuple[str, str], mode: str) -> bool:
        """Report what each side left unscored. Return False if outages took too much of either."""
        is_measured = True
        for each, name in zip(self._both, names, strict=True):
            answers, dropped = each.sets[name][mode].values(), each.dropped(name)
            whole = max(one.responses for one in answers) * (len(answers) + dropped)
            unscored, outages = sum(len(one.unscored) for one in answers), sum(one.outages for one in answers)
            place = f"{each.folder}, step {each.step}, {name}"
            if outages > MAX_OUTAGES * whole:
                is_measured = False
                self._outages.append(
                    f"{place}: outages left {outages} of {whole} {mode} responses unscored, too many to compare."
                )
            elif unscored:
                self._warnings.append(f"{place}: {unscored} of {whole} {mode} responses are unscored, and so wrong.")
            if dropped:
                self._warnings.append(f"{place}: {dropped} of {len(answers) + dropped} prompts were dropped.")
        return is_measured

    def _pairs(self, names: tuple[str, str], mode: str, title: str) -> list[Pair]:
        ours, theirs = (each.sets[name][mode] for each, name in zip(self._both, names, strict=True))
        rows = [each.results.get(name, {}).get("fingerprint") for each, name in zip(self._both, names, strict=True)]
        if rows[0] and rows[0] == rows[1]:
            return list(matching_rows(ours, theirs, len(ours) + self._first.dropped(names[0])))
        pairs = list(matching_prompts(ours.values(), theirs.values()))
        if not len(pairs) == len(ours) == len(theirs):
            self._warnings.append(
                f"{title}: {len(pairs)} prompts are shared, of {len(ours)} and {len(theirs)}. The others are left out."
            )
        if changed := sum(one.reference != other.reference for one, other in pairs):
            self._warnings.append(f"{title}: the reference differs for {changed} of the shared prompts.")
        return pairs

    def _example(self, change: _Change, metric: str) -> dict[str, Any]:
        """Show the first's best response beside the second's worst. That of a dropped prompt is null."""
        first, second = change.pair
        best = max(_scored(first, metric))[1]  # it has one, or it would not have fallen
        before = self._first.response_at(best)
        worst = [*second.unscored, *(offset for _, offset in sorted(_scored(second, metric)))]
        after = self._second.response_at(worst[0]) if worst else None
        return {
            "prompt": (after or before).prompt,
            "first": {"row": first.row, "value": change.first, "response": before.response},
            "second": {"row": second.row, "value": change.second, "response": after.response if after else None},
        }


def _counts(answered: Answered, metric: str) -> bool:
    """A prompt is left out only if it was scored, and by other rewards than that of `metric`."""
    return answered.has(metric) or not answered.scores


def _change(pair: Pair, metric: str, floor: float) -> _Change:
    first, second = (answered.mean(metric, floor) for answered in pair)
    return _Change(0.0 if math.isclose(first, second, rel_tol=1e-12) else second - first, first, second, pair)


def _scored(answered: Answered, metric: str) -> list[tuple[float, int]]:
    return [(figures[metric], offset) for offset, figures in answered.scores if metric in figures]
