"""Which samples a step keeps, what reward each has, and which are in the loss."""

from collections.abc import Sequence

from rlhf.algorithms.normalize import is_flat
from rlhf.algorithms.trajectory import Trajectory
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.types import Sample, by_group

_MASK_COUNTS = ("num_unscored", "num_empty", "num_mask_sample_filtered", "num_overlong_filtered")


def needs_another_round(samples: Sequence[Sample], rounds: int, wanted_groups: int, config: AlgorithmConfig) -> bool:
    """Whether dynamic sampling generates more for a step that has these samples from so many rounds."""
    if not config.dynamic_sampling or rounds >= config.dynamic_sampling_max_rounds:
        return False
    return len(_informative_groups(samples)) < wanted_groups


def sample_dynamically(samples: Sequence[Sample], wanted_groups: int) -> tuple[list[Sample], dict[str, float]]:
    groups = _informative_groups(samples)
    metrics: dict[str, float] = {
        "dynamic_sampling/dropped_groups": len(by_group(samples)) - len(groups),
        "dynamic_sampling/kept_groups": len(groups[:wanted_groups]),
        "dynamic_sampling/surplus_groups": len(groups[wanted_groups:]),
    }
    return [sample for group in groups[:wanted_groups] for sample in group], metrics


def shaped_reward(sample: Sample, config: AlgorithmConfig, max_new_tokens: int) -> float | None:
    """DAPO's overlong penalty, which grows linearly over the last `overlong_buffer` tokens of the budget."""
    if sample.reward is None or not config.overlong_buffer:
        return sample.reward
    excess = (sample.length - (max_new_tokens - config.overlong_buffer)) / config.overlong_buffer
    return sample.reward - config.overlong_penalty * min(max(excess, 0.0), 1.0)


def apply_masks(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """Clears `in_loss`, and counts each sample under its first cause. A masked reward stays in the baseline."""
    counts: dict[str, float] = dict.fromkeys(_MASK_COUNTS, 0)
    for trajectory in trajectories:
        sample = trajectory.sample
        overlong = config.overlong_filtering and sample.truncated
        causes = (trajectory.reward is None, trajectory.length == 0, sample.mask_sample, overlong)
        if any(causes):
            trajectory.in_loss = False
            counts[_MASK_COUNTS[causes.index(True)]] += 1
    return counts


def _informative_groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Groups whose raw rewards differ."""
    return [group for group in by_group(samples) if not is_flat([s.reward for s in group if s.reward is not None])]
