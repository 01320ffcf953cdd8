"""`rlhf compare`: the paired difference between two runs, or two groups of seeds. It imports no PyTorch."""

import hashlib
import json
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rlhf.config.stored import CONFIG
from rlhf.evaluation.figures import MAX_OUTAGES, MODES, rewards_by_figure
from rlhf.evaluation.seeds import difference_interval, group_warnings, latest_steps
from rlhf.runs import logs
from rlhf.runs.logs import EVAL_SAMPLES, EvaluationRow, ResponseRow
from rlhf.runtime.errors import InputError

_SIDES = ("first", "second")


def compare(
    groups: Sequence[Sequence[Path]], steps: Sequence[int | None], metric: str | None, worst: int
) -> dict[str, Any]:
    """Compare the evaluations in two groups of folders by prompt, and return what `rlhf compare --json` prints.

    Differences are the second minus the first. A step of None means the group's latest. `worst` is how many of the
    prompts that fell most are listed.
    """
    try:
        return _Comparison(groups, steps).result(metric, worst)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None


# Reading one evaluation


@dataclass(slots=True)
class _PromptScores:
    """The scores of one prompt's responses in one mode. Their text stays in the file, and is found by byte offset."""

    row: int
    prompt: bytes  # a hash
    reference: bytes  # a hash
    scores: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # a response's offset and its metrics
    unscored: list[int] = field(default_factory=list)  # the offsets of the other responses
    outages: int = 0

    @property
    def responses(self) -> int:
        return len(self.scores) + len(self.unscored)

    def values(self, metric: str) -> list[tuple[float, int]]:
        """Return the value of `metric` and the byte offset of each response that has that metric."""
        return [(metrics[metric], offset) for offset, metrics in self.scores if metric in metrics]

    def counts_for(self, metric: str) -> bool:
        """Return False if the prompt has scored responses and none has `metric`, which leaves it out of that mean."""
        return not self.scores or bool(self.values(metric))

    def mean(self, metric: str, floor: float) -> float:
        """Return the mean of `metric`, counting each unscored response as `floor`. A dropped prompt gets `floor`."""
        values = [value for value, _ in self.values(metric)] + [floor] * len(self.unscored)
        return math.fsum(values) / len(values) if values else floor


class _Evaluation:
    """The scores of one finished evaluation, read from the folder of a training run or of `rlhf eval`."""

    def __init__(self, folder: Path, steps: Sequence[int], step: int) -> None:
        """Read the evaluation of `step`. `steps` are those of all the folder's finished evaluations."""
        if step not in steps:
            raise InputError(f"{folder} has no evaluation of step {step}. It has {', '.join(map(str, steps))}.")
        self.folder, self._path = folder, folder / EVAL_SAMPLES
        self.step, self.earliest_step = step, steps[0]
        finished = _finished_evaluations(folder)
        self.sets: dict[str, dict[str, dict[int, _PromptScores]]] = {}  # by name, mode and row
        self.metrics: dict[str, None] = {}  # an ordered set of those that any response has
        self.floors: dict[tuple[str, str], float] = defaultdict(float)  # by set and metric: the lowest value, at most 0
        self._has_graded_rewards = False  # other than 0 and 1
        self._read_responses()
        self.results = finished[self.step].sets if finished else {}
        self.model = finished[self.step].model if finished else None
        self._require_all_responses()
        named = finished[steps[-1]].metric if finished else None
        self.metric = named or ("reward" if self._has_graded_rewards else "accuracy")
        self.settings = logs.read_eval_settings(folder).get(self.step)

    def response_at(self, offset: int) -> ResponseRow:
        return logs.read_row_at(self._path, offset, ResponseRow.model_validate)

    def dropped_prompts(self, name: str) -> int:
        count = self.results.get(name, {}).get("dropped_prompts")
        return count if isinstance(count, int) else 0

    def prompt_hashes(self, name: str) -> set[bytes]:
        return {scores.prompt for by_row in self.sets[name].values() for scores in by_row.values()}

    def _read_responses(self) -> None:
        for step, span, response in logs.read_rows(self._path, ResponseRow.model_validate, only_step=self.step):
            if step == self.step:
                self._add(response, span.start)
        if not self.sets:
            raise InputError(
                f"{self._path} has no response of step {self.step}. It is damaged, or that step is from a release "
                "that kept none. Choose another step with --steps."
            )

    def _add(self, response: ResponseRow, offset: int) -> None:
        by_row = self.sets.setdefault(response.set, {}).setdefault("greedy" if response.greedy else "sampled", {})
        if response.row not in by_row:
            by_row[response.row] = _PromptScores(response.row, _hash(response.prompt), _hash(str(response.reference)))
        prompt = by_row[response.row]
        metrics = rewards_by_figure(response.reward, response.rewards)
        if response.reward is not None:
            is_right = response.reward > 0 if response.correct is None else response.correct
            metrics = {"accuracy": float(is_right)} | metrics
            self._has_graded_rewards |= response.reward not in (0, 1)
        if response.reward is None or response.failure:
            prompt.unscored.append(offset)
            if response.failure != "response":
                prompt.outages += 1
        else:
            prompt.scores.append((offset, metrics))
        for metric, value in metrics.items():
            self.floors[response.set, metric] = min(self.floors[response.set, metric], value)
        self.metrics |= dict.fromkeys(metrics)

    def _require_all_responses(self) -> None:
        """Raise InputError if the log holds another number of responses than the evaluation's figures counted."""
        for name, result in self.results.items():
            for mode in MODES:
                if not isinstance(result.get(mode), dict):
                    continue
                found = sum(prompt.responses for prompt in self.sets.get(name, {}).get(mode, {}).values())
                if (expected := result[mode].get("samples", found)) != found:
                    raise InputError(
                        f"{self._path} is damaged: step {self.step} had {expected} {mode} responses to {name}, "
                        f"and it holds {found}."
                    )


def _require_responses(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the output_dir of a training run or of `rlhf eval`.")
    if (folder / EVAL_SAMPLES).is_file():
        return
    if inner := next(folder.glob(f"*/{EVAL_SAMPLES}"), None):
        raise InputError(f"{folder} has no {EVAL_SAMPLES}. Did you mean {inner.parent}?")
    raise InputError(
        f"{folder} has no {EVAL_SAMPLES}. Runs of older releases have none, nor do SFT, reward model and DPO runs, or "
        "runs without data.eval. Score its model with `rlhf eval` and an RL recipe, and compare that folder."
    )


def _evaluated_steps(folder: Path) -> list[int]:
    """Return the steps of a folder's finished evaluations, in order. Raise InputError if there is none."""
    finished = _finished_evaluations(folder)
    steps = sorted({row.step for row in logs.read_responses(folder / EVAL_SAMPLES)} if finished is None else finished)
    if not steps:
        raise InputError(f"{folder} holds no finished evaluation yet.")
    return steps


def _finished_evaluations(folder: Path) -> dict[int, EvaluationRow] | None:
    """Return the figures of each finished evaluation by step, or None if the folder holds only copied responses."""
    if (folder / logs.EVALUATIONS).exists():
        return {row.step: row for row in logs.read_evaluations(folder)}
    if (folder / logs.EVAL_FIGURES).exists():
        return {0: logs.read_json(folder / logs.EVAL_FIGURES, EvaluationRow.model_validate)}
    is_in_first_evaluation = (folder / CONFIG).exists()
    return {} if is_in_first_evaluation else None


def _hash(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


# Pairing the sets and prompts of two evaluations

_Pair = tuple[_PromptScores, _PromptScores]


def _pair_sets(first: _Evaluation, second: _Evaluation) -> Iterator[tuple[str, str]]:
    """Yield the names of each two sets, one from each evaluation, that share a prompt.

    Two sets that each share a prompt with a set of their own name are not also paired with each other.
    """
    ours, theirs = ({name: each.prompt_hashes(name) for name in each.sets} for each in (first, second))
    paired_by_name = {name for name in ours if ours[name] & theirs.get(name, set())}
    for name in ours:
        for other in theirs:
            if name != other and name in paired_by_name and other in paired_by_name:
                continue
            if not ours[name].isdisjoint(theirs[other]):
                yield name, other


def _pair_by_text(first: Collection[_PromptScores], second: Collection[_PromptScores]) -> Iterator[_Pair]:
    """Yield the pairs of prompts that have the same text. Repeats of a text are paired by reference, then in order."""
    ours, theirs = _group_by_text(first), _group_by_text(second)
    for text, copies in ours.items():
        others = theirs.get(text, [])
        if len(copies) == len(others) == 1:
            yield copies[0], others[0]
            continue
        unpaired: dict[bytes, deque[_PromptScores]] = defaultdict(deque)
        for other in others:
            unpaired[other.reference].append(other)
        for copy in copies:
            if unpaired[copy.reference]:
                yield copy, unpaired[copy.reference].popleft()


def _group_by_text(prompts: Collection[_PromptScores]) -> dict[bytes, list[_PromptScores]]:
    grouped = defaultdict(list)
    for scores in prompts:
        grouped[scores.prompt].append(scores)
    return grouped


def _pair_by_row(first: Mapping[int, _PromptScores], second: Mapping[int, _PromptScores], rows: int) -> Iterator[_Pair]:
    """Pair two evaluations' prompts by row number, in `range(rows)`. A missing one gets an entry with no scores."""
    for row in range(rows):
        dropped = _PromptScores(row, b"", b"")
        yield first.get(row, dropped), second.get(row, dropped)


def _matching_set(leader: _Evaluation, name: str, member: _Evaluation) -> str | None:
    """Return the name of `member`'s set that shares prompts with the set `name` of `leader`, or None if none does."""
    hashes = leader.prompt_hashes(name)
    same_name_first = sorted(member.sets, key=lambda own: own != name)
    return next((own for own in same_name_first if not hashes.isdisjoint(member.prompt_hashes(own))), None)


# The differences


class _Score(NamedTuple):
    """One prompt's mean score in one evaluation."""

    value: float
    prompt: _PromptScores
    evaluation: _Evaluation


class _Change(NamedTuple):
    """One prompt's score in each evaluation of the two groups."""

    first: list[_Score]
    second: list[_Score]

    @property
    def means(self) -> tuple[float, float]:
        return fmean(score.value for score in self.first), fmean(score.value for score in self.second)

    @property
    def difference(self) -> float:
        first, second = self.means
        return 0.0 if math.isclose(first, second, rel_tol=1e-12) else second - first


_Sets = dict[_Evaluation, str]  # the name that one held-out set has in each evaluation, the first group's first


class _Comparison:
    """The comparison of two groups of evaluations, with the warnings that come up while it is computed."""

    def __init__(self, groups: Sequence[Sequence[Path]], steps: Sequence[int | None]) -> None:
        self._warnings: list[str] = []
        self._outages: list[str] = []  # a sentence for each set that has too many outages to be compared
        self._first, self._second = self._groups = [self._read_group(*each) for each in zip(groups, steps, strict=True)]
        self._all = self._first + self._second
        self._has_seeds = len(self._all) > 2

    def result(self, metric: str | None, worst: int) -> dict[str, Any]:
        """Return the difference for each shared set and mode, with the warnings. Raise InputError if there is none."""
        shared = self._shared_sets()
        metric = self._choose_metric(metric)
        self._warnings += [*self._overlap_warnings(), *self._size_warnings(), *self._settings_warnings()]
        for each in self._all:
            for name in each.sets:
                if not any(sets[each] == name for sets in shared):
                    other = "another run" if self._has_seeds else "the other"
                    self._warnings.append(f"{name} of {each.folder} is left out: {other} has none of its prompts.")
        found = [one for sets in shared for mode in MODES if (one := self._difference(sets, mode, metric, worst))]
        if not found and self._outages:
            raise InputError(" ".join([*self._outages, "Evaluate it again."]))
        if not found:
            folders = " and ".join(str(each.folder) for each in self._all)
            raise InputError(f"{folders} share no prompt that has {metric} in {self._both_or_all}.")
        return {
            "runs": [
                {"folder": str(each.folder), "step": each.step, "group": side}
                | ({"model": each.model} if each.model else {})
                for side, group in zip(_SIDES, self._groups, strict=True)
                for each in group
            ],
            "metric": metric,
            "warnings": list(dict.fromkeys(self._warnings + self._outages)),
            "differences": found,
        }

    @property
    def _both_or_all(self) -> str:
        return "all" if self._has_seeds else "both"

    def _read_group(self, folders: Sequence[Path], step: int | None) -> list[_Evaluation]:
        """Read the evaluation of `step`, or the latest, of each distinct run among `folders`."""
        evaluated: dict[Path, list[int]] = {}
        for folder in folders:
            _require_responses(folder)
            if any(map(folder.samefile, evaluated)):
                self._warnings.append(f"{folder} is given twice in its group, and counts once.")
            else:
                evaluated[folder] = _evaluated_steps(folder)
        steps = latest_steps(evaluated) if step is None else [step] * len(evaluated)
        if len(set(steps)) > 1:
            self._warnings.append("A group's runs share no evaluation after training began, so each gives its last.")
        elif step is None and (ahead := [str(folder) for folder, own in evaluated.items() if own[-1] > steps[0]]):
            self._warnings.append(
                f"Step {steps[0]} is the latest that all of a group have evaluated. Further on: {', '.join(ahead)}."
            )
        if len(evaluated) > 1:
            self._warnings += group_warnings(list(evaluated))
        return [_Evaluation(folder, own, at) for (folder, own), at in zip(evaluated.items(), steps, strict=True)]

    def _shared_sets(self) -> list[_Sets]:
        """Return the held-out sets that share prompts in all evaluations. Raise InputError if there is none."""
        leaders = self._first[0], self._second[0]
        shared, unmatched = [], leaders
        for names in _pair_sets(*leaders):
            sets = {}
            for (leader, *members), name in zip(self._groups, names, strict=True):
                sets[leader] = name
                for member in members:
                    if (own := _matching_set(leader, name, member)) is None:
                        unmatched = leader, member
                    else:
                        sets[member] = own
            if len(sets) == len(self._all):
                shared.append(sets)
        if not shared:
            first, second = (f"{each.folder} ({', '.join(each.sets)})" for each in unmatched)
            raise InputError(
                f"{first} and {second} share no held-out prompt. Run `rlhf eval` on both models with the same "
                "data.eval and prompt template."
            )
        return shared

    def _choose_metric(self, asked: str | None) -> str:
        """Return the metric to compare: `asked`, or else a headline metric that suits all, or else "reward"."""
        for each in self._all:
            if not each.metrics:
                raise InputError(f"{each.folder} has no scored response at step {each.step}.")
        choices = [name for name in self._all[0].metrics if all(name in each.metrics for each in self._all)]
        if asked:
            if asked not in choices:
                raise InputError(
                    f"--metric {asked} is not a figure of {self._both_or_all}. Choose from {', '.join(choices)}."
                )
            return asked
        headlines = [each.metric for each in self._second + self._first]
        for name in headlines:
            # Accuracy says little about a run whose rewards are graded.
            if name in choices and (name != "accuracy" or len(set(headlines)) == 1):
                return name
        return "reward"

    def _overlap_warnings(self) -> Iterator[str]:
        """Yield a warning if two runs are the same evaluation. Raise InputError if two groups share one."""
        for first, second in product(self._first, self._second):
            if first.folder.samefile(second.folder) and first.step == second.step:
                advice = f"For a run's start against its end, add --steps {first.earliest_step} last."
                if self._has_seeds:
                    raise InputError(
                        f"Step {first.step} of {first.folder} is in both groups. Leave it out of one. {advice}"
                    )
                yield f"Both are the same evaluation. {advice}"

    def _size_warnings(self) -> Iterator[str]:
        """Yield a warning for each group that has too few runs to measure how seeds vary."""
        for side, group in zip(_SIDES, self._groups, strict=True):
            if len(group) == 1 and self._has_seeds:
                yield f"The {side} group is one run. The interval is about that model, and not about its other seeds."
            elif len(group) == 2:
                yield f"The {side} group has two runs, which say little of how seeds vary. Train three or more."

    def _settings_warnings(self) -> Iterator[str]:
        """Yield a warning for each setting or reward in which an evaluation differs from the first of its group.

        The first evaluations of the two groups are compared too.
        """
        leaders = self._first[0], self._second[0]
        for first, second in (leaders, *((group[0], member) for group in self._groups for member in group[1:])):
            if first.settings is None or second.settings is None:
                yield "The settings of an evaluation are not recorded, so they may differ."
                continue
            places = (first.folder, second.folder) if self._has_seeds else ("the first", "the second")
            for key in first.settings | second.settings:
                ours, theirs = first.settings.get(key), second.settings.get(key)
                is_in_both = key in first.settings and key in second.settings
                if ours != theirs and (is_in_both or key.startswith(("rewards.", "data.eval."))):
                    what = "rewards" if "rewards." in key else "evaluation settings"
                    values = f"{json.dumps(ours)} in {places[0]}, {json.dumps(theirs)} in {places[1]}"
                    yield f"The {what} differ: {key} is {values}."

    def _difference(self, sets: _Sets, mode: str, metric: str, worst: int) -> dict[str, Any] | None:
        """Return the groups' difference in `metric` on one set in one mode, or None if they cannot be compared."""
        title = " / ".join(dict.fromkeys(sets.values()))
        has_mode = [mode in each.sets[name] for each, name in sets.items()]
        if not all(has_mode):
            if any(has_mode):
                some = "some have" if sum(has_mode) > 1 else "one has"
                self._warnings.append(f"Only {some} {mode} responses to {title}, so those are left out.")
            return None
        if not self._check_unscored(sets, mode):
            return None
        matched = self._match_prompts(sets, mode, title)
        counted = [prompts for prompts in matched if all(prompt.counts_for(metric) for prompt in prompts)]
        if not any(prompt.values(metric) for prompts in counted for prompt in prompts):
            return None
        if left_out := len(matched) - len(counted):
            self._warnings.append(f"{title}, {mode}: {metric} does not apply to {left_out} prompts.")
        floor = min(each.floors[name, metric] for each, name in sets.items())
        table = [
            [_Score(prompt.mean(metric, floor), prompt, each) for prompt, each in zip(prompts, sets, strict=True)]
            for prompts in counted
        ]
        size = len(self._first)
        changes = [_Change(scores[:size], scores[size:]) for scores in table]
        values = np.array([[score.value for score in scores] for scores in table]).T  # [runs, prompts]
        differences = [change.difference for change in changes]
        fallen = sorted((change for change in changes if change.difference < 0), key=lambda change: change.difference)
        found = {
            "set": title,
            "mode": mode,
            "prompts": len(changes),
            "first": fmean(change.means[0] for change in changes),
            "second": fmean(change.means[1] for change in changes),
            "difference": fmean(differences),
            "interval": difference_interval(values[:size], values[size:]),
            "better": sum(difference > 0 for difference in differences),
            "worse": len(fallen),
            "worst": [_example(change, metric) for change in fallen[:worst]],
        }
        if self._has_seeds:
            found["by_run"] = {"first": values[:size].mean(1).tolist(), "second": values[size:].mean(1).tolist()}
        return found

    def _check_unscored(self, sets: _Sets, mode: str) -> bool:
        """Warn of unscored responses and dropped prompts. Return False if a set has too many outages to compare."""
        is_comparable = True
        for each, name in sets.items():
            prompts, dropped = each.sets[name][mode].values(), each.dropped_prompts(name)
            whole = max(one.responses for one in prompts) * (len(prompts) + dropped)
            unscored, outages = sum(len(one.unscored) for one in prompts), sum(one.outages for one in prompts)
            place = f"{each.folder}, step {each.step}, {name}"
            if outages > MAX_OUTAGES * whole:
                is_comparable = False
                self._outages.append(
                    f"{place}: outages left {outages} of {whole} {mode} responses unscored, too many to compare."
                )
            elif unscored:
                self._warnings.append(f"{place}: {unscored} of {whole} {mode} responses are unscored, and so wrong.")
            if dropped:
                self._warnings.append(f"{place}: {dropped} of {len(prompts) + dropped} prompts were dropped.")
        return is_comparable

    def _match_prompts(self, sets: _Sets, mode: str, title: str) -> list[list[_PromptScores]]:
        """Return the prompts that all evaluations have, each as a list of its scores in every evaluation."""
        anchor, *others = sets
        pairings = [
            {pair[0].row: pair for pair in self._pair_prompts(anchor, other, sets, mode, title)} for other in others
        ]
        return [
            [prompt, *(pairs[row][1] for pairs in pairings)]
            for row, (prompt, _) in pairings[0].items()
            if all(row in pairs for pairs in pairings)
        ]

    def _pair_prompts(self, first: _Evaluation, second: _Evaluation, sets: _Sets, mode: str, title: str) -> list[_Pair]:
        """Pair the prompts of two sets: by row number if the sets have identical rows, or else by their text."""
        ours, theirs = first.sets[sets[first]][mode], second.sets[sets[second]][mode]
        fingerprint = first.results.get(sets[first], {}).get("fingerprint")
        if fingerprint and fingerprint == second.results.get(sets[second], {}).get("fingerprint"):
            return list(_pair_by_row(ours, theirs, len(ours) + first.dropped_prompts(sets[first])))
        pairs = list(_pair_by_text(ours.values(), theirs.values()))
        if self._has_seeds:
            title += f" in {first.folder} and {second.folder}"
        if not len(pairs) == len(ours) == len(theirs):
            self._warnings.append(
                f"{title}: {len(pairs)} prompts are shared, of {len(ours)} and {len(theirs)}. The others are left out."
            )
        if changed := sum(one.reference != other.reference for one, other in pairs):
            self._warnings.append(f"{title}: the reference differs for {changed} of the shared prompts.")
        return pairs


def _example(change: _Change, metric: str) -> dict[str, Any]:
    """Return a prompt whose score fell, with a best response from the first group and a worst from the second.

    The second response is None if the prompt was dropped there.
    """
    first, second = max(change.first, key=attrgetter("value")), min(change.second, key=attrgetter("value"))
    _, best = max(first.prompt.values(metric))  # it has a scored response, or it could not have fallen
    before = first.evaluation.response_at(best)
    worst_first = [*second.prompt.unscored, *(offset for _, offset in sorted(second.prompt.values(metric)))]
    after = second.evaluation.response_at(worst_first[0]) if worst_first else None
    return {
        "prompt": (after or before).prompt,
        "first": {"row": first.prompt.row, "value": change.means[0], "response": before.response},
        "second": {"row": second.prompt.row, "value": change.means[1], "response": after.response if after else None},
    }
