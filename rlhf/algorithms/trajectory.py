"""The record in which an RL step collects a sample's logprobs, advantages and weight."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.types import SAMPLER_LOGPROBS, TOKEN_REWARDS, Sample, TokenSequence, Turn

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
    normalized_reward: float = 0.0  # with `credit: process`, the sum of the next
    normalized_token_rewards: Tensor | None = None  # only with `credit: process`
    advantages: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    value_targets: Tensor | None = None
    weight: float = 0.0  # of each of its tokens in the update's loss
    # These are filled in only for a plug-in's estimator.
    entropy: Tensor | None = None  # of the policy before the step's first update
    columns: Mapping[str, Any] = field(default_factory=dict)  # its row of the data
    batch: tuple["Trajectory", ...] = field(default=(), repr=False)  # the step's trajectories that are in the loss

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

    @property
    def token_ids(self) -> Tensor:
        """The sampled tokens, in int64."""
        return torch.from_numpy(np.concatenate([one.response[one.actions] for one in self.segments], dtype=np.int64))

    @property
    def token_rewards(self) -> Tensor:
        """The reward that was earned at each sampled token, which is mostly 0. They add up to `reward`."""
        assert self.reward is not None
        return self.spread(*placed_rewards(self.sample, self.reward))

    @property
    def turns(self) -> list[tuple[int, int]]:
        """The (start, end) of each assistant turn among the sampled tokens. A plain response is one turn."""
        return [(start, end) for _, start, end in self.turn_spans() if end > start]

    def turn_spans(self) -> Iterator[tuple[Turn, int, int]]:
        """Yield each assistant turn with its start and end among the sampled tokens."""
        offset = 0
        for segment in self.segments:
            actions = segment.actions
            for turn in segment.turns or [Turn(0, len(segment.response))]:
                start, end = (offset + actions.searchsorted([turn.start, turn.end])).tolist()
                yield turn, start, end
            offset += len(actions)

    def spread(self, positions: list[int], values: list[float]) -> Tensor:
        """Return a tensor with `values` at these positions among the sampled tokens, and 0 at the others."""
        dense = np.zeros(self.length)
        if self.length:
            dense[positions] = values
        return torch.from_numpy(dense)


def placed_rewards(sample: Sample, reward: float) -> tuple[list[int], list[float]]:
    """Return the positions among a sample's sampled tokens at which rewards were placed, and those rewards.

    The last token always has one: what the others leave of `reward`, so any penalty on the whole sample lands there.
    """
    columns = [one.columns.get(TOKEN_REWARDS, np.full(one.length, np.nan)) for one in sample.segments]
    earlier = np.concatenate(columns)[:-1]
    positions = np.flatnonzero(~np.isnan(earlier))
    values = earlier[positions].tolist()
    return [*positions.tolist(), len(earlier)], [*values, reward - math.fsum(values)]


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
