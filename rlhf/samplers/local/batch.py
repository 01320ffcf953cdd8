"""The rows that the local engine decodes together, and the host's reading of their tokens."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.packing import to_device
from rlhf.samplers.interface import Completion, Request
from rlhf.samplers.local.cache import SharedPromptCache, upload
from rlhf.samplers.local.graphs import StepGraphs
from rlhf.samplers.local.step import GREEDY, Decoder, Draws, Rule, Step, draw_tokens
from rlhf.types import FinishReason, TokenIds

LAG_STEPS = 2  # that a GPU has queued while the host reads an earlier one's tokens


@dataclass(eq=False)
class Row:
    """A continuation that is being decoded."""

    request: Request
    answer: Callable[[Completion], None]
    rng: random.Random  # one for each row, so that the rest of the batch does not change its draws
    drawn: int = 0  # tokens, with those that the host has not read yet
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def context(self) -> TokenIds:
        """The prompt, and for a preempted row the tokens that it has sampled so far."""
        return np.concatenate([self.request.tokens, np.array(self.tokens, self.request.tokens.dtype)])

    @property
    def rule(self) -> Rule:
        return (self.request.top_k, self.request.top_p) if self.request.temperature else GREEDY

    def append(self, token: int, logprob: float) -> None:
        """Record a sampled token, and set `finish_reason` if it is the last."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.request.is_stopped_by(self.tokens):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.request.max_tokens:
            self.finish_reason = "length"


class Batch:
    """The rows that are being decoded, in the order of their slots in `cache`.

    With `graphs`, the host reads tokens a fixed number of steps late, so the device never waits for it. A row then runs
    a few steps past its stop, and those tokens are discarded.
    """

    def __init__(self, decoder: Decoder, cache: SharedPromptCache, graphs: StepGraphs | None) -> None:
        self._decoder, self._cache = decoder, cache
        self._run: Callable[[Step], Tensor] = graphs.run if graphs else Step.run
        self._lag = LAG_STEPS if graphs else 0
        self._table = torch.zeros(0, dtype=torch.float64, device=decoder.backbone.device)
        self._rules: tuple[Rule, ...] = ()
        self._rows: list[Row] = []
        self._unread: deque[_Download] = deque()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, waiting: list[Row]) -> int:
        """Prefill as many of the `waiting` rows as fit, from the first, and draw a token for each. Return how many.

        `waiting` must not be empty, and is not changed: the caller removes the rows that were added.
        """
        prompts, max_tokens = [row.context for row in waiting], max(row.request.max_tokens for row in waiting)
        if rows := waiting[: self._cache.can_add(prompts, max_tokens)]:
            hidden = self._cache.add(prompts[: len(rows)], max_tokens)
            self._rows += rows
            self._rules = tuple(sorted({row.rule for row in self._rows}, key=str))
            table = to_device(self._next_draws(rows, len(rows)), hidden.device, np.float64)
            drawn = draw_tokens(self._decoder, hidden, Draws(table, self._rules))
            self._cache.feed(drawn[0])
            self._unread.append(_Download(rows, drawn))
        return len(rows)

    def preempt(self) -> list[Row]:
        """Evict the rows with the fewest decoded tokens until the next step fits in the cache, and return them.

        They keep their tokens, so `add` can resume them.
        """
        preempted: list[Row] = []
        while not self._cache.can_advance():
            if self._unread:  # a row goes on from the tokens that the host has read
                self._read(0)
            else:
                preempted.insert(0, self._remove(self._cache.shortest_row()))
        return preempted

    def advance(self) -> None:
        """Start a step that draws the next token of every row."""
        view = self._cache.advance()
        self._table = upload(self._next_draws(self._rows, len(view.tokens)), self._table)
        drawn = self._run(Step(self._decoder, view, Draws(self._table, self._rules)))
        self._unread.append(_Download(self._rows.copy(), drawn))

    def collect(self) -> None:
        """Read sampled tokens back from the device, remove the rows that have ended, and call their `answer`.

        With CUDA graphs, the last `LAG_STEPS` steps stay unread while any row is left.
        """
        self._read(self._lag)
        if not self._rows:
            self._read(0)

    def _next_draws(self, rows: list[Row], slots: int) -> np.ndarray:
        """Take a random number from each row's generator, and return the `Draws.table`, padded to `slots` rows."""
        table = np.ones((3, slots))
        for row in rows:
            row.drawn += 1
        table.T[: len(rows)] = [
            (row.rng.random(), row.request.temperature or 1.0, self._rules.index(row.rule)) for row in rows
        ]
        return table

    def _read(self, lag: int) -> None:
        """Read all but the last `lag` downloads, and answer and remove the rows that have ended."""
        ended: list[tuple[Row, FinishReason]] = []
        while len(self._unread) > lag:
            for row, token, logprob in self._unread.popleft().wait():
                if not row.finish_reason:
                    row.append(int(token), logprob)
                    if row.finish_reason:
                        ended.append((row, row.finish_reason))
        for slot, row in reversed(list(enumerate(self._rows))):
            if row.finish_reason or row.drawn == row.request.max_tokens:
                self._remove(slot)
        for row, reason in reversed(ended):
            tokens, logprobs = np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32)
            row.answer(Completion(tokens=tokens, logprobs=logprobs, finish_reason=reason))

    def _remove(self, slot: int) -> Row:
        """Take a row out of the batch and the cache. The last row moves into its slot."""
        removed, self._rows[slot] = self._rows[slot], self._rows[-1]
        self._rows.pop()
        self._cache.replace_with_last(slot)
        return removed


class _Download:
    """The result of `draw_tokens` for `rows`, on its way to the host."""

    def __init__(self, rows: list[Row], drawn: Tensor) -> None:
        self._rows, self._drawn = rows, drawn.to("cpu", non_blocking=True, copy=True)
        self._arrived: Any = torch.cuda.current_stream(drawn.device).record_event() if drawn.is_cuda else None

    def wait(self) -> list[tuple[Row, float, float]]:
        """Wait for this copy but not for later steps, and return each row with its token and logprob."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return list(zip(self._rows, *self._drawn[:, : len(self._rows)].tolist(), strict=True))
