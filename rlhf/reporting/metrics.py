"""Metrics of everything that a step generated, from raw rewards. A mean over nothing is left out."""

from collections.abc import Sequence
from statistics import fmean

from rlhf.algorithms.normalize import is_flat
from rlhf.types import Sample, by_group


def sample_metrics(step: int, samples: Sequence[Sample], has_rewards: bool) -> dict[str, float]:
    scored = [sample for sample in samples if sample.reward is not None and has_rewards]
    judged = [sample for sample in samples if (sample.reward is not None or sample.correct is False) and has_rewards]
    groups = [[s.reward for s in group if s.reward is not None] for group in by_group(samples) if len(group) > 1]
    staleness = [step - 1 - sample.weights_version for sample in samples if sample.weights_version is not None]
    populations: dict[str, Sequence[float]] = {
        "reward/mean": [sample.reward or 0.0 for sample in scored],
        "accuracy": [sample.is_right for sample in judged],
        "response_len/mean": [sample.length for sample in samples],
        "response_len/Correct/mean": [sample.length for sample in scored if sample.is_right],
        "response_len/Incorrect/mean": [sample.length for sample in scored if not sample.is_right],
        "truncated_fraction": [sample.truncated for sample in samples],
        "flat_group_fraction": [is_flat(rewards) for rewards in groups if rewards and has_rewards],
        "staleness/mean": staleness,
    }
    metrics = {name: fmean(values) for name, values in populations.items() if values}
    metrics["tokens/response"] = sum(sample.length for sample in samples)
    metrics["num_response_failures"] = sum(sample.failure == "response" for sample in samples)
    return metrics | _episode_metrics(samples) | ({"staleness/max": max(staleness)} if staleness else {})


def _episode_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if dialogues := [sample.sequences for sample in samples if sample.messages]:
        turns = [sum(len(part.turns) for part in parts) for parts in dialogues]
        metrics |= {"turns/mean": fmean(turns), "turns/max": max(turns), "sequences/mean": fmean(map(len, dialogues))}
    if activities := [sample.activity for sample in samples if sample.activity]:
        calls, errors = sum(each.tool_calls for each in activities), sum(each.tool_errors for each in activities)
        waits = [each.waited for each in activities]
        metrics |= {"tools/calls": calls, "tools/errors": errors} | (
            {"tools/error_rate": errors / calls} if calls else {}
        )
        metrics |= {"time/environment_wait/mean": fmean(waits), "time/environment_wait/max": max(waits)}
        metrics["environment/failures"] = sum("environment" in sample.details for sample in samples)
    return metrics
