"""The grouped normalizer: a_i = (r_i − m) / (s + 1e-6), for any source of m and of s."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rlhf.config.registry import Statistic

EPSILON = 1e-6


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether they are all one value, up to the rounding of a sum such as 0.1 + 0.2.

    Terms that cancel leave an error of their own scale, not of the result's, hence the absolute tolerance.
    """
    return len(rewards) < 2 or math.isclose(min(rewards), max(rewards), rel_tol=1e-13, abs_tol=1e-12)


@dataclass(frozen=True)
class Moments:
    """Statistics of a population of rewards. The run's running statistics are one of these."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Σ (r − mean)²
    least: float | None = None
    greatest: float | None = None

    @property
    def flat(self) -> bool:
        return self.least is None or self.greatest is None or is_flat([self.least, self.greatest])

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / (self.count - 1))

    def including(self, rewards: Sequence[float]) -> "Moments":
        if not rewards:
            return self
        added, count = len(rewards), self.count + len(rewards)
        mean = math.fsum(rewards) / added
        shift = mean - self.mean
        squares = math.fsum((reward - mean) ** 2 for reward in rewards) + shift**2 * self.count * added / count
        extremes = [*rewards, *(bound for bound in (self.least, self.greatest) if bound is not None)]
        return Moments(count, self.mean + shift * (added / count), self.squares + squares, min(extremes), max(extremes))


def normalize(
    rewards: Sequence[float | None], groups: Sequence[Hashable], mean: Statistic, std: Statistic, running: Moments
) -> tuple[list[float], Moments]:
    """One value a reward, 0 for an unscored one, and the running statistics with this step in them."""
    scored: dict[Hashable, list[float]] = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            scored[group].append(reward)
    step_rewards = [reward for reward in rewards if reward is not None]
    group_moments = {group: Moments().including(members) for group, members in scored.items()}
    batch, running = Moments().including(step_rewards), running.including(step_rewards)

    def normalized(reward: float, group: Hashable) -> float:
        populations = {"group": group_moments[group], "batch": batch, "running": running, "none": None}
        centre, spread = populations[mean], populations[std]
        if (centre and centre.flat) or (spread and spread.flat):
            return 0.0
        return (reward - (centre.mean if centre else 0.0)) / (spread.std + EPSILON if spread else 1.0)

    pairs = zip(rewards, groups, strict=True)
    return [0.0 if reward is None else normalized(reward, group) for reward, group in pairs], running
