"""Marks the samples of a step from which the policy learns nothing, for the rollout log."""

from collections.abc import Sequence

from rlhf.algorithms.filters import sample_dynamically, shaped_reward
from rlhf.algorithms.normalize import is_flat
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.recipe import Recipe
from rlhf.types import NotTrained, Sample, by_group


def mark_untrained(samples: Sequence[Sample], recipe: Recipe) -> None:
    config, rollout = recipe.algorithm, recipe.rollout
    kept = set(sample_dynamically(samples, rollout.prompts_per_step)[0] if config.dynamic_sampling else samples)
    for group in by_group(samples):
        raw = [sample.reward for sample in group if sample.reward is not None]
        shaped = (shaped_reward(sample, config, rollout.max_new_tokens) for sample in group)
        is_idle = _ignores_flat_groups(config) and is_flat([reward for reward in shaped if reward is not None])
        for sample in group:
            if cause := _mask_of(sample, recipe):
                sample.not_trained = cause
            elif sample not in kept:
                sample.not_trained = "flat" if is_flat(raw) else "surplus"
            elif is_idle and not _has_message_penalty(sample, config):
                sample.not_trained = "flat"


def _mask_of(sample: Sample, recipe: Recipe) -> NotTrained | None:
    if (sample.reward if recipe.has_rewards else sample.environment_reward) is None:
        return "unscored"
    if not sample.length:
        return "empty"
    if sample.mask_sample:
        return "masked"
    return "overlong" if recipe.algorithm.overlong_filtering and sample.truncated else None


def _ignores_flat_groups(config: AlgorithmConfig) -> bool:
    """Whether a group of equal rewards has advantages of 0, and no other term of the loss trains on it."""
    spec = config.spec
    has_other_signal = config.kl_coef or config.entropy_coef or config.whiten_advantages or callable(spec.objective)
    is_relative = "group" in (config.norm_mean, config.norm_std)
    return is_relative and spec.estimator in ("broadcast", "leave_one_out", "returns") and not has_other_signal


def _has_message_penalty(sample: Sample, config: AlgorithmConfig) -> bool:
    turns = sample.turns
    return bool(
        (config.invalid_tool_call_advantage and any(turn.invalid_tool_call for turn in turns))
        or (config.malformed_thinking_advantage and any(turn.malformed_thinking for turn in turns))
    )
