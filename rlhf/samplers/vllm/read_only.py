"""Evaluates the weights that vLLM servers already hold. It sends them prompts, and changes nothing on them."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from reward_server.secrets import without_secrets
from rlhf.config.recipe import Recipe
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.samplers.interface import Episode
from rlhf.samplers.vllm.checks import require_context, require_usable
from rlhf.samplers.vllm.http_client import COMPLETIONS, NOT_VLLM, Server, ServerFault
from rlhf.samplers.vllm.router import Router, RouterSampler, open_sessions

T = TypeVar("T")


_TRIAL_TEXT = "The quick brown fox jumps over the lazy dog"


class _Card(msgspec.Struct):
    id: str
    root: str | None = None  # where it was loaded from
    parent: str | None = None  # an adapter's base
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Card]


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class _ReadOnlyServer(Server):
    """A server that is only sampled from, and so need not have vLLM's routes for weights."""

    _label: str | None = None
    _has_weight_routes = True
    _new_label: str | None = None  # if its weights changed

    @property
    def max_tokens(self) -> int:
        return self._context

    async def handshake(self) -> None:
        try:
            cards = msgspec.convert(await self._get_quickly("/v1/models"), _Listing).data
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

    async def require_tokenizer(self, tokenizer: Any, name: str) -> None:
        """Raise ServerFault if the server tokenizes otherwise than `tokenizer`, since prompts are sent as token ids."""
        body = {"prompt": _TRIAL_TEXT, "max_tokens": 1, "add_special_tokens": False, "return_token_ids": True}
        try:
            reply = await self._call("POST", COMPLETIONS, data=msgspec.json.encode(body))
            theirs = msgspec.json.decode(reply, type=_Completion).choices[0].prompt_token_ids
        except (ServerFault, msgspec.DecodeError):
            return  # it may have been started without a tokenizer
        ours = tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False)
        if tokenizer.decode(theirs).split() != tokenizer.decode(ours).split():
            raise ServerFault(
                f"it serves {self._base.id}, which has another tokenizer than model.name={name}. "
                "Name the served model in model.name"
            )

    def _check_label(self, label: str) -> None:
        if self._label is None:
            self._label = label
        elif label != self._label:
            self._new_label = label

    def require_same_weights(self) -> None:
        """Raise RunError if the server's weight version has changed since it was first read."""
        if self._new_label is not None:
            raise RunError(
                f"The weights of {without_secrets(self.url)} changed during the evaluation, from {self._label!r} to "
                f"{self._new_label!r}, so no figure would be of one model. Use a server that no run is training."
            )

    def choose_adapter(self, name: str) -> None:
        """Make later requests use the loaded adapter whose name or folder is `name`, or else the base model."""
        names = (name, str(Path(name).expanduser().absolute()))
        self.model = next((card.id for card in self._adapters if card.id == name or card.root in names), None)

    def held_model(self) -> str:
        """Return a description of the model, weight version and adapter that are sampled from."""
        text = self._base.id
        if self._base.root not in (None, text):  # --served-model-name may be any alias
            text += f" ({self._base.root})"
        if self._label not in (None, "default"):
            text += f", with weights that were sent to it as {self._label!r}"
        return f"{text}, and its adapter {self.model}" if self.model else text

    def describe(self) -> str:
        text = f"{without_secrets(self.url)} serves {self.held_model()}"
        if self.model:
            return text
        unused = ", ".join(card.id for card in self._adapters)
        return f"{text}; its adapters are not scored: {unused}" if unused else text


class ServedEngine:
    """An engine on the servers in `rollout.urls`, which keep the weights that they have."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._servers: list[_ReadOnlyServer] = []

    def connect(self, budget_key: str, budget: int, tokenizer: Any, stack: ExitStack) -> None:
        """Connect to `rollout.urls` until `stack` closes.

        Raise InputError unless all hold one model, tokenize as `tokenizer` does, and have a context longer than
        `budget`, a response's most tokens. `budget_key` names that setting in the error.
        """
        rollout, key = self._recipe.rollout, os.environ.get("VLLM_API_KEY")

        async def check(server: Server) -> None:
            assert isinstance(server, _ReadOnlyServer)
            require_context(server, budget_key, budget)
            await server.require_tokenizer(tokenizer, self._recipe.model.name)

        self._loop = loop = stack.enter_context(closing(EventLoop("episodes")))
        client, keep_alive = open_sessions(loop, rollout.vllm.timeout, len(rollout.urls), stack)
        self._servers = [_ReadOnlyServer(url, client, key, keep_alive=keep_alive) for url in rollout.urls]
        loop.call(require_usable, self._servers, check)
        router = loop.call(Router, self._servers)
        stack.callback(loop.call, router.close)
        for server in self._servers:
            server.choose_adapter(self._recipe.model.name)
            server.admit()
            loop.submit(router.watch(server))
        if len({server.held_model() for server in self._servers}) > 1:
            lines = [server.describe() for server in self._servers]
            raise InputError("\n  ".join(["rollout.urls hold different models. Name only those of one.", *lines]))
        loop.call(router.open)
        self._sampler = RouterSampler(router)

    def model(self) -> str:
        return self._servers[0].held_model()

    def describe(self) -> str:
        headline = (
            f"Scoring the weights that the servers hold. model.name={self._recipe.model.name} gives only the "
            "tokenizer; eval.load_weights=true would replace their weights with its own."
        )
        return "\n  ".join([headline, *(server.describe() for server in self._servers)])

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        future = self._loop.submit(self._sampler.play(episodes))

        def wait() -> list[T]:
            results = wait_for(future)
            for server in self._servers:
                server.require_same_weights()
            return results

        return wait

    def load(self, version: int) -> None:
        """Do nothing, since the servers keep their weights."""

    def release(self) -> None:
        """Do nothing, since the servers share no memory with this process."""
