"""The interface between an episode and its environment, and the classification of an environment's failures.

`environments/` adapts each kind of environment that users bring to this interface.
"""

import socket
from dataclasses import dataclass
from typing import Any

from reward_server.secrets import redact
from rlhf.chat.rendering import Tools
from rlhf.runtime.errors import InputError, RunError
from rlhf.types import Failure, Message, Prompt, Sample

_MAX_CAUSES = 16  # a chain of exceptions can be circular


@dataclass(frozen=True)
class Reply:
    """An environment's answer to one assistant turn."""

    content: str | list[Message] = ""  # text is a user message; not shown to the model once `done`
    done: bool = False
    reward: float | None = 0.0  # added to the sample's reward; None leaves the sample unscored
    mask_sample: bool = False  # keep the sample in its group's baseline, but out of the loss
    invalid_tool_call: bool = False


@dataclass(frozen=True)
class ToolReply(Reply):
    """A reply that holds the results of a turn's tool calls."""

    errors: int = 0  # how many of the calls failed


@dataclass(frozen=True, kw_only=True)
class AssistantTurn:
    """One message that the model sampled, as an environment receives it."""

    text: str  # without its end token, and with any reasoning in <think> tags; empty if that is unfinished
    message: Message  # with `tool_calls`, if tools were offered and it calls any
    call_error: str | None = None  # why its tool call could not be parsed
    truncated: bool = False
    tokens: int = 0


EMPTY_TURN = AssistantTurn(text="", message={"role": "assistant", "content": ""}, truncated=True)


class Unsupported(InputError):
    """A setup error that ends the whole run. Any other exception of an environment fails only its episode."""


class Session:
    """The environment's side of one episode. Its methods run on the episodes' event loop, and must not block."""

    tools: Tools = None  # read after `reset`; None means the tools of the data row
    lease: Any = None  # holds the instance for reward functions; becomes `Sample.environment`
    broke_off = False  # an invalid action ended the episode early

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        """Begin the episode, and return what the model sees first, or None for the prompt unchanged.

        All episodes of a group get the same `seed`, and the same `prompt`, which must not be changed.
        """
        return None

    async def step(self, turn: AssistantTurn) -> Reply:
        """Act on one assistant turn, and return the environment's reply."""
        raise NotImplementedError

    async def forfeit(self) -> float:
        """Play an empty turn in place of one that a token limit truncated, and return its reward."""
        return (await self.step(EMPTY_TURN)).reward or 0.0

    async def final_reward(self) -> float | None:
        """Return the reward to add at the end of any episode that did not fail. None leaves the episode unscored."""
        return 0.0

    async def close(self) -> None:
        """Release the episode's resources. This is always called, also after a failed `reset`."""


class Environment:
    """A factory of sessions, one for each episode."""

    tools: Tools = None  # if they are known at start-up, when the chat template is checked against them
    max_episodes: int | None = None  # the most that may run at once in this process

    def open(self) -> Session:
        """Return the session for a new episode."""
        raise NotImplementedError


def describe(error: BaseException) -> str:
    """Return an exception's type and message with secrets masked, for the model or the log."""
    return redact(f"{type(error).__name__}: {error}")


def blame(error: BaseException) -> Failure:
    """Return who caused an environment's error: "outage" for a RunError or a failed connection, or else "response".

    "response" means that the model's response may have caused it.
    """
    if type(error) is RunError:
        return "outage"
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):  # each HTTP client wraps these in a class of its own
        if isinstance(cause, ConnectionError | socket.gaierror) and not isinstance(cause, BrokenPipeError):
            return "outage"
        cause = cause and (cause.__cause__ or cause.__context__)
    return "response"


def record_failure(sample: Sample, error: BaseException, failure: Failure) -> None:
    """Mark a sample as unscored because its environment or agent raised `error`."""
    sample.environment_reward, sample.failure = None, failure
    sample.details["environment"] = describe(error)
