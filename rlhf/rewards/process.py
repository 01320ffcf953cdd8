"""Process rewards: reads those that functions give, and places the rewards of turns, steps and tokens on tokens.

An index of a sampled token counts through a sample's sequences one after another, as its `completion_ids` do.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reward_server.protocol import Result, Steps, read_steps
from rlhf.chat.offsets import Indices, TokenLocator, align
from rlhf.chat.reasoning import END_THINKING, REASONING
from rlhf.chat.template import ChatFormat
from rlhf.runtime.errors import RunError
from rlhf.types import MAX_REWARD, TOKEN_REWARDS, Sample, TokenIds, by_group

Rewards = NDArray[np.float64]  # one for each sampled token; NaN where none is placed


class TokenResult(Result):
    """A function's result that also has a reward for each sampled token."""

    tokens: list[float]

    @property
    def total(self) -> float | None:
        return (super().total or 0.0) + sum(self.tokens)


def bad_process_rewards(name: str, sample: Sample, cause: object) -> RunError:
    """Return the error with which a run stops when the reward `name` gives malformed `steps` or `tokens`."""
    origin = sample.prompt.origin or "a row"
    return RunError(f"the reward {name} gave bad process rewards for {origin}: {' '.join(str(cause).split())}")


def with_process_rewards(
    result: Result, sample: Sample, in_messages: bool, steps: Any = None, tokens: Any = None
) -> Result:
    """Return `result` with a function's `steps` and `tokens`. Raises ValueError if either is malformed.

    With `in_messages`, the function was given messages, and its offsets are into the contents of the assistant's,
    joined by newlines. The result's offsets are always into `sample.response`.
    """
    if in_messages and steps is not None:
        ends = _ends_in_response(sample)
        steps = [(int(ends[end]), reward) for end, reward in read_steps(steps, len(ends) - 1)]
    else:
        steps = read_steps(steps, len(sample.response))
    if tokens is None:
        return result.model_copy(update={"steps": steps})
    return TokenResult(**dict(result) | {"steps": steps}, tokens=_read_tokens(tokens, sample))


def _read_tokens(given: Any, sample: Sample) -> list[float]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple):
        raise ValueError(f"tokens is {given!r:.60}, not a list of numbers")
    if len(values) != sample.length:
        cause = f"tokens has {len(values)} entries for {sample.length} sampled tokens"
        if sample.length < sum(len(sequence.response) for sequence in sample.sequences):
            cause += ". completion_ids also holds the replies; the parameter action_masks tells them apart"
        raise ValueError(cause)
    numbers = list(map(as_float, values))
    for index, number in enumerate(numbers):
        if number is None or not math.isfinite(number):
            raise ValueError(f"tokens[{index}] is {values[index]!r:.60}, which is not a finite number")
    return [number or 0.0 for number in numbers]


def as_float(value: Any) -> float | None:
    """Return a user's number, of Python, NumPy or PyTorch, as a float, or None if it is not one number."""
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as a tensor of two elements
        return None


def _ends_in_response(sample: Sample) -> Indices:
    """Return the offset in `sample.response` of each offset in its assistant messages' contents, joined by newlines.

    A content lacks its turn's tool calls and native reasoning. The newline after it stands for the end of the turn.
    """
    answers = [message for message in sample.messages if message["role"] == "assistant"]
    ends = [np.zeros(1, np.intp)]
    for answer, span in zip(answers, sample.turn_spans, strict=True):
        start, content = span.start, answer["content"]
        if REASONING in answer:
            start = max(start, sample.response.rfind(END_THINKING, start, span.end))
        start = max(start, sample.response.find(content, start, span.end))
        ends += [start + 1 + align(sample.response[start : span.end], content), np.array([span.end + 1])]
    return np.concatenate(ends[:-1])


class SampledTurn(NamedTuple):
    """One turn's tokens, and the index of the first among its sample's sampled tokens."""

    start: int
    tokens: TokenIds

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def sampled_turns(sample: Sample) -> list[SampledTurn]:
    """Return a sample's turns in the order of sampling."""
    found, offset = [], 0
    for sequence in sample.sequences:
        actions = sequence.actions
        for turn in sequence.turns:
            start, end = actions.searchsorted([turn.start, turn.end]).tolist()
            found.append((turn.order or 0, SampledTurn(offset + start, sequence.response[actions[start:end]])))
        offset += len(actions)
    return [turn for _, turn in sorted(found, key=lambda entry: entry[0])]


def token_rewards_of(sample: Sample) -> Rewards | None:
    """Return the rewards on a sample's tokens, or None if it has no process rewards.

    The last token has what the others leave of `sample.reward`, so they add up to it even after an adjustment.
    """
    if not has_process_rewards(sample) or sample.reward is None or not sample.length:
        return None
    return _adding_up_to_reward(sample, placed_rewards(sample))


def placed_rewards(sample: Sample) -> Rewards:
    """Return a copy of a sample's `TOKEN_REWARDS` columns as one array. A sequence without one has nothing placed."""
    columns = [sequence.columns.get(TOKEN_REWARDS, np.full(sequence.length, np.nan)) for sequence in sample.sequences]
    return np.concatenate(columns, dtype=np.float64)


def _adding_up_to_reward(sample: Sample, rewards: Rewards) -> Rewards:
    """Set the last token's entry of `rewards` to what the others leave of the sample's reward, and return them."""
    last = last_token(sample)
    rewards[last] = 0.0
    rewards[last] = (sample.reward or 0.0) - np.nansum(rewards)
    return rewards


def has_process_rewards(sample: Sample) -> bool:
    return any(TOKEN_REWARDS in sequence.columns for sequence in sample.sequences)


def last_token(sample: Sample) -> int:
    """Return the index of the token that was sampled last. An agent may have come back to an earlier sequence."""
    if sample.segments is sample.sequences:
        return sample.length - 1
    return sampled_turns(sample)[-1].end - 1


def by_sequence(sample: Sample, rewards: Rewards) -> list[Rewards]:
    """Split the rewards of all a sample's sampled tokens into those of each sequence."""
    return np.split(rewards, np.cumsum([sequence.length for sequence in sample.sequences[:-1]], dtype=np.intp))


def set_token_rewards(sample: Sample, rewards: Rewards) -> None:
    """Give each sequence its part of `rewards` as a column, with the rest of the sample's reward on the last token."""
    parts = by_sequence(sample, _adding_up_to_reward(sample, rewards))
    sample.sequences = [
        replace(sequence, columns={**sequence.columns, TOKEN_REWARDS: part})
        for sequence, part in zip(sample.sequences, parts, strict=True)
    ]


def clear_process_rewards(sample: Sample) -> None:
    """Remove what `RewardPlacer` has placed on a sample."""
    if has_process_rewards(sample):
        sample.step_rewards = []
        sample.sequences = [
            replace(sequence, columns={name: each for name, each in sequence.columns.items() if name != TOKEN_REWARDS})
            for sequence in sample.sequences
        ]


class RewardPlacer:
    """Gives samples with process rewards their column `TOKEN_REWARDS`, and their `step_rewards` for the log."""

    def __init__(self) -> None:
        self._locator: TokenLocator | None = None  # made when a reward first needs it

    def place(
        self, results: Mapping[Sample, Mapping[str, Result]], weights: Mapping[str, float], chat: ChatFormat
    ) -> None:
        """Place the process rewards of scored samples, in whole groups. `results` and `weights` are by reward name.

        A reward of weight 0 places nothing: it is there to be watched, and its zeros would move the group's mean.
        """
        for group in by_group(results):
            counts_turns = any(span.reward for sample in group for span in sample.turn_spans[:-1])
            for sample in group:
                given = [
                    (weights[name], result)
                    for name, result in results[sample].items()
                    if weights[name] and (result.steps or isinstance(result, TokenResult))
                ]
                if (given or counts_turns) and sample.reward is not None and sample.turn_spans:
                    self._place_on(sample, given, counts_turns, chat)

    def _place_on(
        self, sample: Sample, given: list[tuple[float, Result]], counts_turns: bool, chat: ChatFormat
    ) -> None:
        """Place a sample's results, each with its weight, and with `counts_turns` its environment's rewards."""
        turns = sampled_turns(sample)
        placed: list[tuple[int, int, float]] = []  # a token, an offset in the text, and a reward
        if counts_turns:
            placed += [(turn.end - 1, at.end, at.reward) for turn, at in zip(turns, sample.turn_spans, strict=True)]
        if given:
            self._locator = self._locator or TokenLocator(chat)
            token_at, offset_of = _positions(sample, turns, self._locator)
            for weight, result in given:
                placed += [(token_at[end], end, weight * reward) for end, reward in result.steps]
                if isinstance(result, TokenResult):
                    placed += zip(itertools.count(), offset_of, (weight * reward for reward in result.tokens))
        by_token = _added_up((token, reward) for token, _, reward in placed)
        if not all(abs(reward) <= MAX_REWARD for reward in by_token.values()):
            raise RunError(
                f"{sample.prompt.origin or 'A sample'} has a process reward beyond ±{MAX_REWARD:g}, at which the "
                "gradient overflows."
            )
        if by_token.keys() - {turns[-1].end - 1}:  # or else it has only a final reward
            rewards = np.full(sample.length, np.nan)
            rewards[list(by_token)] = list(by_token.values())
            set_token_rewards(sample, rewards)
            sample.step_rewards = sorted(_added_up((end, reward) for _, end, reward in placed).items())
            sample.step_rewards = step_rewards_of(sample)


def step_rewards_of(sample: Sample) -> Steps:
    """Return a scored sample's `step_rewards`, with what the others leave of its reward at the end of its text."""
    end = len(sample.response)
    earlier = sample.step_rewards[: bisect.bisect(sample.step_rewards, (end,))]
    return [*earlier, (end, (sample.reward or 0.0) - math.fsum(reward for _, reward in earlier))]


def _positions(sample: Sample, turns: list[SampledTurn], locator: TokenLocator) -> tuple[list[int], list[int]]:
    """Return (the token before each offset of `sample.response`, the offset at which each sampled token ends).

    Text that was not sampled, such as the newline between turns, goes with the last token before it. Offset 0 goes
    with the first token.
    """
    token_at = np.full(len(sample.response) + 1, turns[0].start)
    offset_of = np.zeros(sample.length, np.intp)
    next_starts = [*(span.start for span in sample.turn_spans[1:]), len(sample.response)]
    for turn, span, next_start in zip(turns, sample.turn_spans, next_starts, strict=True):
        owners = locator.locate(turn.tokens, sample.response, span)
        token_at[span.start + 1 : span.end + 1] = turn.start + owners
        token_at[span.end + 1 : next_start + 1] = turn.end - 1
        offset_of[turn.start : turn.end] = span.start + owners.searchsorted(np.arange(len(turn.tokens)), "right")
    return token_at.tolist(), offset_of.tolist()


def _added_up(entries: Iterable[tuple[int, float]]) -> dict[int, float]:
    sums: dict[int, float] = defaultdict(float)
    for position, reward in entries:
        sums[position] += reward
    return sums
