"""The record in which an RL step collects a sample's logprobs, advantages and weight."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rlhf.types import SAMPLER_LOGPROBS, Sample, TokenSequence

CHUNK_TOKENS = 2**16


@dataclass(eq=False)
class Trajectory:
    """A sample with the numbers that training computes for it. Each tensor has an entry for each sampled token.

    The tensors are float64, except that `old` is float32 if only an update's own pass computed it. Never change one in
    place, as an advantage that all tokens share is stored once.
    """

    sample: Sample
    reward: float | None  # after shaping; None keeps it out of the baseline
    in_loss: bool = True
    old: Tensor | None = None  # the policy's logprobs before the step's first update
    reference: Tensor | None = None  # the reference model's logprobs
    teacher: Tensor | None = None  # the teacher's logprobs
    values: Tensor | None = None  # the critic's values before the step's first update
    normalized_reward: float = 0.0
    advantages: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    value_targets: Tensor | None = None
    weight: float = 0.0  # of each of its tokens in the update's loss

    @property
    def group(self) -> str | int:
        return self.sample.group

    @cached_property
    def length(self) -> int:
        return self.sample.length

    @cached_property
    def segments(self) -> list[TokenSequence]:
        """The sample's token sequences to train on, without those that have no sampled token. There is at least one."""
        segments = self.sample.segments
        if len(segments) == 1:
            return segments
        return [segment for segment in segments if segment.length] or segments[:1]

    @property
    def sampler_logprobs(self) -> Tensor | None:
        """The sampler's logprobs in float32, or None for a replayed sample that has none."""
        columns = [segment.columns.get(SAMPLER_LOGPROBS) for segment in self.segments]
        if any(column is None for column in columns):
            return None
        parts = [torch.from_numpy(column) for column in columns]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def in_loss(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """Return the trajectories that no mask has taken out of the loss."""
    return [trajectory for trajectory in trajectories if trajectory.in_loss]


def in_chunks(trajectories: Iterable[Trajectory]) -> Iterator[list[Trajectory]]:
    """Yield the trajectories in lists of about `CHUNK_TOKENS` tokens, so that no statistic copies a whole step."""
    chunk, tokens = [], 0
    for trajectory in trajectories:
        chunk.append(trajectory)
        tokens += trajectory.length
        if tokens >= CHUNK_TOKENS:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def concatenate(tensors: Iterable[Tensor | None]) -> Tensor:
    """Concatenate tensors, of which none may be None. With no tensors, return an empty one."""
    parts = []
    for tensor in tensors:
        assert tensor is not None
        parts.append(tensor)
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)
