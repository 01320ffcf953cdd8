"""A user's class with `reset`, `step` and perhaps `close`, made once for each episode."""

import inspect
from collections.abc import Callable
from typing import Any

from reward_server.signatures import signature
from rlhf.episodes.environment import AssistantTurn, Environment, Reply, Session
from rlhf.episodes.environments.seeding import seeded
from rlhf.episodes.user_calls import UserCode
from rlhf.types import Message, Prompt


class OwnClass(Environment):
    def __init__(self, factory: Callable[[], Any], code: UserCode) -> None:
        self._factory, self._code = factory, code

    def open(self) -> Session:
        return _Instance(self._factory, self._code)


class _Instance(Session):
    def __init__(self, factory: Callable[[], Any], code: UserCode) -> None:
        self._factory, self._code = factory, code
        self._held: list[Any] = []  # the only reference, so that its finalizer runs where it is let go

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        with seeded(seed):
            await self._code.call(lambda: self._held.append(self._factory()))
            wants_seed = "seed" in signature(self._held[0].reset).parameters
            return await self._call("reset", prompt, **{"seed": seed} if wants_seed else {})

    async def step(self, turn: AssistantTurn) -> Reply:
        reply = await self._call("step", turn.text)
        if not isinstance(reply, Reply):
            raise TypeError(f"step returned {type(reply).__name__}, not rlhf.Reply")
        return reply

    async def close(self) -> None:
        try:
            if self._held and hasattr(self._held[0], "close"):
                await self._call("close")
        finally:
            await self._code.call(self._held.clear)

    async def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(getattr(self._held[0], method)):
            return await self._code.call(getattr(self._held[0], method), *arguments, **keywords)

        def call() -> Any:
            return getattr(self._held[0], method)(*arguments, **keywords)

        call.__name__ = method
        return await self._code.call(call)
