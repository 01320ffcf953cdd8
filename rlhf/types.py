"""The records that pass between the stages of a step: prompts, tasks, samples and their token sequences."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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

SAMPLER_LOGPROBS = "sampler_logprobs"  # a column: float32 [sampled tokens]
# A column: float64 [sampled tokens], the weighted reward that was placed on each token, or NaN where none was. Only a
# sample with process rewards has it. Its last token counts as placed, and bears what the others leave of its reward.
TOKEN_REWARDS = "token_rewards"
CANDIDATES = "candidates"  # a column: int32 [sampled tokens, K], further token ids whose logprobs are wanted


@dataclass(frozen=True)
class Turn:
    """One assistant message, as the range `response[start:end]` of its sequence."""

    start: int
    end: int
    invalid_tool_call: bool = False
    malformed_thinking: bool = False
    order: int | None = None  # its index among all the episode's turns; None if the episode has one sequence


@dataclass(frozen=True, eq=False, slots=True)
class TokenSequence:
    """A prompt and a response as token ids. A model gives one output for each sampled token of the response.

    Each of the named `columns` has one row for each sampled token. Packing, dispatch and the rollout log move columns
    without knowing what they mean.
    """

    prompt: TokenIds  # not empty; the members of a group hold the same array
    response: TokenIds
    action_mask: Mask | None = None  # True where the policy sampled, and not a tool; None if it sampled every token
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    turns: Sequence[Turn] = ()

    @property
    def actions(self) -> NDArray[np.intp]:
        """The indices into `response` of the sampled tokens."""
        return np.arange(len(self.response)) if self.action_mask is None else np.flatnonzero(self.action_mask)

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.response) if self.action_mask is None else int(np.count_nonzero(self.action_mask))

    def with_only(self, columns: Iterable[str]) -> "TokenSequence":
        """Return the same tokens and action mask with only the named `columns`, and no `turns`."""
        return TokenSequence(
            self.prompt, self.response, self.action_mask, {name: self.columns[name] for name in columns}
        )

    def segment(self, turns: list[Turn]) -> "TokenSequence":
        """Return this sequence up to the end of some consecutive `turns`, with only their tokens counted as sampled."""
        start = 0 if turns[0] is self.turns[0] else turns[0].start
        end = min((turn.start for turn in self.turns if turn.start >= turns[-1].end), default=len(self.response))
        actions = self.actions
        rows = slice(*actions.searchsorted([start, end]))
        mask = np.zeros(actions[rows].max(initial=-1) + 1, bool)
        mask[actions[rows]] = True
        columns = {name: column[rows] for name, column in self.columns.items()}
        return TokenSequence(self.prompt, self.response[: len(mask)], mask, columns, turns)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of a data set, ready to be sampled from."""

    content: str | list[Message]  # as reward functions see it: text stays text, a chat stays a chat
    token_ids: TokenIds = field(default_factory=lambda: np.zeros(0, np.int32), compare=False)  # a group shares it
    reference: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    origin: str = ""  # the file and row, for messages
    tools: list[dict[str, Any]] | None = None  # the schemas in the row's `tools` column
    row: int | None = None  # a held-out prompt's index in its source, from 0
    system_prompt: str | None = None  # put before `content`: the row's `system` column, or else the recipe's
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # its source's, and over them the row's own
    max_new_tokens: int | None = None  # its source's own limit, if it has one
    source_name: str | None = None  # in a mix, the name of its source, which stands in for a missing `data_source`
    source_key: str | None = field(default=None, compare=False)  # such as `data.train.1`; selects its environment

    @property
    def data_source(self) -> str | None:
        """The name under which its samples also count in the metrics, if any."""
        name = self.metadata.get("data_source")
        return self.source_name if name is None else str(name)

    @property
    def messages(self) -> list[Message]:
        """The chat that the policy sees: `content` after the system prompt."""
        return with_system(self.content, self.system_prompt)

    def copy(self) -> Self:
        """Return a deep copy for a user's code, which may change the messages that a whole group shares."""
        fields = ("content", "reference", "metadata", "tools")
        return replace(self, **{name: copy.deepcopy(getattr(self, name)) for name in fields})


def with_system(content: str | list[Message], system_prompt: str | None) -> list[Message]:
    """Return a prompt as a chat that starts with `system_prompt`, unless it starts with a system message of its own."""
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    if system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *chat]
    return chat


def prefill_of(content: str | list[Message]) -> str:
    """Return the text of a chat's last message if it is the assistant's, for the model to continue, or else ""."""
    return content[-1]["content"] if isinstance(content, list) and content[-1]["role"] == "assistant" else ""


@dataclass(frozen=True, kw_only=True)
class Task:
    """A request for one sample: its prompt, its group, and its sampling settings."""

    group: str | int
    member: int  # its index in the group
    prompt: Prompt
    temperature: float  # 0 is greedy
    max_tokens: int  # over all turns
    top_p: float = 1.0  # the training loop leaves top_p and top_k at their defaults
    top_k: int | None = None


class Vote(NamedTuple):
    """One response's answer in a majority vote."""

    answer: str  # as a reward extracted it; empty if the response has none
    is_right: bool  # by that reward alone, whatever bonus the others add


@dataclass
class Activity:
    """Counters of a multi-turn episode: its tool calls, its waiting time and its environment's penalties."""

    tool_calls: int = 0
    tool_errors: int = 0
    waited: float = 0.0  # seconds spent waiting for its environment or agent
    whole_turns: int = 0  # the turns that no token limit truncated
    penalties: float = 0.0  # the sum of the negative rewards that its environment gave
    ended_on_penalty: bool = False  # the environment's latest reward was negative
    broke_off: bool = False  # an invalid action ended it before its environment would have


@dataclass(slots=True)
class TurnSpan:
    """One assistant turn's sampled text, as the range `response[start:end]` of its sample, and its reward."""

    start: int
    end: int
    reward: float = 0.0  # from the environment
    native_text: str | None = None  # as it was sampled, if its reasoning tags were then translated
    starts_in_native_reasoning: bool = False


@dataclass(kw_only=True, eq=False)
class Sample:
    """One episode, from its prompt to its reward.

    Its tokens are a list of sequences. There is one, unless an agent or a chat template rewrote the history.
    """

    group: str | int
    prompt: Prompt
    sequences: list[TokenSequence]  # never empty
    finish_reason: FinishReason
    response: str = ""  # for verifiers and people, with any reasoning in <think> tags; never tokenized again
    thinking_is_open: bool = False  # the prompt opens a reasoning block, so `response` starts in mid-thought
    weights_version: int | None = None  # steps trained when generation began
    messages: list[Message] = field(default_factory=list)  # the turns and replies of a multi-turn response
    turn_spans: list[TurnSpan] = field(default_factory=list)  # in the order of sampling
    step_rewards: list[tuple[int, float]] = field(default_factory=list)  # its process rewards, by offset in `response`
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
    details: dict[str, str] = field(default_factory=dict)  # each reward's explanation, and the cause of any failure
    vote: Vote | None = None  # None unless one of its rewards extracts answers
    encoded_tokens: list[bytes] | None = field(default=None, repr=False)  # for the log, if they were encoded early

    @property
    def segments(self) -> list[TokenSequence]:
        """The token sequences to train on, ordered so that their sampled tokens are in the order of sampling.

        These are `sequences`, except that one which the episode left and later came back to is split at that turn. The
        prefix tree computes what the pieces share only once.
        """
        if len(self.sequences) == 1:
            return self.sequences
        turns = [(sequence, turn) for sequence in self.sequences for turn in sequence.turns]
        if any(turn.order is None for _, turn in turns) or not all(sequence.turns for sequence in self.sequences):
            return self.sequences  # a replayed row may not record the order
        turns.sort(key=lambda entry: entry[1].order or 0)
        runs = itertools.groupby(turns, key=lambda entry: entry[0])
        return [sequence.segment([turn for _, turn in run]) for sequence, run in runs]

    @property
    def turns(self) -> list[Turn]:
        """The assistant turns of all its sequences."""
        return [turn for sequence in self.sequences for turn in sequence.turns]

    @property
    def length(self) -> int:
        """The number of tokens that the policy sampled."""
        return sum(sequence.length for sequence in self.sequences)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def is_right(self) -> bool:
        """Whether the response is correct. A replayed row that lacks `correct` is so if its reward is above 0."""
        return (self.reward or 0.0) > 0 if self.correct is None else self.correct


@dataclass(frozen=True, eq=False)
class Example:
    """One row of an SFT or preference data set, as tokens."""

    origin: str  # the file and row, for messages
    key: tuple[str, int]  # its table's `tokens_key`, and its index there
    completions: list[list[TokenSequence]]  # the sequences of its only completion, or of the chosen and rejected ones
    margin: float = 0.0


class _Grouped(Protocol):
    @property
    def group(self) -> str | int: ...


Member = TypeVar("Member", bound=_Grouped)


def by_group(members: Iterable[Member]) -> list[list[Member]]:
    """Split `members` into groups by their `group` id. The groups come in order of first appearance."""
    groups: dict[str | int, list[Member]] = {}
    for member in members:
        groups.setdefault(member.group, []).append(member)
    return list(groups.values())
