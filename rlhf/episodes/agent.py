"""Episodes that are driven by an outside agent, which talks to the policy only through an OpenAI-style URL."""

import asyncio
import inspect
import logging
import resource
from collections.abc import Awaitable
from typing import Any

from reward_server.signatures import signature
from rlhf.chat.codec import ChatCodec
from rlhf.config.environment import EnvironmentConfig
from rlhf.episodes.dialogue import Dialogue
from rlhf.episodes.environment import describe
from rlhf.episodes.gateway import Gateway, HiddenToolsCheck
from rlhf.episodes.patches import refusing_alarms
from rlhf.episodes.user_calls import Interruptible, call_on_thread
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import Deadline
from rlhf.runtime.text import WarnOnce
from rlhf.runtime.user_code import load_object

log = logging.getLogger(__name__)

KEY = "rollout.environment.agent"
MAX_AGENTS = 256
DESCRIPTORS_PER_AGENT = 12  # its listener, its event loop and a connection's two ends, and as many again to spare


class Agent:
    """The user's `agent(prompt, base_url)` function, which is called once for each episode.

    Each call gets its own thread, and an `async` one its own event loop, since agents mix blocking calls and `await`.
    """

    def __init__(self, config: EnvironmentConfig) -> None:
        assert config.agent
        self._function, self._timeout = load_object(config.agent, KEY), config.timeout
        try:
            signature(self._function).bind("prompt", "base_url")
        except TypeError:
            raise InputError(f"{KEY}={config.agent} should be a function agent(prompt, base_url)") from None
        self._warn_once = WarnOnce(log)
        self._tools_check = HiddenToolsCheck()
        descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.max_episodes = config.concurrency or max(1, min(MAX_AGENTS, descriptor_limit // DESCRIPTORS_PER_AGENT))

    async def play(self, dialogue: Dialogue, codec: ChatCodec) -> None:
        """Play one episode, and add the agent's reward. If the agent fails, the dialogue's sample is left unscored."""
        reward, error = await self._run(dialogue, codec)
        with dialogue.recording_failure():
            if error:
                raise error
            dialogue.add_reward(reward)

    async def _run(self, dialogue: Dialogue, codec: ChatCodec) -> tuple[float, Exception | None]:
        """Run the agent for one episode, and return its reward and its error or None. A sampler's error is raised.

        The reward is the agent's return value, or 0 if that is not a number.
        """
        deadline, prompt = Deadline(self._timeout), dialogue.sample.prompt.copy()

        def run() -> Any:
            result = self._function(prompt, gateway.url)
            return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result

        async with Gateway(dialogue, codec, deadline, self._tools_check) as gateway:
            with refusing_alarms(self._function):
                running = asyncio.create_task(call_on_thread(run, deadline, Interruptible("An agent", self._warn_once)))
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
            return 0.0, None  # the policy ran into the limit, so the episode is still scored
        if not has_turns:
            return 0.0, RunError(f"the agent ended without a turn: {gateway.last_error or 'it never called base_url'}")
        result = running.result()
        if isinstance(result, str) or not hasattr(result, "__float__"):
            return 0.0, None
        try:
            return float(result), None
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            return 0.0, error


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
