"""Samples from the weights that servers already hold. It sends them prompts, and otherwise only reads."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import msgspec

from rlhf.config.recipe import Recipe
from rlhf.rollout.engine import Episode
from rlhf.rollout.urls import without_secrets
from rlhf.rollout.vllm.checks import require_room, require_usable
from rlhf.rollout.vllm.dispatch import Dispatcher
from rlhf.rollout.vllm.engine import open_clients
from rlhf.rollout.vllm.pool import Pool
from rlhf.rollout.vllm.server import NOT_VLLM, Server, ServerFault
from rlhf.runtime.event_loop import EventLoop, wait_for

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Card(msgspec.Struct):
    id: str
    root: str | None = None  # where it was loaded from
    parent: str | None = None  # an adapter's base
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Card]


class _ReadOnlyServer(Server):
    """It need not have vLLM's routes for weights."""

    _label: str | None = None
    _has_weight_routes = True
    _warned = False

    @property
    def max_tokens(self) -> int:
        return self._context

    async def handshake(self) -> None:
        try:
            cards = msgspec.convert(await self._knock("/v1/models"), _Listing).data
        except msgspec.ValidationError:
            cards = []
        if not cards or not cards[0].max_model_len:
            raise ServerFault(f"{NOT_VLLM}. For any other OpenAI-style API, use eval.endpoint")
        self._base, self._context = cards[0], cards[0].max_model_len
        self._adapters = [card for card in cards if card.parent]
        try:
            await self.confirm()
        except ServerFault as fault:
            if fault.status != HTTPStatus.NOT_FOUND:
                raise
            self._has_weight_routes = False

    async def confirm(self) -> None:
        # Only the first passes through the engine, and so shows that it hangs.
        await (super().confirm() if self._has_weight_routes else self._call("GET", "/health"))

    def _check_label(self, label: str) -> None:
        if self._label not in (None, label) and not self._warned:
            self._warned = True
            log.warning(
                "The weights of %s changed during the evaluation, from %r to %r, so the figures mix them.",
                *(without_secrets(self.url), self._label, label),
            )
        self._label = label

    def choose(self, name: str) -> None:
        """An adapter is sampled from only if `name` is its name or its folder."""
        names = (name, str(Path(name).expanduser().absolute()))
        self.model = next((card.id for card in self._adapters if card.id == name or card.root in names), None)

    def describe(self) -> str:
        text = f"{without_secrets(self.url)} serves {self._base.id}"
        if self._label not in (None, "default"):
            text += f", with weights that were sent to it as {self._label!r}"
        if self.model:
            return f"{text}, and its adapter {self.model}"
        unused = ", ".join(card.id for card in self._adapters)
        return f"{text}; its adapters are not scored: {unused}" if unused else text


class ServedEngine:
    """Every rank has one, and rank 0 alone connects it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._servers: list[_ReadOnlyServer] = []

    def connect(self, budget_key: str, budget: int, stack: ExitStack) -> None:
        """Raises InputError. Each server must have room for a prompt and `budget` more tokens."""
        rollout, key = self._recipe.rollout, os.environ.get("VLLM_API_KEY")

        async def check(server: Server) -> None:
            require_room(server, budget_key, budget)

        self._loop = loop = stack.enter_context(closing(EventLoop("episodes")))
        client, reusing = open_clients(loop, rollout.vllm.timeout, len(rollout.urls), stack)
        self._servers = [_ReadOnlyServer(url, client, key, reusing=reusing) for url in rollout.urls]
        loop.call(require_usable, self._servers, check)
        pool = loop.call(Pool, self._servers)
        stack.callback(loop.call, pool.close)
        for server in self._servers:
            server.choose(self._recipe.model.name)
            server.admit()
            loop.submit(pool.watch(server))
        loop.call(pool.open)
        self._dispatcher = Dispatcher(pool)

    def describe(self) -> str:
        headline = (
            f"Scoring the weights that the servers hold. model.name={self._recipe.model.name} gives only the "
            "tokenizer; eval.load_weights=true would replace their weights with its own."
        )
        return "\n  ".join([headline, *(server.describe() for server in self._servers)])

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        return functools.partial(wait_for, self._loop.submit(self._dispatcher.play(episodes)))

    def load(self, version: int) -> None:
        """The servers keep their weights."""

    def release(self) -> None:
        """They share no memory with this process."""
