"""The embedded engine: each rank decodes its share of the samples from a gathered copy of the weights."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from rlhf.config.recipe import Recipe
from rlhf.models.backbones import kernels, skeleton
from rlhf.models.families import family_of
from rlhf.models.heads import soft_capped
from rlhf.models.kernels.fused_layers import fuse_attention
from rlhf.models.kernels.linear import FrozenLinear
from rlhf.models.kernels.recurrence import accept_recurrence
from rlhf.runtime.event_loop import EventLoop
from rlhf.samplers.interface import Completion, Episode, Request, Weights
from rlhf.samplers.local.cache import SharedPromptCache
from rlhf.samplers.local.lanes import Lane, Lanes
from rlhf.types import FinishReason, TokenIds

T = TypeVar("T")

_WHOLE = (None, 1.0)  # the top-k and top-p that cut nothing off


@dataclass
class _Row:
    """A continuation that is being decoded."""

    request: Request
    lane: Lane[Any]
    draws: random.Random  # its own, so that what else is in the batch does not change it
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def context(self) -> TokenIds:
        """The prompt, and for a preempted row the tokens that it has sampled so far."""
        return np.concatenate([self.request.tokens, np.array(self.tokens, self.request.tokens.dtype)])


class LocalEngine:
    """Decodes on the thread that waits for the episodes, which run on a loop beside it."""

    def __init__(
        self,
        recipe: Recipe,
        model_config: Any,
        weights: Weights,
        device: torch.device,
        max_episodes: int | None = None,
        cache_bytes: float = math.inf,
    ) -> None:
        """The engine waits for every episode that it has begun, so it begins at most `max_episodes` at once.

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
        """The copy has none of ZeRO's hooks, so ranks decode independently."""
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
        fuse_attention(backbone, self._config, compile=False)
        self._backbone, self._head = backbone.eval(), FrozenLinear(head, None)

    def release(self) -> None:
        self._backbone = self._head = None

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        return functools.partial(self._play, episodes)

    @torch.inference_mode()
    def _play(self, episodes: Sequence[Episode[T]]) -> list[T]:
        width = min(self._batch_size, len(episodes))
        cache = SharedPromptCache(self._backbone, self._prefill_tokens, self._cache_bytes)
        rows: list[_Row] = []
        waiting: list[_Row] = []  # for room in the cache
        with closing(Lanes(episodes, width, self._loop)) as lanes:
            while True:
                while not cache.can_advance():  # preempt the row that is cheapest to compute again
                    waiting.insert(0, _remove(rows, cache, cache.shortest_row()))
                hidden = [cache.advance([row.tokens[-1] for row in rows])] if rows else []
                # A refill waits for environments and lays the prompts out anew, so it is put off until many can join.
                if len(lanes.idle) >= min(len(rows), (self._batch_size - len(waiting)) / 4):
                    waiting += [_Row(one, lane, random.Random(one.seed)) for lane, one in lanes.take_requests()]
                    if waiting:
                        prompts = [row.context for row in waiting]
                        max_tokens = max(row.request.max_tokens for row in waiting)
                        if count := cache.can_add(prompts, max_tokens):
                            hidden.append(cache.add(prompts[:count], max_tokens))
                            rows, waiting = rows + waiting[:count], waiting[count:]
                if not rows:
                    return lanes.results()
                logits = soft_capped(self._head(torch.cat(hidden)), self._logit_cap)
                for slot, completion in reversed(_extend(rows, logits, self._logit_divisor)):
                    lanes.answer(_remove(rows, cache, slot).lane, completion)


def _remove(rows: list[_Row], cache: SharedPromptCache, slot: int) -> _Row:
    """Take a row out of the batch and the cache. The last row moves into its slot."""
    removed, rows[slot] = rows[slot], rows[-1]
    rows.pop()
    cache.replace_with_last(slot)
    return removed


def _extend(rows: list[_Row], logits: Tensor, divisor: float) -> list[tuple[int, Completion]]:
    """Gives each row a token. Returns the rows that it ends."""
    ended = []
    for slot, (row, token, logprob) in enumerate(zip(rows, *_sample(logits, rows, divisor), strict=True)):
        row.tokens.append(token)
        row.logprobs.append(logprob)
        stopped = row.request.is_stopped_by(row.tokens)
        if stopped or len(row.tokens) == row.request.max_tokens:
            tokens, logprobs = np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32)
            reason: FinishReason = "stop" if stopped else "length"
            ended.append((slot, Completion(tokens=tokens, logprobs=logprobs, finish_reason=reason)))
    return ended


def _sample(logits: Tensor, rows: list[_Row], divisor: float) -> tuple[list[int], list[float]]:
    """One draw a row, by a search in its cumulative distribution."""
    temperatures = [row.request.temperature for row in rows]
    scale = torch.tensor([divisor * (temperature or 1.0) for temperature in temperatures], device=logits.device)
    logprobs = (logits / scale[:, None]).log_softmax(1)
    cuts = [(row.request.top_k, row.request.top_p) if row.request.temperature else _WHOLE for row in rows]
    for cut in set(cuts) - {_WHOLE}:
        slots = [slot for slot, own in enumerate(cuts) if own == cut]
        logprobs[slots] = likeliest(logprobs[slots], *cut)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    draws = torch.tensor([[row.draws.random()] for row in rows], dtype=torch.float64, device=logits.device)
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    if not all(temperatures):
        greedy = torch.tensor([[temperature == 0] for temperature in temperatures], device=logits.device)
        tokens = torch.where(greedy, logprobs.argmax(1, keepdim=True), tokens)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def likeliest(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Each row's distribution over the tokens that top-k and then top-p leave. Ties with the k-th token stay."""
    if top_k and top_k < logprobs.shape[1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ranked, order = logprobs.sort(descending=True, stable=True)
        shares = ranked.softmax(1, dtype=torch.float64)
        is_beyond = shares.cumsum(1) - shares >= top_p  # the likelier tokens hold enough without it
        logprobs = logprobs.scatter(1, order, ranked.masked_fill(is_beyond, -math.inf))
    return logprobs.log_softmax(1)
