"""The losses of SFT, reward models and DPO. Each is what one micro-batch adds to a mean over the whole step."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlhf.algorithms.losses import Loss, Outputs, placed_like
from rlhf.config.algorithm import OfflineAlgorithmConfig

TIE = 1e-6  # two rewards this close differ only by float32's rounding
MAX_MEAN_LOGPROB = -1e-12  # a completion whose every token is certain would have infinite odds


@dataclass(frozen=True, kw_only=True)
class PairInputs:
    """What a preference loss needs to know of a micro-batch's pairs. In a [pairs, 2] array, chosen comes first."""

    lengths: list[int]  # the number of outputs of each sequence
    completions: list[int]  # for each sequence, 2 × its pair's number, + 1 if it is of the rejected completion
    tokens: NDArray[np.int64]  # [pairs, 2]
    reference: NDArray[np.float64]  # [pairs, 2]: the reference's logprobs, added up
    margins: NDArray[np.float64]
    all_pairs: int  # of the step
    all_chosen_tokens: int


def sft_loss(all_tokens: int, outputs: Outputs) -> Loss:
    """Compute a micro-batch's share of the mean negative logprob over the step's `all_tokens` trained tokens."""
    return Loss(
        {"loss/sft": -outputs["logprobs"].sum() / all_tokens},
        {"token_accuracy": outputs["is_likeliest"].sum() / all_tokens},
    )


def reward_model_loss(batch: PairInputs, outputs: Outputs, config: OfflineAlgorithmConfig) -> Loss:
    """Compute a micro-batch's share of the Bradley-Terry loss. `outputs` has one value for each completion."""
    rewards = _completion_sums(batch, outputs["values"])
    chosen, rejected = rewards.unbind(1)
    terms = {"loss/preference": -logsigmoid(chosen - rejected - placed_like(batch.margins, rewards))}
    if config.center_coef:
        terms["loss/center"] = config.center_coef * (chosen + rejected).square()
    return Loss({name: term.sum() / batch.all_pairs for name, term in terms.items()}, _pair_metrics(batch, rewards))


def dpo_loss(batch: PairInputs, outputs: Outputs, config: OfflineAlgorithmConfig) -> Loss:
    """Compute a micro-batch's share of the DPO loss, in its sigmoid, hinge, IPO, SimPO or ORPO form.

    The last two have no reference model, so their `batch.reference` is 0.
    """
    logprobs = _completion_sums(batch, outputs["logprobs"])
    log_ratios = logprobs - placed_like(batch.reference, logprobs)
    if config.loss in ("ipo", "simpo", "orpo"):
        log_ratios = log_ratios / placed_like(batch.tokens, logprobs)
    gap, beta, smoothing = log_ratios[:, 0] - log_ratios[:, 1], config.beta, config.label_smoothing
    match config.loss:
        case "sigmoid":
            losses = -(1 - smoothing) * logsigmoid(beta * gap) - smoothing * logsigmoid(-beta * gap)
        case "hinge":
            losses = (1 - beta * gap).relu()
        case "ipo":
            losses = (gap - 1 / (2 * beta)).square()
        case "simpo":
            losses = -logsigmoid(beta * gap - config.simpo_gamma)
        case "orpo":
            log_odds = log_ratios - (-log_ratios.clamp(max=MAX_MEAN_LOGPROB).expm1()).log()
            losses = -beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    terms = {"loss/preference": losses.sum() / batch.all_pairs}
    if config.loss == "orpo":  # its own SFT term weighs each completion alike, and not each token
        terms["loss/sft"] = -log_ratios[:, 0].sum() / batch.all_pairs
    if config.sft_coef:
        added = -config.sft_coef * logprobs[:, 0].sum() / batch.all_chosen_tokens
        terms["loss/sft"] = terms.get("loss/sft", 0.0) + added
    return Loss(terms, _pair_metrics(batch, beta * log_ratios))


def _completion_sums(batch: PairInputs, outputs: Tensor) -> Tensor:
    """Add up each completion's outputs, as [pairs, 2]. In float32, two long sums would lose their small difference."""
    values = outputs.double()
    # Unlike index_add on a GPU, a running sum adds in a fixed order.
    running = torch.cat([values.new_zeros(1), values.cumsum(0)])
    ends = np.cumsum([0, *batch.lengths])[np.searchsorted(batch.completions, range(batch.tokens.size + 1))]
    return running[placed_like(ends, outputs, torch.long)].diff().view(-1, 2)


def _pair_metrics(batch: PairInputs, rewards: Tensor) -> dict[str, Tensor]:
    """Return a micro-batch's share of the step's mean accuracy, margin and rewards, from [pairs, 2] `rewards`.

    The margin is the chosen reward less the rejected. A pair is right if that is positive, and a tie counts half.
    """
    chosen, rejected = rewards.unbind(1)
    margin = chosen - rejected
    each = {
        "accuracy": torch.where(margin.abs() <= TIE, 0.5, (margin > 0).double()),
        "margin": margin,
        "reward/chosen": chosen,
        "reward/rejected": rejected,
    }
    return {name: values.double().sum() / batch.all_pairs for name, values in each.items()}
