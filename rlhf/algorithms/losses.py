"""What one micro-batch adds to an update's loss: Σ weight · token loss, over whole samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.algorithms.loss_inputs import PolicyInputs, ValueInputs
from rlhf.algorithms.mismatch import bounded_exp, correction
from rlhf.algorithms.objectives import OBJECTIVES, Band, Tokens
from rlhf.config.algorithm import AlgorithmConfig, KlEstimator

Outputs = Mapping[str, Tensor]  # a model's outputs by name, each with a row for every sampled token of a micro-batch


@dataclass(frozen=True)
class Loss:
    """Scalars that add up over an update's micro-batches."""

    terms: dict[str, Tensor]  # weighted; their sum is what is optimised
    sums: dict[str, Tensor]  # only logged; in RL they are unweighted sums over the tokens


def policy_loss(batch: PolicyInputs, outputs: Outputs, config: AlgorithmConfig, band: Band) -> Loss:
    """Compute a micro-batch's share of the RL loss: the policy objective, and any KL and entropy terms."""
    logprobs, entropy = outputs["logprobs"], outputs["entropy"]
    lengths = batch.lengths
    sample_index = _each_token(lengths, range(len(lengths)), logprobs.new_zeros(0, dtype=torch.long))
    weights = _each_token(lengths, batch.weights, logprobs)
    # Without an `old` pass the weights have not moved yet, so this pass gives the same numbers.
    old = logprobs.detach() if batch.old is None else placed_like(batch.old, logprobs)
    sampler = _sampler_logprobs(batch, old)

    if config.force_on_policy_ratio:
        log_ratio = logprobs - logprobs.detach()
    else:
        log_ratio = logprobs - (sampler if config.sampler_correction == "in_ratio" else old)
    ratio = token_ratio = bounded_exp(log_ratio)
    if config.spec.ratio_level == "sequence":
        totals = logprobs.new_zeros(len(lengths)).index_add(0, sample_index, log_ratio.detach())
        means = totals[sample_index] / _each_token(lengths, lengths, logprobs)
        ratio = bounded_exp(means) * (logprobs - logprobs.detach()).exp()

    objective = config.spec.objective if callable(config.spec.objective) else OBJECTIVES[config.spec.objective]
    advantages = placed_like(batch.advantages, logprobs)
    tokens = Tokens(logprobs=logprobs, ratio=ratio, advantages=advantages, sample_index=sample_index, band=band)
    token_losses, clipped = objective(tokens, config)
    corrections = correction(bounded_exp(old - sampler), config)

    zero = logprobs.new_zeros(())
    terms = {
        "loss/policy": (weights * torch.where(corrections == 0, 0.0, corrections * token_losses)).sum(),
        "loss/kl": zero,
        "loss/entropy": -config.entropy_coef * (weights * entropy).sum() if config.entropy_coef else zero,
    }
    sums = {"entropy": entropy.sum(), "clip_fraction": clipped.sum(), "ratio/mean": ratio.sum()}
    if batch.reference is not None:
        reference = placed_like(batch.reference, logprobs)
        kl = (
            old - reference if config.kl_in_reward else token_kl(logprobs - reference, token_ratio, config.kl_estimator)
        )
        sums["kl"] = kl.sum()
        if config.loss_kl_coef:
            terms["loss/kl"] = config.loss_kl_coef * (weights * kl).sum()
    return Loss(terms, sums)


def token_kl(gap: Tensor, ratio: Tensor, estimator: KlEstimator) -> Tensor:
    """`gap` is the policy's logprob less the reference's."""
    match estimator:
        case "k1":
            return gap
        case "k2":
            return gap.square() / 2
        case "k3":
            return torch.expm1(-gap) + gap
        case "k3_ratio":
            return ratio * (torch.expm1(-gap) + gap)


def value_loss(batch: ValueInputs, outputs: Outputs, config: AlgorithmConfig) -> Loss:
    """Compute a micro-batch's share of the critic's squared error, with PPO's clipping if the recipe asks for it."""
    values = outputs["values"]
    targets = placed_like(batch.targets, values)
    errors = (values - targets).square()
    clipped = torch.zeros_like(errors, dtype=torch.bool)
    if config.value_clip is not None:
        before = placed_like(batch.old, values)
        bounded_errors = (values.clamp(before - config.value_clip, before + config.value_clip) - targets).square()
        clipped = bounded_errors > errors
        errors = torch.where(clipped, bounded_errors, errors)
    weights = _each_token(batch.lengths, batch.weights, values)
    return Loss({"value_loss": (weights * errors / 2).sum()}, {"value_clip_fraction": clipped.sum()})


def can_skip_zero_advantages(config: AlgorithmConfig) -> bool:
    """Whether a sample whose advantages are all 0 adds nothing to the gradient or to a metric that was asked for."""
    spec = config.spec
    regularized = config.loss_kl_coef or config.entropy_coef or config.router_balance_coef
    return not (regularized or config.log_kl or spec.needs_critic or callable(spec.objective))


def _sampler_logprobs(batch: PolicyInputs, old: Tensor) -> Tensor:
    """A sample that came without them counts as sampled from `old`, which makes its correction 1."""
    given = _each_token(batch.lengths, batch.has_sampler_logprobs, old.new_zeros(0, dtype=torch.bool))
    return torch.where(given, placed_like(batch.sampler_logprobs, old), old)


def _each_token(lengths: list[int], values: Sequence[float], like: Tensor) -> Tensor:
    return placed_like(np.repeat(values, lengths), like)


def placed_like(array: NDArray[Any], like: Tensor) -> Tensor:
    tensor = torch.from_numpy(array).to(like.dtype)
    # A copy from pinned memory does not make the host wait for the GPU.
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor
