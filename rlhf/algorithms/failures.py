"""Keeps a response from gaining by breaking off its episode or its scoring.

Both rules change the raw reward before it is logged, so that a replay of the log makes the same update.
"""

from collections.abc import Sequence

from rlhf.types import Sample, by_group

_NOTE = "adjusted reward"  # a key of `details`, whose other keys are the names of rewards


def settle_failures(samples: Sequence[Sample]) -> None:
    """Compare each sample with its group, or with the whole round where a group is a single sample."""
    groups = by_group(samples)
    for peers in groups if len(groups) < len(samples) else [list(samples)]:
        _charge_unfinished(peers)
        _rank_failures_last(peers)


def _charge_unfinished(peers: list[Sample]) -> None:
    """Give an unfinished episode at least the penalties of any peer that played more turns, or ended on a penalty.

    Only penalties are compared, so an episode that earns more by lasting until a limit keeps its lead.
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
                sample.details[_NOTE] = f"{escaped:g} for the penalties that it escaped by ending early"


def _rank_failures_last(peers: list[Sample]) -> None:
    """Give a sample whose response caused a failure the worst reward of its peers, and at most its own, or 0.

    Where all have failed, the row or an outage is the likelier cause, and they stay as they are.
    """
    rewards = [sample.reward for sample in peers if sample.reward is not None]
    if not any(sample.failure is None and sample.reward is not None for sample in peers):
        return
    for sample in peers:
        if sample.failure == "response" and (worst := min(*rewards, sample.reward or 0.0)) != sample.reward:
            sample.reward = worst
            sample.details[_NOTE] = f"set to {worst:g}, so that its failure earns no more than its group's worst"
