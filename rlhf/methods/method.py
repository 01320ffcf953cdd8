"""A training method is a source of batches, a learner and an evaluator. The loop knows it by these calls alone.

Every rank makes each call. Batches and metrics exist on rank 0 only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlhf.evaluation.evaluator import Results
from rlhf.methods.rl.source import DataState


class BatchSource(Protocol):
    """One that reads its batches from a file has nothing to do in `sync`, `score`, `release` and `finish`."""

    state: DataState  # after the last batch that was taken

    def last_step(self, steps_done: int) -> int:
        """The step at which the run ends, as far as is known after the last batch that was taken."""

    def sync(self, steps_done: int) -> None:
        """Gives the engine the current weights."""

    def generate(self, step: int) -> None:
        """Adds a round of samples to the batch."""

    def score(self) -> None:
        """Waits for that round's rewards."""

    def has_batch(self) -> bool:
        """False while the step needs another round."""

    def release(self) -> None:
        """Gives back the memory that the engine shares with the trainer."""

    def take_batch(self) -> tuple[list[Any], dict[str, float]]:
        """The step's samples or examples, with its metrics."""

    def finish(self, steps_done: int) -> None:
        """After the run's last step."""


class Learns(Protocol):
    def learn(self, step: int, batch: Sequence[Any], /) -> dict[str, float]:
        """Updates the weights, and returns metrics."""


class Evaluates(Protocol):
    fingerprints: dict[str, str]  # of each held-out set's rows

    def evaluate(self, steps_done: int) -> Results:
        """Scores the held-out sets. Every rank gets the results."""


@dataclass(frozen=True)
class Method:
    source: BatchSource
    learner: Learns
    evaluator: Evaluates | None
