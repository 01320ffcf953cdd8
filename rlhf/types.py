"""The records that the stages of a step hand on."""

import copy
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

MAX_REWARD = 1e15  # its square still fits float32, in a gradient's norm

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
# "response": the response may have caused it, by crashing or hanging what scores it, or by filling the context.
# "outage": it cannot have, as when a service is down, `reset` fails or the row is bad data.
Failure = Literal["response", "outage"]
NotTrained = Literal["unscored", "empty", "masked", "overlong", "flat", "surplus"]
TokenIds = NDArray[np.int32]
Logprobs = NDArray[np.float32]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False, slots=True)
class TokenSequence:
    """All that a model needs of a sample. It gives one output for each response token that the mask leaves."""

    prompt: TokenIds  # not empty; the members of a group hold the same array
    response: TokenIds
    action_mask: Mask | None = None

    @property
    def actions(self) -> NDArray[np.intp]:
        """Indices into `response` of the tokens that the policy sampled."""
        return np.arange(len(self.response)) if self.action_mask is None else np.flatnonzero(self.action_mask)

    @property
    def length(self) -> int:
        return len(self.response) if self.action_mask is None else int(np.count_nonzero(self.action_mask))


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of a data set, ready to be sampled from."""

    content: str | list[Message]  # as reward functions see it: text stays text, a chat stays a chat
    tokens: list[int]
    reference: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    origin: str = ""  # the file and row, for messages
    tools: list[dict[str, Any]] | None = None  # the schemas in the row's `tools` column
    row: int | None = None  # a held-out prompt's place in its source, from 0
    system_prompt: str | None = None  # put before `content`: the row's `system` column, or else data.system_prompt
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs` column

    @property
    def messages(self) -> list[Message]:
        """The chat that the policy sees: `content` after the system prompt."""
        return with_system(self.content, self.system_prompt)

    @cached_property
    def token_ids(self) -> TokenIds:
        return np.array(self.tokens, np.int32)

    def copy(self) -> Self:
        """For a user's code, which may well append to the messages that a whole group shares."""
        fields = ("content", "reference", "metadata", "tools")
        return replace(self, **{name: copy.deepcopy(getattr(self, name)) for name in fields})


def with_system(content: str | list[Message], system_prompt: str | None) -> list[Message]:
    """Return a prompt as a chat that starts with `system_prompt`, unless it starts with a system message of its own."""
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    if system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *chat]
    return chat


def prefill_of(content: str | list[Message]) -> str:
    """The start of the assistant's answer, if a chat ends with one."""
    return content[-1]["content"] if isinstance(content, list) and content[-1]["role"] == "assistant" else ""


@dataclass(frozen=True)
class Turn:
    """One assistant message: `response_tokens[start:end]`."""

    start: int
    end: int
    invalid_tool_call: bool = False
    malformed_thinking: bool = False
    order: int | None = None  # among the turns of an episode of several sequences


class Part(NamedTuple):
    """One sequence of an episode, with the fields that `Sample` has for its first."""

    prompt_tokens: TokenIds
    response_tokens: TokenIds
    action_mask: Mask | None
    sampler_logprobs: Logprobs | None
    turns: list[Turn]


class Stretch(NamedTuple):
    """Turns of one sequence that were sampled with no other's between them."""

    sequence: TokenSequence  # its mask leaves only these
    sampler_logprobs: Logprobs | None
    turns: list[Turn]


class Vote(NamedTuple):
    """What a response adds to a majority vote."""

    answer: str  # as a reward extracted it; empty if the response has none
    is_right: bool  # by that reward alone, whatever bonus the others add


@dataclass
class Activity:
    """What a multi-turn episode did besides sampling."""

    tool_calls: int = 0
    tool_errors: int = 0
    waited: float = 0.0  # seconds, on its environment
    whole_turns: int = 0  # those that no limit cut short
    penalties: float = 0.0  # the sum of the negative rewards that its environment gave
    ended_on_penalty: bool = False  # the environment's latest reward was negative
    broke_off: bool = False  # an invalid action ended it before its environment would have


@dataclass(kw_only=True, eq=False)
class Sample:
    """One episode, as it was sampled and scored. Its own token fields are those of its first sequence."""

    group: str | int
    prompt: Prompt
    response_tokens: TokenIds
    finish_reason: FinishReason
    response: str = ""  # for verifiers and people, with any reasoning in <think> tags; never tokenized again
    thinking_is_open: bool = False  # the prompt opens a reasoning block, so `response` starts in mid-thought
    action_mask: Mask | None = None  # False on tokens that the policy did not sample; None if it sampled all
    sampler_logprobs: Logprobs | None = None  # one for each of response_tokens
    weights_version: int | None = None  # steps trained when generation began
    turns: list[Turn] = field(default_factory=list)
    later_parts: list[Part] = field(default_factory=list)  # its other sequences
    messages: list[Message] = field(default_factory=list)  # the turns and replies of a multi-turn response
    opening: list[Message] | None = None  # an outside agent's first request
    activity: Activity | None = None
    mask_sample: bool = False  # the environment keeps it out of the loss
    environment: Any = None  # until it is scored: holds the `instance` of a TRL class, for reward functions
    environment_reward: float | None = 0.0  # added to the reward; None if the environment failed
    reward: float | None = None  # None: unscored
    failure: Failure | None = None  # why its episode or its scoring failed
    correct: bool | None = None  # whether the response is right, whatever bonuses add; None if it is unscored
    not_trained: NotTrained | None = None  # why the policy learns nothing from it, for the log
    rewards: dict[str, float | None] = field(default_factory=dict)  # unweighted, by the reward's name
    details: dict[str, str] = field(default_factory=dict)  # the reason that each gave
    vote: Vote | None = None  # None unless one of its rewards extracts answers
    log_text: list[bytes] | None = field(
        default=None, repr=False
    )  # its arrays as JSON, if made early, until it is logged

    @property
    def sequence(self) -> TokenSequence:
        """The first."""
        return TokenSequence(self.prompt.token_ids, self.response_tokens, self.action_mask)

    @property
    def parts(self) -> list[Part]:
        first = Part(self.prompt.token_ids, self.response_tokens, self.action_mask, self.sampler_logprobs, self.turns)
        return [first, *self.later_parts]

    @property
    def stretches(self) -> list[Stretch]:
        """Their sampled tokens, end to end, are the episode's in the order of sampling."""
        if not self.later_parts:
            return [Stretch(self.sequence, self.sampler_logprobs, self.turns)]
        parts = self.parts
        if not all(part.turns and all(turn.order is not None for turn in part.turns) for part in parts):
            return [Stretch(TokenSequence(*part[:3]), part.sampler_logprobs, part.turns) for part in parts]
        turns = sorted(
            ((at, turn) for at, part in enumerate(parts) for turn in part.turns), key=lambda e: e[1].order or 0
        )
        runs = itertools.groupby(turns, key=lambda entry: entry[0])
        return [_stretch(parts[at], [turn for _, turn in run]) for at, run in runs]

    @property
    def length(self) -> int:
        """How many tokens the policy sampled."""
        return self.sequence.length + sum(TokenSequence(*part[:3]).length for part in self.later_parts)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def is_right(self) -> bool:
        """The value of `correct`. A replayed row may lack that, and is then right if its reward is above 0."""
        return (self.reward or 0.0) > 0 if self.correct is None else self.correct


def _stretch(part: Part, turns: list[Turn]) -> Stretch:
    """The prefix tree computes what the stretches of a sequence have in common once."""
    end, following = len(part.response_tokens), (turn.start for turn in part.turns if turn.start >= turns[-1].end)
    mask = np.ones(end, bool) if part.action_mask is None else part.action_mask.copy()
    mask[: 0 if turns[0] is part.turns[0] else turns[0].start] = False
    mask[min(following, default=end) :] = False
    end = int(np.flatnonzero(mask).max(initial=-1)) + 1
    logprobs = None if part.sampler_logprobs is None else part.sampler_logprobs[:end]
    return Stretch(TokenSequence(part.prompt_tokens, part.response_tokens[:end], mask[:end]), logprobs, turns)


@dataclass(frozen=True, eq=False)
class Example:
    """One row of SFT's or a preference data set, as tokens."""

    origin: str  # the file and row, for messages
    key: tuple[str, int]  # its source's fingerprint, and its place there
    sides: list[list[TokenSequence]]  # the sequences of its one completion, or of the chosen and the rejected one
    margin: float = 0.0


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
