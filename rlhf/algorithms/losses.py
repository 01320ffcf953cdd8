"""x"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.algorithms.mismatch import bounded_exp, correction
from rlhf.algorithms.trajectory import Trajectory, in_chunks, joined
from rlhf.config.algorithm import AlgorithmConfig, KlEstimator
from rlhf.config.registry import ObjectiveKey

PerToken = NDArray[np.float32]  # the samples' sampled tokens, end to end. Losses are computed in float32.


@dataclass(frozen=True, kw_only=True)
class PolicyInputs:
    lengths: list[int]
    weights: list[float]  # of each token of a sample
    advantages: PerToken
    has_sampler_logprobs: list[bool]
    sampler_logprobs: PerToken  # of the samples that have them, and any filler for the others
    old: PerToken | None  # None if the weights have not moved yet
    reference: PerToken | None

    @classmethod
    def of(cls, batch: Sequence[Trajectory]) -> Self:
        sampled = [t.sampler_logprobs for t in batch]
        return cls(
            lengths=[t.length for t in batch],
            weights=[t.weight for t in batch],
            advantages=_per_token(t.advantages for t in batch),
            has_sampler_logprobs=[logprobs is not None for logprobs in sampled],
            sampler_logprobs=_per_token(
                t.advantages if logprobs is None else logprobs for t, logprobs in zip(batch, sampled, strict=True)
            ),
            old=None if batch[0].old is None else _per_token(t.old for t in batch),
            reference=None if batch[0].reference is None else _per_token(t.reference for t in batch),
        )


@dataclass(frozen=True, kw_only=True)
class ValueInputs:
    lengths: list[int]
    weights: list[float]
    targets: PerToken
    old: PerToken  # the values before the step's first update

    @classmethod
    def of(cls, batch: Sequence[Trajectory]) -> Self:
        return cls(
            lengths=[t.length for t in batch],
            weights=[t.weight for t in batch],
            targets=_per_token(t.value_targets for t in batch),
            old=_per_token(t.values for t in batch),
        )


def _per_token(tensors: Iterable[Tensor | None]) -> PerToken:
    # NumPy narrows as it joins, and is quick to spread an advantage that is stored once.
    return np.concatenate([tensor.numpy(force=True) for tensor in tensors], dtype=np.float32)  # type: ignore[union-attr]


Band = tuple[float, float]
UNCLIPPED: Band = (0.0, math.inf)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The sampled tokens of whole samples, end to end. Only `logprobs` and `ratio` carry a gradient."""

    logprobs: Tensor
    ratio: Tensor
    advantages: Tensor
    sample_index: Tensor  # which sample a token belongs to, from 0
    band: Band  # 1 − clip_low, 1 + clip_high


Objective = Callable[[Tokens, AlgorithmConfig], tuple[Tensor, Tensor]]


def clip(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    plain = -tokens.advantages * tokens.ratio
    bounded = -tokens.advantages * tokens.ratio.clamp(*tokens.band)
    clipped = bounded > plain
    losses = torch.where(clipped, bounded, plain)
    if config.dual_clip is not None:
        cap = -tokens.advantages * config.dual_clip
        losses = torch.where((tokens.advantages < 0) & (losses > cap), cap, losses)
    return losses, clipped


def sapo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    tau = torch.full_like(tokens.ratio, config.sapo_tau_neg).masked_fill(tokens.advantages > 0, config.sapo_tau_pos)
    gate = torch.sigmoid(tau * (tokens.ratio - 1))
    return -tokens.advantages * 4 / tau * gate, 4 * gate * (1 - gate) < 0.9


def cispo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    weight = tokens.ratio.detach().clamp(*tokens.band)
    return -weight * tokens.advantages * tokens.logprobs, weight != tokens.ratio


def reinforce(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Has the gradient of −A·logprob and the value −A."""
    losses = -tokens.advantages * (tokens.logprobs - tokens.logprobs.detach()).exp()
    return losses, torch.zeros_like(losses, dtype=torch.bool)


def fixed_band(config: AlgorithmConfig) -> Band:
    if config.clip_low is None or config.clip_high is None:
        return UNCLIPPED
    return 1 - config.clip_low, 1 + config.clip_high


def m2po_band(log_ratios: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Band, dict[str, float]]:
    """The band that brings the harmful tokens' mean squared log-ratio down to the budget, over a whole update."""
    squares = log_ratios[advantages * log_ratios > 0].square().sort().values
    count = len(squares)
    if count == 0:
        return UNCLIPPED, {}
    before = squares.mean().item()
    if before <= config.m2po_budget:
        return UNCLIPPED, {"m2po/m2_before": before, "m2po/m2_after": before}
    # If the k smallest stay and the rest are capped, the cap is what remains of the budget, shared equally.
    # Too small or too large a k overstates Σ min(x, τ²) and so understates τ²: the greatest cap is the solution.
    kept = squares.cumsum(0) - squares
    cap = ((count * config.m2po_budget - kept) / torch.arange(count, 0, -1)).max().item()
    tau, (low, high) = math.sqrt(cap), fixed_band(config)
    metrics = {"m2po/m2_before": before, "m2po/m2_after": squares.clamp(max=cap).mean().item(), "m2po/tau": tau}
    return (min(math.exp(-tau), low), max(math.exp(tau), high)), metrics


OBJECTIVES: dict[str, Objective] = {"clip": clip, "sapo": sapo, "cispo": cispo, "m2po": clip, "reinforce": reinforce}
assert set(OBJECTIVES) == set(get_args(ObjectiveKey))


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
