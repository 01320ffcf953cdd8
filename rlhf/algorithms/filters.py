"""Which samples a step trains on, and with what reward: dynamic sampling, reward adjustments and masks."""

from collections.abc import Sequence

from rlhf.algorithms.advantages import is_flat
from rlhf.algorithms.trajectory import Trajectory, placed_rewards
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.recipe import Recipe
from rlhf.types import NotTrained, Sample, by_group

_MASK_METRICS = {
    "unscored": "num_unscored",
    "empty": "num_empty",
    "masked": "num_mask_sample_filtered",
    "overlong": "num_overlong_filtered",
}
_ADJUSTED = "adjusted reward"  # a key of `Sample.details`, whose other keys are the names of rewards


def needs_another_round(samples: Sequence[Sample], rounds: int, wanted_groups: int, config: AlgorithmConfig) -> bool:
    """Return True if dynamic sampling is on, may go past `rounds` rounds, and still has too few useful groups.

    That is, fewer than `wanted_groups` of the groups in `samples` have rewards that are not all equal.
    """
    if not config.dynamic_sampling or rounds >= config.dynamic_sampling_max_rounds:
        return False
    return len(_informative_groups(samples)) < wanted_groups


def sample_dynamically(samples: Sequence[Sample], wanted_groups: int) -> tuple[list[Sample], dict[str, float]]:
    """Keep the first `wanted_groups` groups whose rewards are not all equal, and return their samples and metrics."""
    groups = _informative_groups(samples)
    metrics: dict[str, float] = {
        "dynamic_sampling/dropped_groups": len(by_group(samples)) - len(groups),
        "dynamic_sampling/kept_groups": len(groups[:wanted_groups]),
        "dynamic_sampling/surplus_groups": len(groups[wanted_groups:]),
    }
    return [sample for group in groups[:wanted_groups] for sample in group], metrics


def training_reward(sample: Sample, recipe: Recipe) -> float | None:
    """Return the sample's reward less any overlong penalty, or None if it is unscored.

    In distillation without rewards it is 0, or None if the sample's environment failed.
    """
    if recipe.has_rewards:
        return shaped_reward(sample, recipe.algorithm, recipe.rollout.max_new_tokens)
    return None if sample.environment_reward is None else 0.0


def shaped_reward(sample: Sample, config: AlgorithmConfig, max_new_tokens: int) -> float | None:
    """Return the reward less DAPO's overlong penalty, which grows over the budget's last `overlong_buffer` tokens.

    The budget is `max_new_tokens`, unless the sample's source has its own.
    """
    budget = sample.prompt.max_new_tokens or max_new_tokens
    buffer = config.overlong_buffer_of(budget)
    if sample.reward is None or not buffer:
        return sample.reward
    excess = (sample.length - (budget - buffer)) / buffer
    return sample.reward - config.overlong_penalty * min(max(excess, 0.0), 1.0)


def apply_masks(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """Set `in_loss=False` on unscored, empty and environment-masked samples, and return the counts by cause.

    With `overlong_filtering`, truncated ones too. Such a sample's reward, if it has one, stays in its group's baseline.
    """
    counts: dict[str, float] = dict.fromkeys(_MASK_METRICS.values(), 0)
    for trajectory in trajectories:
        if cause := _mask_cause(trajectory.sample, trajectory.reward, config):
            trajectory.in_loss = False
            counts[_MASK_METRICS[cause]] += 1
    return counts


def _mask_cause(sample: Sample, reward: float | None, config: AlgorithmConfig) -> NotTrained | None:
    """Return the first reason to keep a sample out of the loss, or None if there is none."""
    if reward is None:
        return "unscored"
    if not sample.length:
        return "empty"
    if sample.mask_sample:
        return "masked"
    return "overlong" if config.overlong_filtering and sample.truncated else None


def _informative_groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the groups whose raw rewards are not all equal."""
    return [group for group in by_group(samples) if not is_flat([s.reward for s in group if s.reward is not None])]


def settle_failures(samples: Sequence[Sample]) -> None:
    """Lower the rewards of samples that would gain by ending their episode early, or by crashing their scoring.

    A sample is compared with its group, or with the whole round if groups have one sample. The raw reward changes
    before it is logged, so that a replay of the log makes the same update.
    """
    groups = by_group(samples)
    for peers in groups if len(groups) < len(samples) else [list(samples)]:
        _charge_unfinished(peers)
        _rank_failures_last(peers)


def _charge_unfinished(peers: list[Sample]) -> None:
    """Lower an unfinished episode's reward until it bears as much penalty as the peers that played on.

    Penalties are an environment's negative rewards. The peers that count played more turns, or ended on a penalty.
    Positive rewards are not compared, so an episode that earns more by lasting until a limit keeps its lead.
    """
    episodes = [(sample, sample.activity) for sample in peers if sample.activity and sample.reward is not None]
    penalized = [(sample, activity) for sample, activity in episodes if activity.penalties]
    for sample, own in episodes:
        if (sample.truncated or own.broke_off) and sample.reward is not None:
            rivals = (
                activity.penalties
                for other, activity in penalized
                if activity.whole_turns > own.whole_turns or (activity.ended_on_penalty and not other.truncated)
            )
            if (escaped := min(rivals, default=0.0) - own.penalties) < 0:
                sample.reward += escaped
                sample.details[_ADJUSTED] = f"{escaped:g} for the penalties that it escaped by ending early"


def _rank_failures_last(peers: list[Sample]) -> None:
    """Set the reward of each sample whose response caused a failure to the lowest among `peers`, itself included.

    If it has no reward, its own counts as 0. Where all have failed, the row or an outage is the likelier cause, and
    they stay as they are.
    """
    rewards = [sample.reward for sample in peers if sample.reward is not None]
    if not any(sample.failure is None and sample.reward is not None for sample in peers):
        return
    for sample in peers:
        if sample.failure == "response" and (worst := min(*rewards, sample.reward or 0.0)) != sample.reward:
            sample.reward = worst
            sample.details[_ADJUSTED] = f"set to {worst:g}, so that its failure earns no more than its group's worst"


def label_untrained_for_log(samples: Sequence[Sample], recipe: Recipe) -> None:
    """Set `not_trained`, for the rollout log, on each of a step's samples from which the policy learns nothing."""
    config, rollout = recipe.algorithm, recipe.rollout
    kept = set(sample_dynamically(samples, rollout.prompts_per_step)[0] if config.dynamic_sampling else samples)
    for group in by_group(samples):
        raw = [sample.reward for sample in group if sample.reward is not None]
        has_no_gradient = _ignores_flat_groups(config) and is_flat(_compared_rewards(group, recipe))
        for sample in group:
            if cause := _mask_cause(sample, training_reward(sample, recipe), config):
                sample.not_trained = cause
            elif sample not in kept:
                sample.not_trained = "flat" if is_flat(raw) else "surplus"
            elif has_no_gradient and not _has_turn_penalty(sample, config):
                sample.not_trained = "flat"


def _compared_rewards(group: list[Sample], recipe: Recipe) -> list[float]:
    """Return the rewards that the normalizer compares in a group: one for each scored sample, or all placed ones."""
    shaped = {sample: shaped_reward(sample, recipe.algorithm, recipe.rollout.max_new_tokens) for sample in group}
    scored = {sample: reward for sample, reward in shaped.items() if reward is not None}
    if recipe.algorithm.credit == "outcome":
        return list(scored.values())
    return [placed for sample, reward in scored.items() for placed in placed_rewards(sample, reward)[1]]


def _ignores_flat_groups(config: AlgorithmConfig) -> bool:
    """Return whether a group of equal rewards has advantages of 0, and no other term of the loss trains on it."""
    spec = config.spec
    has_other_signal = config.kl_coef or config.entropy_coef or config.whiten_advantages or callable(spec.objective)
    is_relative = "group" in (config.norm_mean, config.norm_std)
    return is_relative and spec.estimator in ("broadcast", "leave_one_out", "returns") and not has_other_signal


def _has_turn_penalty(sample: Sample, config: AlgorithmConfig) -> bool:
    turns = sample.turns
    return bool(
        (config.invalid_tool_call_advantage and any(turn.invalid_tool_call for turn in turns))
        or (config.malformed_thinking_advantage and any(turn.malformed_thinking for turn in turns))
    )
