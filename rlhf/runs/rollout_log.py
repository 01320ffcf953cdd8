"""Converts samples to rows of `rollouts.jsonl`, one row for each sequence, and rows back to samples.

A sequence's columns are written under `token_columns` and read back, whatever they mean. Only the sampler's logprobs
and the rewards on tokens have fields of their own, which users also write by hand.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from rlhf.rewards.process import Rewards, by_sequence, sampled_turns, step_rewards_of, token_rewards_of
from rlhf.types import (
    MAX_REWARD,
    SAMPLER_LOGPROBS,
    TOKEN_REWARDS,
    Failure,
    FinishReason,
    Message,
    Prompt,
    Sample,
    TokenSequence,
    Turn,
    by_group,
)

TEXT_GROUPS = 8  # of each step, in a log without tokens
# Fields that a row and a Sample both have, and that a row leaves out if they are empty.
_OPTIONAL = ("rewards", "details", "mask_sample", "messages", "failure")
_IN_FIRST_ROW = ("messages", "step_rewards", "turn_rewards")  # of an episode's rows


class StoredColumn(BaseModel):
    """One of a sequence's columns in a row: an array with a row for each sampled token, and its values flattened."""

    dtype: Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
    shape: list[NonNegativeInt] = Field(min_length=1)
    values: list[int | float | None]  # null stands for a number that is not finite

    def to_array(self) -> NDArray[Any]:
        return np.array(self.values, self.dtype).reshape(self.shape)

    @model_validator(mode="after")
    def values_fit(self) -> Self:
        try:
            self.to_array()
        except (ValueError, TypeError, OverflowError):
            raise ValueError(f"its values do not make an array of {self.dtype} with shape {self.shape}") from None
        return self


class RolloutRow(BaseModel):
    """One row of `rollouts.jsonl`. Fields that are not listed here become the prompt's metadata."""

    model_config = ConfigDict(extra="allow")

    step: int = Field(ge=1)
    group: int | str
    episode: int | str | None = None  # a group's rows with the same id are the sequences of one episode
    prompt_tokens: list[NonNegativeInt] = Field(min_length=1)
    response_tokens: list[NonNegativeInt]
    finish_reason: FinishReason
    reward: float | None
    action_mask: list[bool] | None = None
    sampler_logprobs: list[float | None] | None = None
    token_rewards: list[float | None] | None = None  # null or NaN where none is placed
    step_rewards: list[tuple[int, float]] | None = None  # the same by offset in `response`; only for people
    turn_rewards: list[float | None] | None = None  # the same by turn; only for people
    token_columns: dict[str, StoredColumn] | None = None
    max_new_tokens: PositiveInt | None = None
    source_name: str | None = None
    prompt: str | list[Message] | None = None
    response: str | None = None
    reference: Any = None
    weights_version: int | None = None
    turns: list[Turn] | None = None
    messages: list[Message] | None = None
    mask_sample: bool | None = None
    rewards: dict[str, float | None] | None = None
    details: dict[str, str] | None = None
    failure: Failure | None = None
    correct: bool | None = None
    not_trained: str | None = None  # only for people: a replay computes it again, under its own recipe

    @field_validator("reward")
    @classmethod
    def nonfinite_is_unscored(cls, reward: float | None) -> float | None:
        if reward is not None and MAX_REWARD < abs(reward) < math.inf:
            raise ValueError(f"{reward:g} is not within ±{MAX_REWARD:g}")
        return reward if reward is not None and math.isfinite(reward) else None

    @model_validator(mode="after")
    def lists_match_the_response(self) -> Self:
        for name in ("action_mask", "sampler_logprobs", "token_rewards"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.response_tokens):
                raise ValueError(f"{name} has {len(values)} entries for {len(self.response_tokens)} response_tokens")
        for name, column in (self.token_columns or {}).items():
            sampled = len(self.response_tokens) if self.action_mask is None else sum(self.action_mask)
            if column.shape[0] != sampled:
                raise ValueError(f"token_columns.{name} has {column.shape[0]} rows for {sampled} sampled tokens")
        return self

    @model_validator(mode="after")
    def token_rewards_can_be_trained_on(self) -> Self:
        for index, reward in enumerate(self.token_rewards or ()):
            if not reward or math.isnan(reward):
                continue
            if abs(reward) > MAX_REWARD:
                raise ValueError(f"token_rewards[{index}] is {reward:g}, which is not within ±{MAX_REWARD:g}")
            if self.action_mask and not self.action_mask[index]:
                raise ValueError(f"token_rewards[{index}] is {reward:g}, and action_mask says that it was not sampled")
        return self

    def to_sample(self, origin: str) -> Sample:
        """Build the sample that this row holds. `origin` names the file and the row, for messages."""
        prompt = Prompt(
            content=self.prompt or "",
            token_ids=np.array(self.prompt_tokens, np.int32),
            reference=self.reference,
            metadata=self.model_extra or {},
            origin=origin,
            max_new_tokens=self.max_new_tokens,
            source_name=self.source_name,
        )
        mask = None if self.action_mask is None else np.array(self.action_mask, bool)
        columns = {name: column.to_array() for name, column in (self.token_columns or {}).items()}
        if self.sampler_logprobs is not None:
            logprobs = np.array(self.sampler_logprobs, np.float32)
            columns[SAMPLER_LOGPROBS] = logprobs if mask is None else logprobs[mask]
        if self.token_rewards is not None:
            rewards = np.array(self.token_rewards, np.float64)
            columns[TOKEN_REWARDS] = rewards if mask is None else rewards[mask]
        response = np.array(self.response_tokens, np.int32)
        return Sample(
            group=self.group,
            prompt=prompt,
            sequences=[TokenSequence(prompt.token_ids, response, mask, columns, self.turns or ())],
            finish_reason=self.finish_reason,
            response=self.response or "",
            weights_version=self.weights_version,
            environment_reward=None if self.reward is None and "environment" in (self.details or {}) else 0.0,
            reward=self.reward,
            correct=self.correct,
            step_rewards=sorted(self.step_rewards or ()),
            **{name: value for name in _OPTIONAL if (value := getattr(self, name))},
        )


def encode_rows(step: int, samples: Sequence[Sample], teacher_key: str, with_tokens: bool) -> Iterator[bytes]:
    """Yield a step's lines of `rollouts.jsonl`. `teacher_key` names the data's column that picks a prompt's teacher.

    Unless `with_tokens` is set, only the first few groups are written, with one row for each sample.
    """
    if not with_tokens:
        for sample in (sample for group in by_group(samples)[:TEXT_GROUPS] for sample in group):
            sample.encoded_tokens = None
            turns = _turns(sorted(sample.turns, key=lambda turn: turn.order or 0))
            fields = _fields(step, sample, teacher_key) | _rewards_in_text(sample, token_rewards_of(sample))
            yield _joined(fields | turns, b'"length":%d}' % sample.length)
        return
    members: Counter[str | int] = Counter()
    for sample in samples:
        rewards = token_rewards_of(sample)
        fields = _fields(step, sample, teacher_key) | _rewards_in_text(sample, rewards)
        if len(sample.sequences) > 1:
            fields["episode"] = members[sample.group]
        members[sample.group] += 1
        encoded = sample.encoded_tokens or map(_encode_tokens, sample.sequences)
        sample.encoded_tokens = None  # frees the text
        if rewards is not None:  # which were not yet known when the tokens were encoded early
            encoded = map(_after_token_rewards, sample.sequences, by_sequence(sample, rewards), encoded)
        for sequence, tokens in zip(sample.sequences, encoded, strict=True):
            yield _joined(fields | _turns(sequence.turns), tokens)
            for name in _IN_FIRST_ROW:
                fields.pop(name, None)


def encode_early(sample: Sample) -> None:
    """Store the sample's token arrays as JSON in `sample.encoded_tokens`, for `encode_rows` to reuse."""
    sample.encoded_tokens = [_encode_tokens(sequence) for sequence in sample.sequences]


def _joined(fields: dict[str, Any], end: bytes) -> bytes:
    """Return one JSON object with `fields`, followed by `end`: more fields, already encoded, and the closing brace."""
    return b"%b, %b" % (json.dumps(fields).encode()[:-1], end)


def _fields(step: int, sample: Sample, teacher_key: str) -> dict[str, Any]:
    """Return a row's fields other than its tokens. Of the metadata, only what picks a reward or a teacher is kept."""
    prompt = sample.prompt
    optional = {
        "prompt": sample.opening or prompt.content,
        "system": None if sample.opening else prompt.system_prompt,
        "chat_template_kwargs": prompt.template_kwargs or None,
        "response": sample.response,
        "reference": prompt.reference if isinstance(prompt.reference, str | int | float) else None,
        "max_new_tokens": prompt.max_new_tokens,
        "source_name": prompt.source_name,
        "weights_version": sample.weights_version,
        "correct": sample.correct,
        "not_trained": sample.not_trained,
        **{name: getattr(sample, name) or None for name in _OPTIONAL},
        **{key: prompt.metadata.get(key) for key in ("data_source", teacher_key) if key not in RolloutRow.model_fields},
    }
    required = {"step": step, "group": sample.group, "reward": sample.reward, "finish_reason": sample.finish_reason}
    return required | {key: value for key, value in optional.items() if value is not None}


def _rewards_in_text(sample: Sample, rewards: Rewards | None) -> dict[str, Any]:
    """Return the fields that show a sample's `rewards` on tokens, if it has any, to a reader without a tokenizer."""
    if rewards is None:
        return {}
    fields: dict[str, Any] = {"step_rewards": step_rewards_of(sample)} if sample.step_rewards else {}
    if sample.messages and sample.turns:
        turns = (rewards[turn.start : turn.end] for turn in sampled_turns(sample))
        fields["turn_rewards"] = [None if np.isnan(turn).all() else float(np.nansum(turn)) for turn in turns]
    return fields


def _after_token_rewards(sequence: TokenSequence, rewards: Rewards, end: bytes) -> bytes:
    """Return the field `token_rewards`, with an entry for every response token, followed by the encoded `end`."""
    spread = np.full(len(sequence.response), np.nan)
    spread[sequence.actions] = rewards
    return b'"token_rewards":%b,%b' % (orjson.dumps(spread, option=orjson.OPT_SERIALIZE_NUMPY), end)


def _turns(turns: Sequence[Turn]) -> dict[str, Any]:
    """Return a row's `turns` field, or no field for a single ordinary turn."""
    if len(turns) < 2 and not any(t.invalid_tool_call or t.malformed_thinking or t.order is not None for t in turns):
        return {}
    return {"turns": [{key: value for key, value in vars(turn).items() if value is not None} for turn in turns]}


def _encode_tokens(sequence: TokenSequence) -> bytes:
    """Encode a sequence's arrays as the end of a JSON object. A number that is not finite is written as null."""
    mask, columns = sequence.action_mask, dict(sequence.columns)
    columns.pop(TOKEN_REWARDS, None)
    logprobs = columns.pop(SAMPLER_LOGPROBS, None)
    if mask is not None and logprobs is not None:  # this field has an entry for every response token
        sampled, logprobs = logprobs, np.zeros(len(mask), logprobs.dtype)
        logprobs[mask] = sampled
    arrays = {
        "action_mask": None if mask is None else mask.view(np.uint8),
        SAMPLER_LOGPROBS: logprobs,
        "prompt_tokens": sequence.prompt,
        "response_tokens": sequence.response,
    }
    fields: dict[str, Any] = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    if columns:
        fields["token_columns"] = {
            name: {"dtype": column.dtype.name, "shape": column.shape, "values": column.ravel()}
            for name, column in columns.items()
        }
    # orjson makes no Python object for each number. The other fields use json, as orjson refuses some of users' values.
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)[1:]
