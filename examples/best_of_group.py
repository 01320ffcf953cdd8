"""An algorithm of your own: learn only from each group's best samples, with a softly bounded ratio."""

import torch

import rlhf


def best_of_group(trajectory, group, config):
    """Return one advantage for the sample. It could also be one for each of its tokens."""
    rewards = [member.reward for member in group]
    return float(trajectory.reward == max(rewards) > min(rewards))


def soft_bound(tokens, config):
    """Return each token's loss, and whether it counts as clipped."""
    bounded = 1 + config.clip_high * torch.tanh((tokens.ratio - 1) / config.clip_high)
    return -tokens.advantages * bounded, tokens.ratio > 1 + config.clip_high


rlhf.register_algorithm(
    rlhf.AlgorithmSpec(name="best_of_group", estimator=best_of_group, objective=soft_bound, reduction="token_mean")
)
