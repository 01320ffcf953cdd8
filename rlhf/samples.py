"""The records that the stages of a step hand on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of a data set, ready to be sampled from."""

    content: str | list[Message]  # as reward functions see it: text stays text, a chat stays a chat
    tokens: list[int]
    reference: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    origin: str = ""  # the file and row, for messages


@dataclass(frozen=True)
class Turn:
    """One assistant message: `response_tokens[start:end]`."""

    start: int
    end: int
    invalid_tool_call: bool = False
    malformed_thinking: bool = False


@dataclass(kw_only=True, eq=False)
class Sample:
    """One response, as it was sampled and scored."""

    group: str | int
    prompt: Prompt
    response_tokens: list[int]
    finish_reason: FinishReason
    response: str = ""  # for verifiers and people; never tokenized again
    thinking_is_open: bool = False  # the prompt ends in `<think>`, so `response` starts in mid-thought
    action_mask: list[int] | None = None  # 0 on tokens that the policy did not sample; None if it sampled all
    sampler_logprobs: list[float] | None = None  # one for each of response_tokens
    weights_version: int | None = None  # steps trained when generation began
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the turns and replies of a multi-turn response
    mask_sample: bool = False  # the environment keeps it out of the loss
    environment_reward: float | None = 0.0  # added to the reward; None if the environment failed
    reward: float | None = None  # None: unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # unweighted, by the reward's name
    details: dict[str, str] = field(default_factory=dict)  # the reason that each gave

    @property
    def actions(self) -> list[int]:
        """Indices into `response_tokens` of the tokens that the policy sampled."""
        if self.action_mask is None:
            return list(range(len(self.response_tokens)))
        return [index for index, sampled in enumerate(self.action_mask) if sampled]

    @property
    def length(self) -> int:
        return len(self.response_tokens) if self.action_mask is None else sum(self.action_mask)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


class _Grouped(Protocol):
    @property
    def group(self) -> str | int: ...


Member = TypeVar("Member", bound=_Grouped)


def by_group(members: Iterable[Member]) -> list[list[Member]]:
    """Groups in order of first appearance. A group is its id, wherever its members stand."""
    groups: dict[str | int, list[Member]] = {}
    for member in members:
        groups.setdefault(member.group, []).append(member)
    return list(groups.values())
