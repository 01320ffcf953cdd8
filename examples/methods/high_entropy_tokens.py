"""Train only on the step's tokens of highest entropy, and average over those (Wang et al. 2025, arXiv:2506.01939)."""

import functools
import math

import torch

import rlhf


@functools.lru_cache(1)  # every trajectory of a step has the same batch
def cutoff(batch, share):
    """Return the lowest entropy that is trained on, and the share of the step's tokens that reach it."""
    entropies = torch.cat([trajectory.entropy for trajectory in batch])
    lowest = entropies.topk(math.ceil(share * len(entropies))).values[-1]
    return lowest, (entropies >= lowest).double().mean()


def high_entropy_tokens(trajectory, group, config):
    lowest, share = cutoff(trajectory.batch, config.options["share"])
    # `token_mean` divides by all the tokens, so dividing by the share leaves a mean over the chosen ones.
    return trajectory.normalized_reward * (trajectory.entropy >= lowest).double() / share


rlhf.register_algorithm(
    rlhf.AlgorithmSpec(
        name="high_entropy_tokens",
        estimator=high_entropy_tokens,
        clip_high=0.28,
        reduction="token_mean",
        options={"share": 0.2},
    )
)
