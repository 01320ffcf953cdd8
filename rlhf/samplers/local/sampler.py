"""The local engine: each rank decodes its share of the samples from a gathered copy of the weights."""

import asyncio
import functools
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from rlhf.config.recipe import Recipe
from rlhf.models.backbones import kernels, skeleton
from rlhf.models.families import family_of
from rlhf.models.heads import soft_capped
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import FrozenLinear
from rlhf.models.kernels.recurrence import accept_recurrence
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.samplers.interface import Completion, Episode, Request, Weights
from rlhf.samplers.local.cache import SharedPromptCache
from rlhf.types import FinishReason, TokenIds

T = TypeVar("T")

_UNFILTERED = (None, 1.0)  # the top-k and top-p that keep every token


@dataclass
class _Row:
    """A continuation that is being decoded."""

    request: Request
    episode: "_RunningEpisode[Any]"
    rng: random.Random  # one for each row, so that the rest of the batch does not change its draws
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def context(self) -> TokenIds:
        """The prompt, and for a preempted row the tokens that it has sampled so far."""
        return np.concatenate([self.request.tokens, np.array(self.tokens, self.request.tokens.dtype)])


class LocalEngine:
    """An engine that decodes in the trainer's own process, with continuous batching.

    Episodes run on an event loop in another thread. Their requests are decoded by the thread that waits for them.
    """

    def __init__(
        self,
        recipe: Recipe,
        model_config: Any,
        weights: Weights,
        device: torch.device,
        max_episodes: int | None = None,
        cache_bytes: float = math.inf,
    ) -> None:
        """Set the engine up without a model, which `load` makes. At most `max_episodes` episodes run at once.

        `cache_bytes` bounds the key-value cache, and so decides which rows share a batch and how their logits round.
        It must not be measured from the free memory, or a resumed run would sample other tokens.
        """
        self._weights, self._device, self._cache_bytes = weights, device, cache_bytes
        self._batch_size = min(recipe.rollout.local_batch_size, max_episodes or recipe.rollout.local_batch_size)
        self._prefill_tokens = recipe.train.micro_batch_budget
        self._config, family = model_config.get_text_config(), family_of(model_config)
        self._logit_divisor, self._logit_cap = family.logit_divisor(self._config), family.logit_cap(self._config)
        self._backbone: Any = None
        self._head: Any = None
        self._loop = EventLoop("episodes")

    def close(self) -> None:
        self._loop.close()

    def load(self, version: int) -> None:
        """Gather the current weights into a model without ZeRO's hooks, so that ranks decode independently."""
        backbone = skeleton(self._config, AutoModel, **kernels(self._device.type == "cuda"))
        weights = {name.removeprefix("model."): tensor for name, tensor in self._weights.module_weights()}
        embedding = next(name for name, module in backbone.named_modules() if module is backbone.get_input_embeddings())
        head = weights.pop("lm_head.weight", weights[f"{embedding}.weight"])
        for name, module in list(backbone.named_modules()):
            if type(module) is nn.Linear:
                linear = FrozenLinear(weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias", None))
                backbone.set_submodule(name, linear)
            for buffer, _ in list(module.named_buffers(recurse=False)):
                module.register_buffer(buffer, weights.pop(f"{name}.{buffer}".lstrip(".")), persistent=False)
        backbone.load_state_dict(weights, assign=True)
        accept_recurrence(backbone)
        fuse_layers(backbone, config=self._config)
        self._backbone, self._head = backbone.eval(), FrozenLinear(head, None)

    def release(self) -> None:
        """Free the gathered copy of the weights."""
        self._backbone = self._head = None

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        """Return a function that runs `episodes` to their ends, and returns their results in order."""
        return functools.partial(self._play, episodes)

    @torch.inference_mode()
    def _play(self, episodes: Sequence[Episode[T]]) -> list[T]:
        """Decode one token for every row of the batch at a time, and refill it with the episodes' next requests."""
        cache = SharedPromptCache(self._backbone, self._prefill_tokens, self._cache_bytes)
        rows: list[_Row] = []
        waiting: list[_Row] = []  # for memory in the cache
        with closing(_Scheduler(episodes, self._batch_size, self._loop)) as scheduler:
            while True:
                while not cache.can_advance():  # preempt the row that is cheapest to compute again
                    waiting.insert(0, _remove(rows, cache, cache.shortest_row()))
                hidden = [cache.advance([row.tokens[-1] for row in rows])] if rows else []
                # A refill waits for environments and lays the prompts out anew, so it is put off until many can join.
                if len(scheduler.idle) >= min(len(rows), (self._batch_size - len(waiting)) / 4):
                    waiting += scheduler.take_requests()
                    if waiting:
                        prompts = [row.context for row in waiting]
                        max_tokens = max(row.request.max_tokens for row in waiting)
                        if count := cache.can_add(prompts, max_tokens):
                            hidden.append(cache.add(prompts[:count], max_tokens))
                            rows, waiting = rows + waiting[:count], waiting[count:]
                if not rows:
                    return scheduler.results()
                logits = soft_capped(self._head(torch.cat(hidden)), self._logit_cap)
                for slot, completion in reversed(_append_tokens(rows, logits, self._logit_divisor)):
                    scheduler.answer(_remove(rows, cache, slot).episode, completion)


def _remove(rows: list[_Row], cache: SharedPromptCache, slot: int) -> _Row:
    """Take a row out of the batch and the cache. The last row moves into its slot."""
    removed, rows[slot] = rows[slot], rows[-1]
    rows.pop()
    cache.replace_with_last(slot)
    return removed


def _append_tokens(rows: list[_Row], logits: Tensor, divisor: float) -> list[tuple[int, Completion]]:
    """Sample the next token of each row and append it. Return the slot and the completion of each row that ends."""
    ended = []
    for slot, (row, token, logprob) in enumerate(zip(rows, *_draw_tokens(logits, rows, divisor), strict=True)):
        row.tokens.append(token)
        row.logprobs.append(logprob)
        stopped = row.request.is_stopped_by(row.tokens)
        if stopped or len(row.tokens) == row.request.max_tokens:
            tokens, logprobs = np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32)
            reason: FinishReason = "stop" if stopped else "length"
            ended.append((slot, Completion(tokens=tokens, logprobs=logprobs, finish_reason=reason)))
    return ended


def _draw_tokens(logits: Tensor, rows: list[_Row], divisor: float) -> tuple[list[int], list[float]]:
    """Draw a token for each row from `logits`, [rows, vocabulary], and return the tokens and their logprobs.

    Each row has its own temperature, top-k and top-p. `divisor` is the model's own scale of its logits.
    """
    temperatures = [row.request.temperature for row in rows]
    scale = torch.tensor([divisor * (temperature or 1.0) for temperature in temperatures], device=logits.device)
    logprobs = (logits / scale[:, None]).log_softmax(1)
    filters = [(row.request.top_k, row.request.top_p) if row.request.temperature else _UNFILTERED for row in rows]
    for setting in set(filters) - {_UNFILTERED}:
        slots = [slot for slot, own in enumerate(filters) if own == setting]
        logprobs[slots] = apply_top_k_top_p(logprobs[slots], *setting)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    draws = torch.tensor([[row.rng.random()] for row in rows], dtype=torch.float64, device=logits.device)
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    if not all(temperatures):
        greedy = torch.tensor([[temperature == 0] for temperature in temperatures], device=logits.device)
        tokens = torch.where(greedy, logprobs.argmax(1, keepdim=True), tokens)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def apply_top_k_top_p(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Filter `logprobs`, [rows, vocabulary], by top-k and then top-p, and renormalize. Ties with the k-th stay."""
    if top_k and top_k < logprobs.shape[1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ranked, order = logprobs.sort(descending=True, stable=True)
        probabilities = ranked.softmax(1, dtype=torch.float64)
        is_beyond = probabilities.cumsum(1) - probabilities >= top_p  # the likelier tokens reach top_p without it
        logprobs = logprobs.scatter(1, order, ranked.masked_fill(is_beyond, -math.inf))
    return logprobs.log_softmax(1)


class _RunningEpisode(Generic[T]):
    """An episode on the event loop, and its `Sampler`, which passes its requests one at a time to the engine."""

    def __init__(self, episode: Episode[T], loop: EventLoop) -> None:
        self.requests: SimpleQueue[tuple[Request, Future[Completion]] | None] = SimpleQueue()  # None once it has ended
        self.completion: Future[Completion]  # of the request that is being decoded
        self.result = loop.submit(episode(self))
        self.result.add_done_callback(lambda _: self.requests.put(None))

    async def sample(self, request: Request) -> Completion:
        completion: Future[Completion] = Future()
        self.requests.put((request, completion))
        return await asyncio.wrap_future(completion)


class _Scheduler(Generic[T]):
    """Keeps up to `max_running` episodes running, and hands their requests to the engine in a fixed order.

    It waits for each episode in turn and never polls, so the time that a tool takes cannot change a batch.
    """

    def __init__(self, episodes: Sequence[Episode[T]], max_running: int, loop: EventLoop) -> None:
        self._unstarted, self._loop = deque(episodes), loop
        self._started: list[_RunningEpisode[T]] = []
        self.idle: deque[_RunningEpisode[T]] = deque()  # the running episodes that have no row
        for _ in range(min(max_running, len(episodes))):
            self._start_next()

    def take_requests(self) -> list[_Row]:
        """Wait for every idle episode's next request, and return a row for each. A new one replaces one that ends."""
        rows = []
        while self.idle:
            episode = self.idle.popleft()
            if queued := episode.requests.get():
                request, episode.completion = queued
                if episode.completion.set_running_or_notify_cancel():
                    rows.append(_Row(request, episode, random.Random(request.seed)))
                else:  # its agent has cancelled the request
                    self.idle.appendleft(episode)
            else:
                wait_for(episode.result)  # raises its error
                self._start_next()
        return rows

    def answer(self, episode: _RunningEpisode[T], completion: Completion) -> None:
        """Resume `episode` with the completion of its request."""
        episode.completion.set_result(completion)
        self.idle.append(episode)

    def results(self) -> list[T]:
        return [wait_for(episode.result) for episode in self._started]

    def close(self) -> None:
        """Cancel the episodes that are still running."""
        for episode in self._started:
            episode.result.cancel()

    def _start_next(self) -> None:
        if self._unstarted:
            self._started.append(_RunningEpisode(self._unstarted.popleft(), self._loop))
            self.idle.append(self._started[-1])
