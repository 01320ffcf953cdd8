"""The figures of a held-out set. Their denominator is the whole set: what is unscored or dropped counts as wrong."""

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rlhf.evaluation.intervals import mean_interval, wilson_interval
from rlhf.types import Sample, Vote

MODES = ("greedy", "sampled")
MAX_OUTAGES = 0.05  # of a set's responses. With more, a figure measures the services and not the model.
MAX_MISSING = 0.5  # of a set, failed or dropped for any cause


def is_scored(sample: Sample) -> bool:
    return sample.reward is not None and sample.failure is None


class _MeanReward:
    """One reward's mean over prompts. An unscored response gets a floor, which is known only at the end."""

    def __init__(self) -> None:
        self._scored = array("d")  # for each prompt: what its scored responses add to its mean
        self._unscored = array("d")  # for each prompt: the share of its responses that are unscored
        self._levels: set[float] = set()  # up to three of the values, to recognise a right-or-wrong reward
        self.least, self.greatest = math.inf, -math.inf

    def add(self, values: Sequence[float], unscored: int) -> None:
        """Count one prompt: the values of its scored responses, and how many others it has."""
        total = len(values) + unscored
        self._scored.append(math.fsum(values) / total)
        self._unscored.append(unscored / total)

    def observe(self, value: float) -> None:
        """Note a value that the reward gave, also to a response that failed."""
        self.least, self.greatest = min(self.least, value), max(self.greatest, value)
        if len(self._levels) < 3:
            self._levels.add(value)

    @property
    def has_values(self) -> bool:
        return bool(self._levels)

    @property
    def unscored_share(self) -> float:
        return fmean(self._unscored)

    def estimate(self, floor: float) -> tuple[float, tuple[float, float] | None]:
        """Return the mean and its interval, with each unscored response at `floor`."""
        means = [scored + floor * share for scored, share in zip(self._scored, self._unscored, strict=True)]
        mean = fmean(means)
        for wrong in (0, -1):
            # Student's interval has no width when every answer is wrong, or every one is right.
            if self._levels <= {wrong, 1} and (floor == wrong or not self.unscored_share):
                low, high = wilson_interval((mean - wrong) / (1 - wrong), len(means))
                return mean, (wrong + low * (1 - wrong), wrong + high * (1 - wrong))
        return mean, None if math.isclose(min(means), max(means)) else mean_interval(means)


class Tally:
    """The responses to a set in one mode. It keeps a few numbers for each prompt, and no sample."""

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._right: list[int] = []  # how many of each prompt's responses
        self._majorities: list[float] = []
        self._has_votes = False
        self._totals: Counter[str] = Counter()
        self.rewards: dict[str, _MeanReward] = {}  # by the figure's name

    def add(self, group: Sequence[Sample], rewards: Collection[str]) -> None:
        """Count a prompt's samples; a dropped prompt has none. `rewards` names the rewards that apply to it."""
        scored = list(filter(is_scored, group))
        unscored = self._group_size - len(scored)
        self._right.append(sum(bool(sample.correct) for sample in scored))
        given = {sample: _rewards_by_figure(sample) for sample in group}
        names = ["reward", *(name for each in given.values() for name in each), *(f"reward/{one}" for one in rewards)]
        for name in dict.fromkeys(names):
            values = {sample: each[name] for sample, each in given.items() if name in each}
            counted = [values[sample] for sample in scored if sample in values]
            if counted or unscored:
                mean = self.rewards.setdefault(name, _MeanReward())
                mean.add(counted, unscored)
                for value in values.values():
                    mean.observe(value)
        votes = [sample.vote for sample in scored if sample.vote]
        if votes or not scored:
            self._majorities.append(majority_score(votes, unscored))
            self._has_votes |= bool(votes)
        self._totals.update(
            samples=len(group),
            unscored=len(group) - len(scored),
            failed=sum(sample.failure == "response" for sample in group),
            truncated=sum(sample.truncated for sample in group),
            tokens=sum(sample.length for sample in group),
        )

    def counts(self) -> dict[str, Any]:
        """Return the figures that need no reward."""
        totals = self._totals
        return {
            "truncated_fraction": totals["truncated"] / totals["samples"],
            "response_len": totals["tokens"] / totals["samples"],
            "samples": totals["samples"],
            "unscored": totals["unscored"],
            "failed": totals["failed"],
            "outages": totals["unscored"] - totals["failed"],
        }

    def figures(self, floors: Mapping[str, float]) -> dict[str, Any]:
        """Return all figures. `floors` has an unscored response's value, for each reward that scored any."""
        size, counts = self._group_size, self.counts()
        if counts["outages"] > MAX_OUTAGES * size * len(self._right):
            return counts
        accuracy = fmean(self._right) / size
        figures: dict[str, Any] = {"accuracy": accuracy, "interval": wilson_interval(accuracy, len(self._right))}
        if size > 1:
            for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
                figures[f"pass@{k}"] = fmean(pass_at_k(size, right, k) for right in self._right)
            if self._has_votes:
                figures[f"maj@{size}"] = fmean(self._majorities)
        if (total := self.rewards["reward"]).has_values:
            figures |= {"reward_min": total.least, "reward_max": total.greatest}
        for name, floor in floors.items():
            if mean := self.rewards.get(name):
                figures[name], interval = mean.estimate(floor)
                if interval:
                    figures.setdefault("intervals", {})[name] = interval
                if floor or mean.unscored_share:
                    figures.setdefault("unscored_as", {})[name] = {"value": floor, "share": mean.unscored_share}
        return figures | counts


def _rewards_by_figure(sample: Sample) -> dict[str, float]:
    values = {"reward": sample.reward} | {f"reward/{name}": value for name, value in sample.rewards.items()}
    return {name: value for name, value in values.items() if value is not None}


def lowered_floors(floors: Mapping[str, float], tallies: Iterable[Tally]) -> dict[str, float]:
    """Return what an unscored response counts as in each mean reward: 0, or the least value so far if that is lower."""
    lowered = dict(floors)
    for tally in tallies:
        for name, mean in tally.rewards.items():
            if mean.has_values:
                lowered[name] = min(lowered.get(name, 0.0), mean.least)
    return lowered


def why_no_headline(result: Mapping[str, Any]) -> str | None:
    """Say why too little of a set was scored to rank a model by it, or return None."""
    unit = "rows" if "rows" in result else "prompts"
    dropped = result.get(f"dropped_{unit}", 0)
    whole = result.get(unit, 0) + dropped
    if dropped > MAX_MISSING * whole:
        return f"{dropped} of {whole} {unit} were dropped, which is over half"
    for mode in MODES:
        figures = result.get(mode, {})
        if not (whole and figures.get("unscored")):
            continue
        size = figures["samples"] // result["prompts"]
        outages = figures.get("outages", figures["unscored"])  # older releases did not record the cause
        if outages > MAX_OUTAGES * size * whole:
            return f"outages left {outages} of {size * whole} {mode} responses unscored, which is over 5%"
        if (missing := figures.get("failed", 0) + outages + size * dropped) > MAX_MISSING * size * whole:
            fate = "failed or were dropped" if dropped else "failed"
            return f"{missing} of {size * whole} {mode} responses {fate}, which is over half"
    return None


def pass_at_k(total: int, right: int, k: int) -> float:
    """The unbiased estimate: the chance that k of the `total` samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(total - right, k) / math.comb(total, k)


def majority_score(votes: Sequence[Vote], unscored: int = 0) -> float:
    """Score the commonest answer. A tie is the mean of the tied, and a response with no answer has no say.

    Unscored responses vote for the commonest wrong answer, so that a failure never wins a vote for the right one.
    """
    cast = [vote for vote in votes if vote.answer]
    wrong = Counter(vote.answer for vote in cast if not vote.is_right)
    cast += [Vote(max(wrong, key=wrong.__getitem__, default=""), False)] * unscored
    counts = Counter(vote.answer for vote in cast)
    most = max(counts.values(), default=0)
    return fmean(vote.is_right for vote in cast if counts[vote.answer] == most) if cast else 0.0
