"""The advantage stages in order: normalize, estimate, whiten, penalize messages, clip."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from rlhf.algorithms.estimators import ESTIMATORS, gae
from rlhf.algorithms.normalize import Moments, is_flat, normalize
from rlhf.algorithms.trajectory import Trajectory, in_chunks, in_loss, joined
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.runtime.errors import InputError
from rlhf.types import Turn, by_group


def assign_advantages(
    trajectories: Sequence[Trajectory], config: AlgorithmConfig, running: Moments
) -> tuple[dict[str, float], Moments]:
    """Fills in the advantages of a whole step. Returns its metrics and the new running statistics."""
    assert config.norm_mean and config.norm_std
    rewards, groups = [t.reward for t in trajectories], [t.group for t in trajectories]
    normalized, running = normalize(rewards, groups, config.norm_mean, config.norm_std, running)
    for trajectory, reward in zip(trajectories, normalized, strict=True):
        trajectory.normalized_reward = reward
    estimate(trajectories, config)

    trained = in_loss(trajectories)
    metrics = _distillation_metrics(trained) if config.spec.needs_teacher and trained else {}
    if config.whiten_advantages:
        whiten(trained)
    metrics |= penalize_messages(trained, config)
    clip(trained, config)
    if trained:
        summary = _summarize(trained)
        metrics |= {
            "advantages/mean": summary.mean,
            "advantages/min": summary.least,
            "advantages/max": summary.greatest,
        }
    return metrics, running


def estimate(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> None:
    spec = config.spec
    estimator = spec.estimator if callable(spec.estimator) else ESTIMATORS[spec.estimator]
    for group in by_group(t for t in trajectories if t.reward is not None):
        for trajectory in in_loss(group):
            advantages = torch.as_tensor(estimator(trajectory, group, config), dtype=torch.float64)
            if advantages.shape not in ((), (trajectory.length,)):
                raise InputError(
                    f"algorithm.name={spec.name}: its estimator returned shape {tuple(advantages.shape)} for a sample "
                    f"of {trajectory.length} tokens; return one number, or one for each token"
                )
            trajectory.advantages = advantages.clone().expand(trajectory.length)
            if trajectory.values is not None:
                trajectory.value_targets = gae(trajectory, group, config) + trajectory.values


def whiten(trajectories: Sequence[Trajectory]) -> None:
    if not trajectories:
        return
    mean, least, greatest = _summarize(trajectories)
    std = math.sqrt(max(_squared_deviations(trajectories, mean) / sum(t.length for t in trajectories), 1e-8))
    flat = is_flat([least, greatest])
    for trajectory in trajectories:
        advantages = trajectory.advantages
        trajectory.advantages = torch.zeros_like(advantages) if flat else (advantages - mean) / std


def penalize_messages(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """Overwrites the advantage of each flagged turn. A turn with both flags gets the first penalty that is set."""
    invalid, malformed = config.invalid_tool_call_advantage, config.malformed_thinking_advantage
    if invalid is None and malformed is None:
        return {}
    messages = invalid_calls = malformed_turns = 0
    for trajectory in trajectories:
        messages += sum(max(len(segment.turns), 1) for segment in trajectory.segments)
        for turn, inside in _turns(trajectory):
            if turn.invalid_tool_call and invalid is not None:
                trajectory.advantages = trajectory.advantages.masked_fill(inside, invalid)
                invalid_calls += 1
            elif turn.malformed_thinking and malformed is not None:
                trajectory.advantages = trajectory.advantages.masked_fill(inside, malformed)
                malformed_turns += 1
    return {
        "num_assistant_messages": messages,
        "num_invalid_tool_calls": invalid_calls,
        "num_malformed_thinking": malformed_turns,
        "invalid_tool_call_rate": invalid_calls / max(messages, 1),
        "malformed_thinking_rate": malformed_turns / max(messages, 1),
    }


def _turns(trajectory: Trajectory) -> Iterator[tuple[Turn, torch.Tensor]]:
    """Each with a mask over the episode's sampled tokens."""
    places, before = torch.arange(trajectory.length), 0
    for segment in trajectory.segments:
        actions = segment.actions
        for turn in segment.turns:
            start, end = (before + actions.searchsorted([turn.start, turn.end])).tolist()
            yield turn, (places >= start) & (places < end)
        before += len(actions)


def clip(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> None:
    low, high = config.advantage_clip_low, config.advantage_clip_high
    if low is not None or high is not None:
        for trajectory in trajectories:
            trajectory.advantages = trajectory.advantages.clamp(low, high)


class _Summary(NamedTuple):
    mean: float
    least: float
    greatest: float


def _summarize(trajectories: Sequence[Trajectory]) -> _Summary:
    """Of the advantages of all their tokens."""
    chunks = (joined(t.advantages for t in chunk) for chunk in in_chunks(trajectories))
    sums, least, greatest = torch.stack([torch.stack([chunk.sum(), *chunk.aminmax()]) for chunk in chunks]).unbind(1)
    return _Summary(sums.sum().item() / sum(t.length for t in trajectories), least.min().item(), greatest.max().item())


def _squared_deviations(trajectories: Sequence[Trajectory], mean: float) -> float:
    return sum((joined(t.advantages for t in chunk) - mean).square().sum().item() for chunk in in_chunks(trajectories))


def _distillation_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    tokens, mean = sum(t.length for t in trajectories), _summarize(trajectories).mean
    gaps = (joined(t.teacher for t in chunk) - joined(t.old for t in chunk) for chunk in in_chunks(trajectories))
    return {
        "on_policy_distillation/teacher_student_logprob_gap_mean": sum(gap.sum().item() for gap in gaps) / tokens,
        "on_policy_distillation/adv_mean": mean,
        "on_policy_distillation/adv_std": math.sqrt(_squared_deviations(trajectories, mean) / max(tokens - 1, 1)),
    }
