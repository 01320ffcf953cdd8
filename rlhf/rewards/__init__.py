"""From samples to rewards: verifiers over HTTP, and Python functions."""

from rlhf.rewards.scorer import Scorer, needs_reference

__all__ = ["Scorer", "needs_reference"]
