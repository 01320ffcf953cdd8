"""`rlhf compare`: the paired difference between two evaluations of the same prompts. It imports no PyTorch."""

import hashlib
import json
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.config.stored import CONFIG
from rlhf.evaluation.figures import MAX_OUTAGES, MODES, mean_interval, rewards_by_figure
from rlhf.runs import logs
from rlhf.runs.logs import EVAL_SAMPLES, EvaluationRow, ResponseRow
from rlhf.runtime.errors import InputError


def compare(folders: Sequence[Path], steps: Sequence[int | None], metric: str | None, worst: int) -> dict[str, Any]:
    """Compare the evaluations in two folders prompt by prompt, and return what `rlhf compare --json` prints.

    Differences are the second minus the first. A step of None means the folder's latest. `worst` is how many of the
    prompts that fell most are listed.
    """
    try:
        return _Comparison(*map(_Evaluation, folders, steps)).result(metric, worst)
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

    def __init__(self, folder: Path, step: int | None) -> None:
        """Read the evaluation of `step`, or the latest if `step` is None."""
        self.folder, self._path = folder, folder / EVAL_SAMPLES
        _require_responses(folder)
        finished = _finished_evaluations(folder)
        steps = sorted({row.step for row in logs.read_responses(self._path)} if finished is None else finished)
        if not steps:
            raise InputError(f"{folder} holds no finished evaluation yet.")
        if step is not None and step not in steps:
            raise InputError(f"{folder} has no evaluation of step {step}. It has {', '.join(map(str, steps))}.")
        self.step = steps[-1] if step is None else step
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


# The differences


class _Change(NamedTuple):
    """One prompt's mean score in each of the two evaluations."""

    first: float
    second: float
    pair: _Pair

    @property
    def difference(self) -> float:
        return 0.0 if math.isclose(self.first, self.second, rel_tol=1e-12) else self.second - self.first


class _Comparison:
    """The comparison of two evaluations, with the warnings that come up while it is computed."""

    def __init__(self, first: _Evaluation, second: _Evaluation) -> None:
        self._first, self._second = self._both = first, second
        self._warnings: list[str] = []
        self._outages: list[str] = []  # a sentence for each set that has too many outages to be compared

    def result(self, metric: str | None, worst: int) -> dict[str, Any]:
        """Return the difference for each shared set and mode, with the warnings. Raise InputError if there is none."""
        first, second = self._both
        set_pairs = list(_pair_sets(first, second))
        if not set_pairs:
            raise InputError(
                f"{first.folder} ({', '.join(first.sets)}) and {second.folder} ({', '.join(second.sets)}) share no "
                "held-out prompt. Run `rlhf eval` on both models with the same data.eval and prompt template."
            )
        metric = self._choose_metric(metric)
        self._warnings += self._settings_warnings()
        for each, paired in zip(self._both, zip(*set_pairs, strict=True), strict=True):
            for name in each.sets:
                if name not in paired:
                    self._warnings.append(f"{name} of {each.folder} is left out: the other has none of its prompts.")
        found = [one for names in set_pairs for mode in MODES if (one := self._difference(names, mode, metric, worst))]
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

    def _choose_metric(self, asked: str | None) -> str:
        """Return the metric to compare: `asked`, or else a headline metric that suits both, or else "reward"."""
        for each in self._both:
            if not each.metrics:
                raise InputError(f"{each.folder} has no scored response at step {each.step}.")
        choices = [name for name in self._first.metrics if name in self._second.metrics]
        if asked:
            if asked not in choices:
                raise InputError(f"--metric {asked} is not a figure of both. Choose from {', '.join(choices)}.")
            return asked
        for name in (self._second.metric, self._first.metric):
            # Accuracy says little about a run whose rewards are graded.
            if name in choices and (name != "accuracy" or self._first.metric == self._second.metric):
                return name
        return "reward"

    def _settings_warnings(self) -> Iterator[str]:
        """Yield a warning for each setting or reward in which the two evaluations differ."""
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
        """Return the paired difference in `metric` between two sets in one mode, or None if they cannot be compared."""
        title = " / ".join(dict.fromkeys(names))
        has_mode = (mode in self._first.sets[names[0]], mode in self._second.sets[names[1]])
        if not all(has_mode):
            if any(has_mode):
                self._warnings.append(f"Only one has {mode} responses to {title}, so those are left out.")
            return None
        if not self._check_unscored(names, mode):
            return None
        pairs = self._pair_prompts(names, mode, title)
        floor = min(self._first.floors[names[0], metric], self._second.floors[names[1], metric])
        changes = [
            _Change(first.mean(metric, floor), second.mean(metric, floor), (first, second))
            for first, second in pairs
            if first.counts_for(metric) and second.counts_for(metric)
        ]
        if not any(prompt.values(metric) for change in changes for prompt in change.pair):
            return None
        if left_out := len(pairs) - len(changes):
            self._warnings.append(f"{title}, {mode}: {metric} does not apply to {left_out} prompts.")
        differences = [change.difference for change in changes]
        fallen = sorted((change for change in changes if change.difference < 0), key=lambda change: change.difference)
        return {
            "set": title,
            "mode": mode,
            "prompts": len(changes),
            "first": fmean(change.first for change in changes),
            "second": fmean(change.second for change in changes),
            "difference": fmean(differences),
            "interval": mean_interval(differences),
            "better": sum(difference > 0 for difference in differences),
            "worse": len(fallen),
            "worst": [self._example(change, metric) for change in fallen[:worst]],
        }

    def _check_unscored(self, names: tuple[str, str], mode: str) -> bool:
        """Warn of unscored responses and dropped prompts. Return False if a set has too many outages to compare."""
        is_comparable = True
        for each, name in zip(self._both, names, strict=True):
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

    def _pair_prompts(self, names: tuple[str, str], mode: str, title: str) -> list[_Pair]:
        """Pair the prompts of two sets: by row number if the sets have identical rows, or else by their text."""
        ours, theirs = self._first.sets[names[0]][mode], self._second.sets[names[1]][mode]
        fingerprint = self._first.results.get(names[0], {}).get("fingerprint")
        if fingerprint and fingerprint == self._second.results.get(names[1], {}).get("fingerprint"):
            return list(_pair_by_row(ours, theirs, len(ours) + self._first.dropped_prompts(names[0])))
        pairs = list(_pair_by_text(ours.values(), theirs.values()))
        if not len(pairs) == len(ours) == len(theirs):
            self._warnings.append(
                f"{title}: {len(pairs)} prompts are shared, of {len(ours)} and {len(theirs)}. The others are left out."
            )
        if changed := sum(one.reference != other.reference for one, other in pairs):
            self._warnings.append(f"{title}: the reference differs for {changed} of the shared prompts.")
        return pairs

    def _example(self, change: _Change, metric: str) -> dict[str, Any]:
        """Return a prompt whose score fell, with the first evaluation's best response and the second's worst.

        The second response is None if the prompt was dropped there.
        """
        first, second = change.pair
        _, best = max(first.values(metric))  # it has a scored response, or it could not have fallen
        before = self._first.response_at(best)
        worst_first = [*second.unscored, *(offset for _, offset in sorted(second.values(metric)))]
        after = self._second.response_at(worst_first[0]) if worst_first else None
        return {
            "prompt": (after or before).prompt,
            "first": {"row": first.row, "value": change.first, "response": before.response},
            "second": {"row": second.row, "value": change.second, "response": after.response if after else None},
        }
