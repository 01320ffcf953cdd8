"""The loss reducer. It fixes every token's weight before the batch is split, so no split can change the gradient."""

from collections.abc import Sequence

from rlhf.algorithms.trajectory import Trajectory, in_loss
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.registry import Reduction
from rlhf.types import by_group


def cut_into_updates(trajectories: Sequence[Trajectory], config: AlgorithmConfig, count: int) -> list[list[Trajectory]]:
    """The in-loss samples of each update, weighted. Groups stay whole and in order; early updates get any extra."""
    assert config.reduction
    groups = by_group(trajectories)
    size, extra = divmod(len(groups), count)
    updates = []
    for index in range(count):
        start = index * size + min(index, extra)
        update = in_loss(t for group in groups[start : start + size + (index < extra)] for t in group)
        weights = token_weights([t.length for t in update], config.reduction, config.token_budget)
        for trajectory, weight in zip(update, weights, strict=True):
            trajectory.weight = weight
        updates.append(update)
    return updates


def token_weights(lengths: Sequence[int], reduction: Reduction, token_budget: int | None) -> list[float]:
    """For each sample of one update, the weight of each of its tokens."""
    samples, tokens = len(lengths), sum(lengths)
    match reduction:
        case "sequence_mean":
            return [1 / (samples * length) for length in lengths]
        case "token_mean":
            return [1 / tokens for _ in lengths]
        case "token_budget":
            assert token_budget
            return [1 / (samples * token_budget) for _ in lengths]
