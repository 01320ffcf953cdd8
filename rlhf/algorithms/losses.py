"""The RL losses. Each micro-batch adds Σ weight · token loss, over whole samples, to its update's loss.

Rank 0 makes a micro-batch's `PolicyInputs` or `ValueInputs`, and the rank that runs it calls the loss on them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.algorithms.plugins import call_objective
from rlhf.algorithms.trajectory import Trajectory, concatenate, in_chunks
from rlhf.config.algorithm import AlgorithmConfig, KlEstimator
from rlhf.config.registry import ObjectiveKey

Outputs = Mapping[str, Tensor]  # a model's outputs by name, each with a row for every sampled token of a micro-batch
PerToken = NDArray[np.float32]  # one entry for each sampled token of a micro-batch's samples, end to end
Band = tuple[float, float]  # the range to which the importance ratio is clipped

UNCLIPPED: Band = (0.0, math.inf)
MAX_KL_ERROR = 0.2  # the relative distance from `kl_target` beyond which the coefficient changes no faster


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss, as scalars that add up over an update."""

    terms: dict[str, Tensor]  # weighted; their sum is what is optimized
    sums: dict[str, Tensor]  # only logged; in RL they are unweighted sums over the tokens


@dataclass(frozen=True, kw_only=True)
class PolicyInputs:
    """What `policy_loss` needs to know of a micro-batch's samples, beside the model's outputs."""

    lengths: list[int]
    weights: list[float]  # of each token of a sample
    advantages: PerToken
    has_sampler_logprobs: list[bool]
    sampler_logprobs: PerToken  # meaningless for the samples that have none
    old: PerToken | None  # None if the weights have not changed since the step began
    reference: PerToken | None
    teacher: PerToken | None  # this and the next are sent only for a plug-in's objective
    token_ids: NDArray[np.int64] | None

    @classmethod
    def of(cls, batch: Sequence[Trajectory], for_plugin: bool = False) -> Self:
        sampled = [t.sampler_logprobs for t in batch]
        return cls(
            lengths=[t.length for t in batch],
            weights=[t.weight for t in batch],
            advantages=_as_float32(t.advantages for t in batch),
            has_sampler_logprobs=[logprobs is not None for logprobs in sampled],
            sampler_logprobs=_as_float32(
                t.advantages if logprobs is None else logprobs for t, logprobs in zip(batch, sampled, strict=True)
            ),
            old=None if batch[0].old is None else _as_float32(t.old for t in batch),
            reference=None if batch[0].reference is None else _as_float32(t.reference for t in batch),
            teacher=_as_float32(t.teacher for t in batch) if for_plugin and batch[0].teacher is not None else None,
            token_ids=torch.cat([t.token_ids for t in batch]).numpy() if for_plugin else None,
        )


def policy_loss(batch: PolicyInputs, outputs: Outputs, config: AlgorithmConfig, band: Band) -> Loss:
    """Compute a micro-batch's share of the RL loss: the policy objective, and any KL and entropy terms.

    The KL is to the reference model, and `band` is the (low, high) range to which the importance ratio is clipped.
    """
    logprobs, entropy, lengths = outputs["logprobs"], outputs["entropy"], batch.lengths

    def for_each_token(per_sample: Sequence[float], dtype: torch.dtype = logprobs.dtype) -> Tensor:
        return placed_like(np.repeat(per_sample, lengths), logprobs, dtype)

    weights, sample_index = for_each_token(batch.weights), for_each_token(range(len(lengths)), torch.long)
    old = logprobs.detach() if batch.old is None else placed_like(batch.old, logprobs)
    # A sample without sampler logprobs counts as sampled from `old`, which makes its correction 1.
    has_sampler = for_each_token(batch.has_sampler_logprobs, torch.bool)
    sampler = torch.where(has_sampler, placed_like(batch.sampler_logprobs, logprobs), old)

    if config.force_on_policy_ratio:  # the default with one update a step: the ratio is 1, and keeps its gradient
        log_ratio = logprobs - logprobs.detach()
    else:
        log_ratio = logprobs - (sampler if config.sampler_correction == "in_ratio" else old)
    ratio = token_ratio = bounded_exp(log_ratio)
    if config.spec.ratio_level == "sequence":  # GSPO: the value is the sample's mean, and the gradient the token's own
        totals = logprobs.new_zeros(len(lengths)).index_add(0, sample_index, log_ratio.detach())
        ratio = bounded_exp(totals[sample_index] / for_each_token(lengths)) * (logprobs - logprobs.detach()).exp()

    reference = None if batch.reference is None else placed_like(batch.reference, logprobs)
    tokens = Tokens(
        logprobs=logprobs,
        ratio=ratio,
        entropy=entropy,
        advantages=placed_like(batch.advantages, logprobs),
        sample_index=sample_index,
        band=band,
        old=old,
        sampler=sampler,
        reference=reference,
        teacher=None if batch.teacher is None else placed_like(batch.teacher, logprobs),
        token_ids=None if batch.token_ids is None else placed_like(batch.token_ids, logprobs, torch.long),
        top_logprobs=outputs["top_logprobs"] if config.spec.top_k else None,
        top_tokens=outputs["top_tokens"].long() if config.spec.top_k else None,
    )
    if callable(objective := config.spec.objective):
        token_losses, clipped, custom = call_objective(objective, tokens, config)
    else:  # `clip` below, unless the algorithm names another
        (token_losses, clipped), custom = OBJECTIVES[objective](tokens, config), {}
    corrections = sampler_correction(bounded_exp(old - sampler), config)  # by default this ratio, capped at 2

    zero = logprobs.new_zeros(())
    terms = {
        "loss/policy": (weights * torch.where(corrections == 0, 0.0, corrections * token_losses)).sum(),
        "loss/kl": zero,
        "loss/entropy": -config.entropy_coef * (weights * entropy).sum() if config.entropy_coef else zero,
    }
    sums = {"entropy": entropy.sum(), "clip_fraction": clipped.sum(), "ratio/mean": ratio.sum()}
    sums |= {name: values.sum() for name, values in custom.items()}
    if reference is not None:  # by default there is no KL term, and so no reference
        if config.kl_in_reward:
            kl = old - reference
        else:
            kl = token_kl(logprobs - reference, token_ratio, config.kl_estimator)
        sums["kl"] = kl.sum()
        if config.loss_kl_coef:
            terms["loss/kl"] = config.loss_kl_coef * (weights * kl).sum()
    return Loss(terms, sums)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """An objective's input: the sampled tokens of whole samples, end to end.

    Only `logprobs`, `ratio`, `entropy` and `top_logprobs` carry a gradient.
    """

    logprobs: Tensor
    ratio: Tensor
    entropy: Tensor
    advantages: Tensor
    sample_index: Tensor  # which sample a token belongs to, from 0
    band: Band  # 1 − clip_low, 1 + clip_high
    old: Tensor  # the logprobs before the step's first update
    sampler: Tensor  # the sampler's logprobs, or `old` for a replayed sample that has none
    reference: Tensor | None  # the reference model's, if the run has one
    teacher: Tensor | None
    token_ids: Tensor | None  # None only for a built-in objective
    top_logprobs: Tensor | None  # [tokens, top_k], likeliest first, if the algorithm has a `top_k`
    top_tokens: Tensor | None


# An objective returns each token's unweighted loss, and whether it clipped that token.
Objective = Callable[[Tokens, AlgorithmConfig], tuple[Tensor, Tensor]]


def clip(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Return each token's PPO-clip loss, and a mask of the tokens that were clipped.

    With `dual_clip`, the loss of a token with a negative advantage is also capped at −advantage · `dual_clip`.
    """
    plain = -tokens.advantages * tokens.ratio
    bounded = -tokens.advantages * tokens.ratio.clamp(*tokens.band)
    clipped = bounded > plain
    losses = torch.where(clipped, bounded, plain)
    if config.dual_clip is not None:
        cap = -tokens.advantages * config.dual_clip
        losses = torch.where((tokens.advantages < 0) & (losses > cap), cap, losses)
    return losses, clipped


def sapo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Return each token's SAPO loss, which gates the ratio by a sigmoid, and a mask of the tokens counted as clipped.

    Those are the tokens whose gradient the gate shrinks by more than 10%.
    """
    tau = torch.full_like(tokens.ratio, config.sapo_tau_neg).masked_fill(tokens.advantages > 0, config.sapo_tau_pos)
    gate = torch.sigmoid(tau * (tokens.ratio - 1))
    return -tokens.advantages * 4 / tau * gate, 4 * gate * (1 - gate) < 0.9


def cispo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Return each token's CISPO loss, −clipped ratio · advantage · logprob, and a mask of the clipped ratios.

    The ratio is detached, so a clipped token keeps its gradient.
    """
    weight = tokens.ratio.detach().clamp(*tokens.band)
    return -weight * tokens.advantages * tokens.logprobs, weight != tokens.ratio


def reinforce(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Return each token's REINFORCE loss, and an all-False mask as nothing is clipped.

    The loss has the value −advantage, and the gradient of −advantage · logprob.
    """
    losses = -tokens.advantages * (tokens.logprobs - tokens.logprobs.detach()).exp()
    return losses, torch.zeros_like(losses, dtype=torch.bool)


OBJECTIVES: dict[str, Objective] = {"clip": clip, "sapo": sapo, "cispo": cispo, "m2po": clip, "reinforce": reinforce}
assert set(OBJECTIVES) == set(get_args(ObjectiveKey))


def fixed_band(config: AlgorithmConfig) -> Band:
    """Return the importance ratio's clipping range, (1 − `clip_low`, 1 + `clip_high`), or (0, ∞) if either is None."""
    if config.clip_low is None or config.clip_high is None:
        return UNCLIPPED
    return 1 - config.clip_low, 1 + config.clip_high


def m2po_band(log_ratios: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Band, dict[str, float]]:
    """Solve for M2PO's clipping range over all the tokens of an update, and return it with its metrics.

    Of the tokens whose ratio has moved in the direction of their advantage, it brings the mean squared log-ratio down
    to `m2po_budget`.
    """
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


def sampler_correction(sampler_ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return each token's loss weight, given `sampler_ratio` = exp(trainer's old logprob − sampler's logprob).

    `tis` clamps the ratio to `sampler_clip_low` and `sampler_clip_high`, `icepop` zeroes a ratio outside them, and any
    other setting gives 1.
    """
    match config.sampler_correction:
        case "tis":
            return sampler_ratio.clamp(config.sampler_clip_low, config.sampler_clip_high)
        case "icepop":
            return torch.where(within_sampler_clip(sampler_ratio, config), sampler_ratio, 0.0)
        case _:
            return torch.ones_like(sampler_ratio)


def within_sampler_clip(sampler_ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return a mask of the ratios that lie from `sampler_clip_low` to `sampler_clip_high`."""
    return (sampler_ratio >= config.sampler_clip_low) & (sampler_ratio <= config.sampler_clip_high)


def token_kl(gap: Tensor, ratio: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate KL(policy ‖ reference) at each token. `gap` is the policy's logprob less the reference's.

    `ratio` is the token's importance ratio, which only `k3_ratio` multiplies by.
    """
    match estimator:
        case "k1":
            return gap
        case "k2":
            return gap.square() / 2
        case "k3":
            return torch.expm1(-gap) + gap
        case "k3_ratio":
            return ratio * (torch.expm1(-gap) + gap)


def adapt_kl_coef(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> tuple[float, dict[str, float]]:
    """Return the next step's KL coefficient, which steers the KL towards `kl_target`, and this step's metrics.

    The KL is old − reference logprob, summed over a response and averaged over samples. `config.kl_coef` is the
    coefficient that this step used. The rule is from Ziegler et al. 2019, section 2.2.
    """
    assert config.kl_target
    metrics = {"kl_coef": config.kl_coef}
    gaps = (
        concatenate(t.old for t in chunk) - concatenate(t.reference for t in chunk) for chunk in in_chunks(trajectories)
    )
    total = sum(gap.sum().item() for gap in gaps)
    if not trajectories or not math.isfinite(total):
        return config.kl_coef, metrics
    kl = total / len(trajectories)
    error = min(max(kl / config.kl_target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    adapted = config.kl_coef * (1 + error * min(len(trajectories) / config.kl_horizon, 1))
    return adapted if math.isfinite(adapted) else config.kl_coef, metrics | {"kl_per_sample": kl}


@dataclass(frozen=True, kw_only=True)
class ValueInputs:
    """What `value_loss` needs to know of a micro-batch's samples, beside the critic's outputs."""

    lengths: list[int]
    weights: list[float]
    targets: PerToken
    old: PerToken  # the values before the step's first update

    @classmethod
    def of(cls, batch: Sequence[Trajectory]) -> Self:
        return cls(
            lengths=[t.length for t in batch],
            weights=[t.weight for t in batch],
            targets=_as_float32(t.value_targets for t in batch),
            old=_as_float32(t.values for t in batch),
        )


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
    weights = placed_like(np.repeat(batch.weights, batch.lengths), values)
    return Loss({"value_loss": (weights * errors / 2).sum()}, {"value_clip_fraction": clipped.sum()})


def can_skip_zero_advantages(config: AlgorithmConfig) -> bool:
    """Return whether a sample whose advantages are all 0 adds nothing to the gradient or to a requested metric."""
    spec = config.spec
    regularized = config.loss_kl_coef or config.entropy_coef or config.router_balance_coef
    return not (regularized or config.log_kl or spec.needs_critic or callable(spec.objective))


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """Return exp(log_ratio), with the exponent clamped to ±20 so that the result stays finite."""
    return log_ratio.clamp(-20, 20).exp()


def placed_like(array: NDArray[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `array` as a tensor on the device of `like`, in `dtype` or else in the dtype of `like`."""
    tensor = torch.from_numpy(array).to(dtype or like.dtype)
    # A copy from pinned memory does not make the host wait for the GPU.
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor


def _as_float32(tensors: Iterable[Tensor | None]) -> PerToken:
    """Concatenate tensors into one float32 array. NumPy casts as it copies, and is quick on an expanded scalar."""
    return np.concatenate([tensor.numpy(force=True) for tensor in tensors], dtype=np.float32)  # type: ignore[union-attr]
