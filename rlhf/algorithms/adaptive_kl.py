"""Steers the KL coefficient towards `kl_target` (Ziegler et al. 2019, section 2.2)."""

import math
from collections.abc import Sequence

from rlhf.algorithms.trajectory import Trajectory, in_chunks, joined
from rlhf.config.algorithm import AlgorithmConfig

MAX_ERROR = 0.2


def adapt_kl_coef(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> tuple[float, dict[str, float]]:
    """The next step's coefficient, and this step's metrics, from its in-loss samples and the coefficient it used."""
    assert config.kl_target
    metrics = {"kl_coef": config.kl_coef}
    gaps = (joined(t.old for t in chunk) - joined(t.reference for t in chunk) for chunk in in_chunks(trajectories))
    total = sum(gap.sum().item() for gap in gaps)
    if not trajectories or not math.isfinite(total):
        return config.kl_coef, metrics
    kl = total / len(trajectories)
    error = min(max(kl / config.kl_target - 1, -MAX_ERROR), MAX_ERROR)
    adapted = config.kl_coef * (1 + error * min(len(trajectories) / config.kl_horizon, 1))
    return adapted if math.isfinite(adapted) else config.kl_coef, metrics | {"kl_per_sample": kl}
