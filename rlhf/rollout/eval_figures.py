"""The figures of a held-out set in one mode."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rlhf.rollout.intervals import mean_interval, wilson_interval
from rlhf.samples import Sample, Vote, by_group


class Tally:
    """Keeps a few numbers for each prompt, and no sample.

    A sample is right if its reward is above 0. Each prompt counts once, with the samples that were scored.
    """

    def __init__(self) -> None:
        self._counts: list[tuple[int, int]] = []  # scored, and right
        self._rewards: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._majorities: list[float] = []
        self._totals: Counter[str] = Counter()
        self._least, self._greatest, self._group_size = math.inf, -math.inf, 0

    def add(self, group: Sequence[Sample]) -> None:
        """All the samples of one prompt."""
        self._group_size = max(self._group_size, len(group))
        if rewards := [sample.reward for sample in group if sample.reward is not None]:
            self._counts.append((len(rewards), sum(reward > 0 for reward in rewards)))
            self._rewards["reward"].append(fmean(rewards))
            self._least, self._greatest = min(self._least, *rewards), max(self._greatest, *rewards)
        for name in dict.fromkeys(name for sample in group for name in sample.rewards):
            if values := [value for sample in group if (value := sample.rewards.get(name)) is not None]:
                self._rewards[f"reward/{name}"].append(fmean(values))
        if votes := [sample.vote for sample in group if sample.vote and sample.reward is not None]:
            self._majorities.append(majority_score(votes))
        self._totals.update(
            samples=len(group),
            unscored=len(group) - len(rewards),
            truncated=sum(sample.truncated for sample in group),
            tokens=sum(sample.length for sample in group),
        )

    def figures(self) -> dict[str, Any]:
        counts, totals = self._counts, self._totals
        figures: dict[str, Any] = {}
        if counts:
            accuracy = fmean(right / total for total, right in counts)
            figures = {"accuracy": accuracy, "interval": wilson_interval(accuracy, len(counts))}
            most = max(total for total, _ in counts)
            for k in sorted({most, *(2**power for power in range(most.bit_length()))}) if most > 1 else ():
                figures[f"pass@{k}"] = fmean(pass_at_k(total, right, k) for total, right in counts if total >= k)
            if self._majorities and self._group_size > 1:
                figures[f"maj@{self._group_size}"] = fmean(self._majorities)
            figures |= {"reward_min": self._least, "reward_max": self._greatest}
        figures |= {name: fmean(values) for name, values in self._rewards.items()}
        if intervals := {name: found for name, values in self._rewards.items() if (found := mean_interval(values))}:
            figures["intervals"] = intervals
        return figures | {
            "truncated_fraction": totals["truncated"] / totals["samples"],
            "response_len": totals["tokens"] / totals["samples"],
            "samples": totals["samples"],
            "unscored": totals["unscored"],
        }


def summarize(samples: Sequence[Sample]) -> dict[str, Any]:
    tally = Tally()
    for group in by_group(samples):
        tally.add(group)
    return tally.figures()


def pass_at_k(total: int, right: int, k: int) -> float:
    """The unbiased estimate: the chance that k of the `total` samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(total - right, k) / math.comb(total, k)


def majority_score(votes: Sequence[Vote]) -> float:
    """How right the commonest answer is. A tie is the mean of the tied, and a response with no answer has no say."""
    cast = [vote for vote in votes if vote.answer]
    counts = Counter(vote.answer for vote in cast)
    most = max(counts.values(), default=0)
    return fmean(vote.is_right for vote in cast if counts[vote.answer] == most) if cast else 0.0
