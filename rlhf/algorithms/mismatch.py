"""The gap between the sampler's and the trainer's logprobs: its correction, its mask and its metrics."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlhf.algorithms.trajectory import Trajectory, in_chunks, in_loss, joined
from rlhf.config.algorithm import AlgorithmConfig


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def correction(sampler_ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    """The weight of each token's policy term, from q = exp(old − sampler)."""
    match config.sampler_correction:
        case "tis":
            return sampler_ratio.clamp(config.sampler_clip_low, config.sampler_clip_high)
        case "icepop":
            return torch.where(_within_bounds(sampler_ratio, config), sampler_ratio, 0.0)
        case _:
            return torch.ones_like(sampler_ratio)


def sequence_error(trajectory: Trajectory) -> float | None:
    sampler_logprobs = trajectory.sampler_logprobs
    if sampler_logprobs is None or trajectory.old is None:
        return None
    return (trajectory.old.double() - sampler_logprobs).abs_().exp_().mean().item()


def mask_by_sequence_error(trajectories: Sequence[Trajectory], threshold: float) -> None:
    for trajectory in trajectories:
        error = sequence_error(trajectory)
        if error is not None and not error <= threshold:  # NaN goes too
            trajectory.in_loss = False


def mismatch_metrics(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """`trajectories` are those that were in the loss before `mask_by_sequence_error`."""
    errors = {t: error for t in trajectories if (error := sequence_error(t)) is not None}
    survivors, masked = in_loss(errors), [t for t in errors if not t.in_loss]
    correct = sum(t.sample.is_right for t in masked)
    metrics = {"num_masked_seqs_by_logprob_error": len(masked), "masked_correct_pct": correct / max(len(masked), 1)}
    for suffix, members in (("", list(errors)), ("_after_mask", survivors)):
        if numbers := [errors[t] for t in members if not math.isnan(errors[t])]:
            metrics[f"max_seq_mult_prob_error{suffix}"] = max(numbers)
            metrics[f"mean_seq_mult_prob_error{suffix}"] = fmean(numbers)
            metrics[f"min_seq_mult_prob_error{suffix}"] = min(numbers)
    if survivors:
        tokens = sum(t.length for t in survivors)
        sums = torch.stack([_token_sums(chunk, config) for chunk in in_chunks(survivors)]).sum(0)
        metrics["token_mult_prob_error"] = sum(errors[t] * t.length for t in survivors) / tokens
        names = ("gen_kl_error", "sampling_importance_ratio", "is_oob_ratio")
        metrics |= zip(names, (sums / tokens).tolist(), strict=True)
    return metrics


def _token_sums(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    gaps = joined(t.old for t in trajectories).double() - joined(t.sampler_logprobs for t in trajectories)
    ratio = bounded_exp(gaps)
    outside = len(ratio) - _within_bounds(ratio, config).count_nonzero()
    return torch.stack([(ratio - 1 - ratio.log()).sum(), correction(ratio, config).sum(), outside.double()])


def _within_bounds(sampler_ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    return (sampler_ratio >= config.sampler_clip_low) & (sampler_ratio <= config.sampler_clip_high)
