"""The training methods: online RL, SFT, reward models and DPO, written on the trainer, the sampler and the scorer.

To the loop, a method is a source of batches and a learner.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from rlhf.runs.state import DataState
from rlhf.runtime.clock import Clock

Metrics = dict[str, float]


class BatchSource(Protocol):
    """Supplies each step's batch: scored samples in RL, and rows of a data set otherwise."""

    state: DataState  # after the latest batch

    def next_batch(self, step: int, clock: Clock) -> tuple[list[Any], Metrics]:
        """Return the batch of `step` and its metrics. `clock` times the stages that it takes."""

    def last_step(self, steps_done: int) -> int:
        """Return the step at which the run ends, as far as is known after the latest batch."""


class Learner(Protocol):
    """Updates the weights from a batch."""

    def learn(self, step: int, batch: Sequence[Any], /) -> Metrics: ...
