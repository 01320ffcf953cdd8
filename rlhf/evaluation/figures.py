"""The statistics of held-out evaluation: a set's figures, their intervals, and the headline that ranks evaluations.

A figure's denominator is the whole set: a response that is unscored, or a prompt that is dropped, counts as wrong. In a
mean reward it counts as the *floor*, which is 0, or the lowest reward seen if that is negative.

A *result* is the dict of one set in `eval.jsonl`. For RL it has one dict of figures for each mode, greedy and sampled.
"""

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any, Protocol

from rlhf.runs.logs import EvaluationRow
from rlhf.types import Sample, Vote

MODES = ("greedy", "sampled")
MAX_OUTAGES = 0.05  # the share of a set's responses above which a figure measures the services and not the model
MAX_MISSING = 0.5  # the share of a set that may fail or be dropped, for any cause

Interval = tuple[float, float]
Results = dict[str, dict[str, Any]]  # an evaluation's result for each set, by the set's name

_NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)
# For 1 to 5 degrees of freedom, where Fisher's expansion is too coarse.
_STUDENT_QUANTILES = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)


# The figures of one set


def is_scored(sample: Sample) -> bool:
    """Return whether a sample has a reward and did not fail."""
    return sample.reward is not None and sample.failure is None


class _MeanReward:
    """The running mean of one reward over prompts. What an unscored response counts as is passed to `estimate`."""

    def __init__(self) -> None:
        self._scored = array("d")  # for each prompt: what its scored responses add to its mean
        self._unscored = array("d")  # for each prompt: the share of its responses that are unscored
        self._levels: set[float] = set()  # up to three distinct values, enough to recognise a right-or-wrong reward
        self.least, self.greatest = math.inf, -math.inf

    def add(self, values: Sequence[float], unscored: int) -> None:
        """Count one prompt, given the values of its scored responses and the number of its unscored ones."""
        total = len(values) + unscored
        self._scored.append(math.fsum(values) / total)
        self._unscored.append(unscored / total)

    def observe(self, value: float) -> None:
        """Widen the reward's known range to include `value`, without counting it in the mean."""
        self.least, self.greatest = min(self.least, value), max(self.greatest, value)
        if len(self._levels) < 3:
            self._levels.add(value)

    @property
    def has_values(self) -> bool:
        return bool(self._levels)

    @property
    def unscored_share(self) -> float:
        return fmean(self._unscored)

    def estimate(self, floor: float) -> tuple[float, Interval | None]:
        """Return the mean and its 95% interval, counting each unscored response as `floor`.

        The interval is None if the reward is not right-or-wrong and all prompts have the same mean.
        """
        means = [scored + floor * share for scored, share in zip(self._scored, self._unscored, strict=True)]
        mean = fmean(means)
        for wrong in (0, -1):
            # A right-or-wrong reward gets Wilson's interval, as Student's has no width when all answers are alike.
            if self._levels <= {wrong, 1} and (floor == wrong or not self.unscored_share):
                low, high = wilson_interval((mean - wrong) / (1 - wrong), len(means))
                return mean, (wrong + low * (1 - wrong), wrong + high * (1 - wrong))
        if math.isclose(min(means), max(means)):
            return mean, None
        return mean, mean_interval(means)


class ScoreAccumulator:
    """The running scores of one held-out set in one mode, greedy or sampled, from which its figures are computed.

    It keeps a few numbers for each prompt, and no sample.
    """

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._right: list[int] = []  # for each prompt: how many of its responses are right
        self._majorities: list[float] = []
        self._has_votes = False
        self._totals: Counter[str] = Counter()
        self.rewards: dict[str, _MeanReward] = {}  # by the figure's name: "reward" or "reward/NAME"

    def add(self, group: Sequence[Sample], rewards: Collection[str]) -> None:
        """Count one prompt's samples, or none for a dropped prompt. `rewards` names the rewards that apply to it."""
        scored = list(filter(is_scored, group))
        unscored = self._group_size - len(scored)
        self._right.append(sum(bool(sample.correct) for sample in scored))
        given = {sample: rewards_by_figure(sample.reward, sample.rewards) for sample in group}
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
        """Return the figures that need no reward: response length, truncation, and counts of samples and failures."""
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
        """Return accuracy, pass@k, maj@k, mean rewards and counts; only the counts if outages hit over 5% of the set.

        An outage is a failure to score that the response did not cause. `floors` gives, for each mean reward, the value
        that an unscored response counts as.
        """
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


def rewards_by_figure(total: float | None, named: Mapping[str, float | None]) -> dict[str, float]:
    """Return a response's total reward as "reward" and each named one as "reward/NAME", leaving out any None."""
    values = {"reward": total} | {f"reward/{name}": value for name, value in named.items()}
    return {name: value for name, value in values.items() if value is not None}


def lowered_floors(floors: Mapping[str, float], accumulators: Iterable[ScoreAccumulator]) -> dict[str, float]:
    """Return the value that an unscored response counts as in each mean reward: the lowest seen so far, at most 0.

    `floors` is what this returned for the earlier evaluations.
    """
    lowered = dict(floors)
    for accumulator in accumulators:
        for name, mean in accumulator.rewards.items():
            if mean.has_values:
                lowered[name] = min(lowered.get(name, 0.0), mean.least)
    return lowered


def pass_at_k(total: int, right: int, k: int) -> float:
    """Return the probability that k of `total` samples, drawn without replacement, include one of the `right` ones."""
    return 1 - math.comb(total - right, k) / math.comb(total, k)


def majority_score(votes: Sequence[Vote], unscored: int = 0) -> float:
    """Return 1 if the most common answer is right and 0 if not. A tie gives the mean of the tied answers.

    A response with no answer does not vote. The `unscored` responses vote for the most common wrong answer, so that a
    failure never helps the right one to win.
    """
    cast = [vote for vote in votes if vote.answer]
    wrong = Counter(vote.answer for vote in cast if not vote.is_right)
    cast += [Vote(max(wrong, key=wrong.__getitem__, default=""), False)] * unscored
    if not cast:
        return 0.0
    counts = Counter(vote.answer for vote in cast)
    most = max(counts.values())
    return fmean(vote.is_right for vote in cast if counts[vote.answer] == most)


def as_metrics(results: Results) -> dict[str, float]:
    """Flatten an evaluation's results into metrics named `eval/SET/MODE/FIGURE`, or `eval/SET/FIGURE` if offline."""
    figures = {name: result for name, result in results.items() if is_offline(result)}
    for mode in MODES:
        figures |= {f"{name}/{mode}": result[mode] for name, result in results.items() if mode in result}
    return {
        f"eval/{name}/{key}": value
        for name, result in figures.items()
        for key, value in result.items()
        if isinstance(value, int | float) and key != "samples"
    }


# Intervals. They count prompts and not samples, since a prompt's samples are far from independent.


def wilson_interval(share: float, prompts: int) -> Interval:
    """Return Wilson's 95% confidence interval for a proportion `share` that was measured on `prompts` prompts."""
    weight = _NORMAL_QUANTILE**2 / prompts
    centre, radius = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight))


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's 95% confidence interval for the mean of `values`, or None if there are fewer than two."""
    if (count := len(values)) < 2:
        return None
    mean = fmean(values)
    error = math.hypot(*(value - mean for value in values)) / math.sqrt(count * (count - 1))
    radius = student_quantile(count - 1) * error
    return mean - radius, mean + radius


def student_quantile(freedom: int) -> float:
    """Return the 97.5% quantile of Student's t with `freedom` degrees of freedom, by Fisher's expansion."""
    if freedom <= len(_STUDENT_QUANTILES):
        return _STUDENT_QUANTILES[freedom - 1]
    z = _NORMAL_QUANTILE
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def interval_of(figures: dict[str, Any], metric: str) -> Sequence[float] | None:
    """Return the 95% interval of `metric` that is stored in a mode's figures, or None if there is none."""
    return figures.get("interval") if metric == "accuracy" else figures.get("intervals", {}).get(metric)


# The headline: the one number by which a run's evaluations are ranked


class Fingerprinted(Protocol):
    """A record that holds the fingerprint of an evaluation's held-out rows, settings and rewards."""

    @property
    def fingerprint(self) -> str | None: ...


def are_comparable(first: Fingerprinted, second: Fingerprinted) -> bool:
    """Return whether two evaluations used the same held-out rows, settings and rewards.

    Those of older releases have no fingerprint, and match only each other.
    """
    return first.fingerprint == second.fingerprint


def is_offline(result: Mapping[str, Any]) -> bool:
    """Return whether a set's result is from SFT, a reward model or DPO. Such a result holds its figures directly."""
    return "rows" in result


def choose_metric(asked: str | None, evaluations: Iterable[Results]) -> str:
    """Return the metric to rank by: `asked` if given, "accuracy" if all rewards were right-or-wrong, or else "reward".

    Right-or-wrong means that all are 1 or 0, or all are 1 or -1.
    """
    if asked:
        return asked
    results = [result for sets in evaluations for result in sets.values()]
    scored = [result[mode] for result in results for mode in MODES if "reward" in result.get(mode, {})]
    is_binary = any(all(_has_binary_rewards(figures, wrong) for figures in scored) for wrong in (0, -1))
    return "accuracy" if is_binary else "reward"


def _has_binary_rewards(figures: dict[str, Any], wrong: float) -> bool:
    """Return whether the minimum, maximum, mean and accuracy in `figures` imply that every reward was 1 or `wrong`."""
    extremes = (figures.get(key, wrong) for key in ("reward_min", "reward_max"))  # older releases wrote neither
    if not all(math.isclose(extreme, 1) or math.isclose(extreme, wrong) for extreme in extremes):
        return False
    # A reward between the two would move the mean away from the one that the accuracy implies.
    implied = figures["accuracy"] + wrong * (1 - figures["accuracy"])
    return math.isclose(_with_floor(figures, "reward", wrong), implied, abs_tol=1e-9)


def metric_of(rows: Sequence[EvaluationRow]) -> str:
    """Return the name of the metric by which the last of `rows` ranks evaluations, or "accuracy" if it names none."""
    named = rows[-1].metric if rows else None
    return named or "accuracy"


def headlines(rows: Sequence[EvaluationRow]) -> dict[int, float]:
    """Return one score by step for each evaluation with the newest one's rows and settings. Higher is better.

    The score is the run's metric, or minus the loss for an offline method, averaged over the sets that ever have it. A
    step is left out if one of those sets lacks it, or if too little of any set was scored.
    """
    metric = metric_of(rows)
    sets = {row.step: row.sets for row in rows if are_comparable(row, rows[-1])}
    values: dict[int, list[float | None]] = {step: [] for step in sets}
    for name in dict.fromkeys(name for each in sets.values() for name in each):
        series = _headline_series([each.get(name, {}) for each in sets.values()], metric)
        if any(value is not None for value in series):
            for step, value in zip(sets, series, strict=True):
                values[step].append(value)
    return {
        step: fmean(value for value in found if value is not None)
        for step, found in values.items()
        if found and None not in found and not any(map(why_no_headline, sets[step].values()))
    }


def _headline_series(results: Sequence[dict[str, Any]], metric: str) -> list[float | None]:
    """Return one set's score at each evaluation: the negated loss for an offline method, or else `metric`."""
    if any(map(is_offline, results)):
        return [-result["loss"] if "loss" in result else None for result in results]
    # Sampled responses are preferred, as they are less noisy than greedy ones.
    return with_common_floor([result.get("sampled", result.get("greedy", {})) for result in results], metric)


def why_no_headline(result: Mapping[str, Any]) -> str | None:
    """Return the reason why too little of a set was scored to rank a model by it, or None if enough was."""
    unit = "rows" if is_offline(result) else "prompts"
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


def with_common_floor(evaluations: Sequence[dict[str, Any]], metric: str) -> list[float | None]:
    """Return `metric` at each evaluation of one set and mode, counting unscored responses as one value in all of them.

    That value is the lowest that any of them used. Otherwise a model that has learned to crash where it once earned -1
    would show no -1, and gain by it. An evaluation that lacks `metric` gives None.
    """
    floor = min((_unscored_as(figures, metric)["value"] for figures in evaluations), default=0.0)
    return [_with_floor(figures, metric, floor) if metric in figures else None for figures in evaluations]


def _with_floor(figures: dict[str, Any], metric: str, floor: float) -> float:
    """Return the stored mean of `metric` as it would be if each unscored response counted as `floor`."""
    unscored = _unscored_as(figures, metric)
    return figures[metric] + unscored["share"] * (floor - unscored["value"])


def _unscored_as(figures: dict[str, Any], metric: str) -> dict[str, float]:
    return figures.get("unscored_as", {}).get(metric, {"value": 0.0, "share": 0.0})
