"""Plays an episode with an outside agent, which knows only the URL of a chat route."""

import asyncio
import inspect
import os
import resource
from collections.abc import Awaitable
from typing import Any

from reward_server.signatures import signature
from rlhf.chat.codec import ChatCodec
from rlhf.config.recipe import EnvironmentConfig
from rlhf.episodes.abandoned import Interruptible, call_on_thread
from rlhf.episodes.alarms import refusing_alarms, watch_alarms
from rlhf.episodes.blame import describe
from rlhf.episodes.dialogue import Dialogue
from rlhf.episodes.gateway import HOST, Gateway
from rlhf.runtime.deadline import Deadline
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.user_code import load_object

KEY = "rollout.environment.agent"
MAX_AGENTS = 256
DESCRIPTORS = 12  # for each: its listener, its event loop and a connection's two ends, and as many for others


class Agent:
    """Each episode has a thread, and an `async` agent a loop on it, as agents mix blocking calls and `await`."""

    def __init__(self, config: EnvironmentConfig) -> None:
        assert config.agent
        _bypass_proxies()
        watch_alarms()
        self._function, self._timeout = load_object(config.agent, KEY), config.timeout
        try:
            signature(self._function).bind("prompt", "base_url")
        except TypeError:
            raise InputError(f"{KEY}={config.agent} should be a function agent(prompt, base_url)") from None
        self._warned: set[str] = set()
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // DESCRIPTORS
        self.max_episodes = config.concurrency or max(1, min(MAX_AGENTS, room))

    async def play(self, dialogue: Dialogue, codec: ChatCodec) -> tuple[float, Exception | None]:
        """The agent's reward, and its failure if it had one. An engine's failure is raised."""
        deadline, prompt = Deadline(self._timeout), dialogue.sample.prompt.copy()

        def run() -> Any:
            result = self._function(prompt, gateway.url)
            return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result

        async with Gateway(dialogue, codec, deadline) as gateway:
            with refusing_alarms(self._function):
                running = asyncio.create_task(call_on_thread(run, deadline, Interruptible("An agent", self._warned)))
                try:
                    await asyncio.wait([running, gateway.failure], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    running.cancel()
            if gateway.failure.done():
                raise gateway.failure.result()
        error, has_turns = running.exception(), len(dialogue.transcript) > 0
        if isinstance(error, TimeoutError) and deadline.has_passed:
            return 0.0, TimeoutError(
                f"the agent got no turn for {self._timeout:g} s, and did not end. If agents wait for a pool or a lock "
                "that they share, set rollout.environment.concurrency to its size."
            )
        if isinstance(error, Exception):
            if not (gateway.is_at_limit and has_turns):
                return 0.0, error
            dialogue.sample.details["agent"] = f"at a limit, {describe(error)}"
            return 0.0, None  # that is the policy's doing, and is scored
        if not has_turns:
            return 0.0, RunError(f"the agent ended without a turn: {gateway.last_error or 'it never called base_url'}")
        result = running.result()
        try:
            return float(result) if hasattr(result, "__float__") and not isinstance(result, str) else 0.0, None
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            return 0.0, error


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _bypass_proxies() -> None:
    """HTTP clients would send even a loopback request to `HTTP_PROXY`."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{hosts},{HOST}".lstrip(",")
