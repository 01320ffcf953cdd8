"""What an episode asks of an environment. `environments/` makes each kind that users bring look like this."""

from dataclasses import dataclass
from typing import Any

from rlhf.chat.rendering import Tools
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt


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
    errors: int = 0  # of the turn's calls


@dataclass(frozen=True, kw_only=True)
class AssistantTurn:
    text: str  # without its end token, and with any reasoning in <think> tags; empty if that is unfinished
    message: Message  # with `tool_calls`, if tools were offered and it calls any
    call_error: str | None = None  # why its markup is no valid call
    truncated: bool = False
    tokens: int = 0


EMPTY_TURN = AssistantTurn(text="", message={"role": "assistant", "content": ""}, truncated=True)


class Unsupported(InputError):
    """Ends the run, where any other failure of an environment costs only its episode."""


class Session:
    """One episode's share of an environment. Its methods run on the episodes' event loop, and must not block."""

    tools: Tools = None  # read after `reset`; None stands for the row's own
    lease: Any = None  # becomes `Sample.environment`
    broke_off = False  # becomes `Activity.broke_off`

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        """What the model sees first, or None for the prompt as it is. A group's members get one `seed`."""
        return None

    async def step(self, turn: AssistantTurn) -> Reply:
        raise NotImplementedError

    async def forfeit(self) -> float:
        """Return the reward for an empty turn, which stands in for one that a limit cut short."""
        return (await self.step(EMPTY_TURN)).reward or 0.0

    async def final_reward(self) -> float | None:
        """Added to the reward of an episode that did not fail, however it ended. None leaves it unscored."""
        return 0.0

    async def close(self) -> None:
        """Always called, also after a failed `reset`."""


class Environment:
    tools: Tools = None  # those that are known at start-up, where the model is checked against them
    max_episodes: int | None = None  # under way at once on this rank

    def open(self) -> Session:
        raise NotImplementedError
