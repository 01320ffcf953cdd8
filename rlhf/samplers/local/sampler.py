"""The local engine: each rank decodes its share of the samples from a gathered copy of the weights."""

import asyncio
import functools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from rlhf.config.recipe import Recipe
from rlhf.models.backbones import kernels, skeleton
from rlhf.models.families import family_of
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import FrozenLinear
from rlhf.models.kernels.recurrence import accept_recurrence
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.samplers.interface import Completion, Episode, Request
from rlhf.samplers.local.batch import Batch, Row
from rlhf.samplers.local.cache import SharedPromptCache
from rlhf.samplers.local.graphs import StepGraphs, graphs_for
from rlhf.samplers.local.prefill import CachedPrompt, prefill
from rlhf.samplers.local.step import Decoder

T = TypeVar("T")

WARM_UP_TOKENS = 200  # about a batch's rows, and unlike any width of a model


class ModuleWeights(Protocol):
    """The part of `Weights` that the local engine uses."""

    def module_weights(self) -> Iterator[tuple[str, Tensor]]: ...


class LocalEngine:
    """An engine that decodes in the trainer's own process, with continuous batching.

    Episodes run on an event loop in another thread. Their requests are decoded by the thread that waits for them.
    """

    def __init__(
        self,
        recipe: Recipe,
        model_config: Any,
        weights: ModuleWeights,
        device: torch.device,
        max_episodes: int | None = None,
        cache_bytes: float = math.inf,
        graphs: StepGraphs | None = None,
        compile: bool = False,
    ) -> None:
        """Set the engine up without a model, which `load` makes. At most `max_episodes` episodes run at once.

        `cache_bytes` bounds the key-value cache, and so decides which rows share a batch and how their logits round.
        It must not be measured from the free memory, or a resumed run would sample other tokens.

        `graphs` runs the steps, in padded shapes and ahead of the host. By default only a GPU has them. With
        them, `compile` fuses many of a step's kernels. Set it only if such layers passed the trainer's check.
        """
        self._weights, self._device, self._cache_bytes = weights, device, cache_bytes
        self._batch_size = min(recipe.rollout.local_rows, max_episodes or recipe.rollout.local_rows)
        self._prefill_tokens = recipe.train.micro_batch_budget
        self._config, family = model_config.get_text_config(), family_of(model_config)
        self._logit_divisor, self._logit_cap = family.logit_divisor(self._config), family.logit_cap(self._config)
        self._backbone: Any = None
        self._head: Any = None
        self._graphs = graphs or graphs_for(device)
        self._compile = compile and self._graphs is not None
        self._is_warm = not self._compile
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
        fuse_layers(backbone, self._compile, self._config)
        self._backbone, self._head = backbone.eval(), FrozenLinear(head, None)
        if not self._is_warm:
            # Compiled kernels are chosen for the first size that they see, which a resume must not change.
            with torch.inference_mode():
                prefill(backbone, [CachedPrompt(np.zeros(WARM_UP_TOKENS, np.int32))], [], WARM_UP_TOKENS)
            self._is_warm = True

    def release(self) -> None:
        """Free the gathered copy of the weights."""
        self._backbone = self._head = None

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        """Return a function that runs `episodes` to their ends, and returns their results in order."""
        return functools.partial(self._play, episodes)

    @torch.inference_mode()
    def _play(self, episodes: Sequence[Episode[T]]) -> list[T]:
        """Decode one token for every row of the batch at a time, and refill it with the episodes' next requests."""
        cache = SharedPromptCache(self._backbone, self._prefill_tokens, self._cache_bytes, bucketed=bool(self._graphs))
        batch = Batch(Decoder(self._backbone, self._head, self._logit_divisor, self._logit_cap), cache, self._graphs)
        waiting: list[Row] = []  # for memory in the cache
        with closing(_Scheduler(episodes, self._batch_size, self._loop)) as scheduler, ExitStack() as cleanup:
            if self._graphs:  # a graph ends with its cache, whose memory the trainer needs
                cleanup.callback(self._graphs.clear)
            while True:
                waiting = batch.preempt() + waiting
                if batch:
                    batch.advance()
                # A refill waits for environments and lays the prompts out anew, so it is put off until many can join.
                if len(scheduler.idle) >= min(len(batch), (self._batch_size - len(waiting)) / 4):
                    waiting += scheduler.take_requests()
                    if waiting:
                        del waiting[: batch.add(waiting)]
                if not batch:
                    return scheduler.results()
                batch.collect()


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

    def take_requests(self) -> list[Row]:
        """Wait for every idle episode's next request, and return a row for each. A new one replaces one that ends."""
        rows = []
        while self.idle:
            episode = self.idle.popleft()
            if queued := episode.requests.get():
                request, episode.completion = queued
                if episode.completion.set_running_or_notify_cancel():
                    rows.append(Row(request, functools.partial(self._answer, episode), random.Random(request.seed)))
                else:  # its agent has cancelled the request
                    self.idle.appendleft(episode)
            else:
                wait_for(episode.result)  # raises its error
                self._start_next()
        return rows

    def _answer(self, episode: _RunningEpisode[T], completion: Completion) -> None:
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
