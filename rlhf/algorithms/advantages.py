"""From a step's rewards to the two numbers that the loss needs for each token: its advantage and its weight.

Both are fixed on the whole step, before it is split into micro-batches, so no split can change the gradient.
`config` holds the algorithm's choices. GRPO's, the default, are a mean and standard deviation over the group, the
`broadcast` estimator, and the `sequence_mean` reduction.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from rlhf.algorithms.plugins import call_estimator
from rlhf.algorithms.trajectory import Trajectory, concatenate, in_chunks, in_loss, placed_rewards
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.registry import EstimatorKey, Reduction, Statistic
from rlhf.types import by_group

EPSILON = 1e-6  # added to a standard deviation before dividing by it


def assign_advantages(
    trajectories: Sequence[Trajectory], config: AlgorithmConfig, running: "Moments"
) -> tuple[dict[str, float], "Moments"]:
    """Set the advantages of a whole step: normalize the rewards, estimate, whiten, penalize bad turns, and clip.

    Returns the step's metrics, and the run's `running` reward statistics with this step added.
    """
    normalize_step = _normalize_placed_rewards if config.credit == "process" else _normalize_outcomes
    running = normalize_step(trajectories, config, running)
    _run_estimator(trajectories, config)

    trained = in_loss(trajectories)
    metrics = _distillation_metrics(trained) if config.spec.needs_teacher and trained else {}
    if config.whiten_advantages:
        whiten(trained)
    metrics |= _penalize_turns(trained, config)
    low, high = config.advantage_clip_low, config.advantage_clip_high
    if low is not None or high is not None:
        for trajectory in trained:
            trajectory.advantages = trajectory.advantages.clamp(low, high)
    if trained:
        mean, least, greatest = _summarize_advantages(trained)
        metrics |= {"advantages/mean": mean, "advantages/min": least, "advantages/max": greatest}
    return metrics, running


def cut_into_updates(trajectories: Sequence[Trajectory], config: AlgorithmConfig, count: int) -> list[list[Trajectory]]:
    """Split the in-loss trajectories into `count` minibatches, one per optimizer step, and set their loss weights.

    Groups stay whole and in order. If they do not divide evenly, the first minibatches get one more. One may be empty.
    """
    assert config.reduction
    groups = by_group(trajectories)
    size, extra = divmod(len(groups), count)
    cuts = [index * size + min(index, extra) for index in range(count + 1)]
    updates = [in_loss(t for group in groups[start:end] for t in group) for start, end in itertools.pairwise(cuts)]
    for update in updates:
        weights = token_weights([t.length for t in update], config.reduction, config.token_budget)
        for trajectory, weight in zip(update, weights, strict=True):
            trajectory.weight = weight
    return updates


def token_weights(lengths: Sequence[int], reduction: Reduction, token_budget: int | None) -> list[float]:
    """Return, for each sample of an update, the weight of each of its tokens in the loss.

    With n samples, that is 1 / (n · its length) for `sequence_mean`, 1 / (all tokens) for `token_mean`, and 1 / (n ·
    `token_budget`) for `token_budget`.
    """
    samples, tokens = len(lengths), sum(lengths)
    match reduction:
        case "sequence_mean":
            return [1 / (samples * length) for length in lengths]
        case "token_mean":
            return [1 / tokens for _ in lengths]
        case "token_budget":
            assert token_budget
            return [1 / (samples * token_budget) for _ in lengths]


def is_flat(rewards: Sequence[float]) -> bool:
    """Return whether the rewards are all equal, up to the rounding of a sum such as 0.1 + 0.2.

    Terms that cancel leave an error of their own scale, not of the result's, hence the absolute tolerance.
    """
    return len(rewards) < 2 or math.isclose(min(rewards), max(rewards), rel_tol=1e-13, abs_tol=1e-12)


@dataclass(frozen=True)
class Moments:
    """The count, mean, spread and range of a set of rewards: a group's, a step's, or the whole run's so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Σ (r − mean)²
    least: float | None = None
    greatest: float | None = None

    @property
    def flat(self) -> bool:
        return self.least is None or self.greatest is None or is_flat([self.least, self.greatest])

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / (self.count - 1))

    def including(self, rewards: Sequence[float]) -> "Moments":
        """Return the moments of this set with `rewards` added to it."""
        if not rewards:
            return self
        added, count = len(rewards), self.count + len(rewards)
        mean = math.fsum(rewards) / added
        shift = mean - self.mean
        squares = math.fsum((reward - mean) ** 2 for reward in rewards) + shift**2 * self.count * added / count
        extremes = [*rewards, *(bound for bound in (self.least, self.greatest) if bound is not None)]
        return Moments(count, self.mean + shift * (added / count), self.squares + squares, min(extremes), max(extremes))


def normalize(
    rewards: Sequence[float | None], groups: Sequence[Hashable], mean: Statistic, std: Statistic, running: Moments
) -> tuple[list[float], Moments]:
    """Return (reward − mean) / std for each reward, and the `running` statistics with these rewards added.

    `mean` and `std` each say where that statistic comes from: the reward's group, the batch, the run, or nowhere. An
    unscored sample gets 0, and so does one whose statistics come from rewards that are all equal.
    """
    scored: dict[Hashable, list[float]] = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            scored[group].append(reward)
    step_rewards = [reward for reward in rewards if reward is not None]
    group_moments = {group: Moments().including(members) for group, members in scored.items()}
    batch, running = Moments().including(step_rewards), running.including(step_rewards)

    shifts, scales = {}, {}  # of the groups whose statistics are not flat
    for group, own in group_moments.items():
        populations = {"group": own, "batch": batch, "running": running, "none": None}
        centre, spread = populations[mean], populations[std]
        if not ((centre and centre.flat) or (spread and spread.flat)):
            shifts[group], scales[group] = centre.mean if centre else 0.0, spread.std + EPSILON if spread else 1.0

    normalized = [
        0.0 if reward is None or group not in shifts else (reward - shifts[group]) / scales[group]
        for reward, group in zip(rewards, groups, strict=True)
    ]
    return normalized, running


def _normalize_outcomes(trajectories: Sequence[Trajectory], config: AlgorithmConfig, running: Moments) -> Moments:
    """Set each trajectory's normalized reward, and return the `running` statistics with this step added."""
    assert config.norm_mean and config.norm_std
    rewards, groups = [t.reward for t in trajectories], [t.group for t in trajectories]
    normalized, running = normalize(rewards, groups, config.norm_mean, config.norm_std, running)
    for trajectory, reward in zip(trajectories, normalized, strict=True):
        trajectory.normalized_reward = reward
    return running


def _normalize_placed_rewards(trajectories: Sequence[Trajectory], config: AlgorithmConfig, running: Moments) -> Moments:
    """Normalize all the rewards that were placed on tokens together, as in section 4.1.3 of DeepSeekMath."""
    assert config.norm_mean and config.norm_std
    placed = {t: placed_rewards(t.sample, t.reward) for t in trajectories if t.reward is not None}
    rewards = [reward for _, own in placed.values() for reward in own]
    groups = [group for t, (positions, _) in placed.items() for group in [t.group] * len(positions)]
    normalized, running = normalize(rewards, groups, config.norm_mean, config.norm_std, running)
    remaining = iter(normalized)
    for trajectory, (positions, _) in placed.items():
        own = list(itertools.islice(remaining, len(positions)))
        trajectory.normalized_reward = math.fsum(own)
        trajectory.normalized_token_rewards = trajectory.spread(positions, own)
    for peers in by_group(placed) if len(by_group(trajectories)) < len(trajectories) else [list(placed)]:
        if any(len(placed[peer][0]) > 1 for peer in peers):
            _keep_failures_last(peers)
    return running


def _keep_failures_last(peers: Sequence[Trajectory]) -> None:
    """Lower the last reward of each sample whose response caused a failure, until its normalized sum is the lowest.

    It was given the lowest sum of its peers. As one reward among their many smaller ones, that would count as the best.
    """
    worst = min((t.normalized_reward for t in peers if t.sample.failure is None), default=math.inf)
    for trajectory in peers:
        if trajectory.sample.failure == "response" and (excess := trajectory.normalized_reward - worst) > 0:
            assert trajectory.normalized_token_rewards is not None
            trajectory.normalized_token_rewards[-1:] -= excess
            trajectory.normalized_reward = worst


# An estimator takes a trajectory and the scored members of its group, which include itself and masked ones. It returns
# one advantage for all the trajectory's tokens, or one for each.
Estimator = Callable[[Trajectory, Sequence[Trajectory], AlgorithmConfig], Tensor]


def broadcast(trajectory: Trajectory, group: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    """Return the sample's normalized reward as a scalar, which is the advantage of all its tokens, as in GRPO.

    With `credit: process`, each token gets the sum of the normalized rewards that were placed on it or after it.
    """
    if trajectory.normalized_token_rewards is not None:
        return _discounted_sums(trajectory.normalized_token_rewards, 1.0)
    return torch.tensor(trajectory.normalized_reward, dtype=torch.float64)


def leave_one_out(trajectory: Trajectory, group: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    """Return RLOO's advantage as one scalar for all tokens: the reward less the mean of the group's other rewards.

    It is computed as the group-centred reward times n / (n − 1), and is 0 in a group of one.
    """
    others = len(group) - 1
    return broadcast(trajectory, group, config) * (len(group) / others if others else 0.0)


def returns(trajectory: Trajectory, group: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    """Give each token the discounted sum of the token rewards from it to the end, as REINFORCE++ does."""
    return _discounted_sums(_token_rewards(trajectory, config), config.gamma)


def gae(trajectory: Trajectory, group: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    """Compute each token's generalized advantage estimate from the critic's values, as PPO does."""
    values = trajectory.values
    assert values is not None
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    errors = _token_rewards(trajectory, config) + config.gamma * next_values - values
    return _discounted_sums(errors, config.gamma * config.gae_lambda)


def distill(trajectory: Trajectory, group: Sequence[Trajectory], config: AlgorithmConfig) -> Tensor:
    """Return each token's advantage in on-policy distillation: the teacher's logprob less the policy's old one."""
    assert trajectory.teacher is not None and trajectory.old is not None
    return trajectory.teacher - trajectory.old


ESTIMATORS: dict[str, Estimator] = {f.__name__: f for f in (broadcast, leave_one_out, returns, gae, distill)}
assert set(ESTIMATORS) == set(get_args(EstimatorKey))


def _run_estimator(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> None:
    """Set the advantages of each in-loss trajectory, and with a critic its value targets."""
    chosen, batch = config.spec.estimator, tuple(in_loss(trajectories))
    estimator = functools.partial(call_estimator, chosen) if callable(chosen) else ESTIMATORS[chosen]
    for trajectory in trajectories:
        trajectory.batch = batch
    for group in by_group(t for t in trajectories if t.reward is not None):
        for trajectory in in_loss(group):
            trajectory.advantages = estimator(trajectory, group, config).clone().expand(trajectory.length)
            if trajectory.values is not None:
                trajectory.value_targets = gae(trajectory, group, config) + trajectory.values
    for trajectory in trajectories:
        trajectory.batch = ()  # a cycle would keep the step in memory until a garbage collection


def _token_rewards(trajectory: Trajectory, config: AlgorithmConfig) -> Tensor:
    """Return token rewards: −`reward_kl_coef` · (old − reference logprob), plus the normalized reward at the end.

    With `credit: process`, each reward is added where it was placed.
    """
    rewards = torch.zeros(trajectory.length, dtype=torch.float64)
    if config.reward_kl_coef:
        assert trajectory.old is not None and trajectory.reference is not None
        rewards -= config.reward_kl_coef * (trajectory.old - trajectory.reference)
    if trajectory.normalized_token_rewards is not None:
        return rewards + trajectory.normalized_token_rewards
    rewards[-1] += trajectory.normalized_reward
    return rewards


def _discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """Return, for each position t, the sum over k ≥ 0 of discount**k · terms[t + k]."""
    sums, reach = terms.numpy().copy(), 1
    while reach < len(sums):  # each round doubles the number of terms in a sum
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return torch.from_numpy(sums)


def whiten(trajectories: Sequence[Trajectory]) -> None:
    """Rescale the advantages to mean 0 and variance 1 over all tokens, or set them to 0 if they are all equal."""
    if not trajectories:
        return
    mean, least, greatest = _summarize_advantages(trajectories)
    std = math.sqrt(max(_squared_deviations(trajectories, mean) / sum(t.length for t in trajectories), 1e-8))
    flat = is_flat([least, greatest])
    for trajectory in trajectories:
        advantages = trajectory.advantages
        trajectory.advantages = torch.zeros_like(advantages) if flat else (advantages - mean) / std


def _penalize_turns(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> dict[str, float]:
    """Overwrite the advantages of each turn with an invalid tool call or else malformed thinking, and count those."""
    invalid, malformed = config.invalid_tool_call_advantage, config.malformed_thinking_advantage
    if invalid is None and malformed is None:
        return {}
    messages = invalid_calls = malformed_turns = 0
    for trajectory in trajectories:
        for turn, start, end in trajectory.turn_spans():
            messages += 1
            if turn.invalid_tool_call and invalid is not None:
                trajectory.advantages = trajectory.advantages.index_fill(0, torch.arange(start, end), invalid)
                invalid_calls += 1
            elif turn.malformed_thinking and malformed is not None:
                trajectory.advantages = trajectory.advantages.index_fill(0, torch.arange(start, end), malformed)
                malformed_turns += 1
    return {
        "num_assistant_messages": messages,
        "num_invalid_tool_calls": invalid_calls,
        "num_malformed_thinking": malformed_turns,
        "invalid_tool_call_rate": invalid_calls / max(messages, 1),
        "malformed_thinking_rate": malformed_turns / max(messages, 1),
    }


def _summarize_advantages(trajectories: Sequence[Trajectory]) -> tuple[float, float, float]:
    """Return the mean, the least and the greatest advantage over all tokens."""
    chunks = (concatenate(t.advantages for t in chunk) for chunk in in_chunks(trajectories))
    sums, least, greatest = torch.stack([torch.stack([chunk.sum(), *chunk.aminmax()]) for chunk in chunks]).unbind(1)
    return sums.sum().item() / sum(t.length for t in trajectories), least.min().item(), greatest.max().item()


def _squared_deviations(trajectories: Sequence[Trajectory], mean: float) -> float:
    """Return the sum over all tokens of (advantage − mean)²."""
    chunks = (concatenate(t.advantages for t in chunk) for chunk in in_chunks(trajectories))
    return sum((chunk - mean).square().sum().item() for chunk in chunks)


def _distillation_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    tokens, mean = sum(t.length for t in trajectories), _summarize_advantages(trajectories)[0]
    gaps = (
        concatenate(t.teacher for t in chunk) - concatenate(t.old for t in chunk) for chunk in in_chunks(trajectories)
    )
    return {
        "on_policy_distillation/teacher_student_logprob_gap_mean": sum(gap.sum().item() for gap in gaps) / tokens,
        "on_policy_distillation/adv_mean": mean,
        "on_policy_distillation/adv_std": math.sqrt(_squared_deviations(trajectories, mean) / max(tokens - 1, 1)),
    }
