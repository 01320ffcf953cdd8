"""The gap between the sampler's and the trainer's logprobs: the mask on it, and its metrics."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlhf.algorithms.losses import bounded_exp, sampler_correction, within_sampler_clip
from rlhf.algorithms.trajectory import Trajectory, concatenate, in_chunks, in_loss
from rlhf.config.algorithm import AlgorithmConfig


def sequence_error(trajectory: Trajectory) -> float | None:
    """Return the mean over a sample's tokens of exp|trainer's logprob − sampler's|, which is 1 if they agree.

    The trainer's are `old`, from before the step's first update. Returns None if either is missing.
    """
    sampler_logprobs = trajectory.sampler_logprobs
    if sampler_logprobs is None or trajectory.old is None:
        return None
    return (trajectory.old.double() - sampler_logprobs).abs_().exp_().mean().item()


def mask_by_sequence_error(trajectories: Sequence[Trajectory], threshold: float) -> None:
    """Set `in_loss=False` where the mean of exp|trainer's logprob − sampler's| is above `threshold`, or is NaN."""
    for trajectory in trajectories:
        error = sequence_error(trajectory)
        if error is not None and not error <= threshold:
            trajectory.in_loss = False


def mismatch_metrics(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """Return metrics of the gap between the sampler's and the trainer's logprobs, before and after masking by it.

    Pass the trajectories that were in the loss before `mask_by_sequence_error`.
    """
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
    """Return three sums over tokens, as a tensor of shape [3], with r = exp(trainer's old logprob − sampler's).

    They are r − 1 − log r, which estimates KL(sampler ‖ trainer); the weight from `sampler_correction`; and the number
    of r outside `sampler_clip_low` to `sampler_clip_high`.
    """
    gaps = concatenate(t.old for t in trajectories).double() - concatenate(t.sampler_logprobs for t in trajectories)
    ratio = bounded_exp(gaps)
    outside = len(ratio) - within_sampler_clip(ratio, config).count_nonzero()
    return torch.stack([(ratio - 1 - ratio.log()).sum(), sampler_correction(ratio, config).sum(), outside.double()])
