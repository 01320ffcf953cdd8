"""A sample as rows of `rollouts.jsonl`, one for each of its sequences, and back."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from rlhf.types import MAX_REWARD, Failure, FinishReason, Message, Part, Prompt, Sample, Turn, by_group

TEXT_GROUPS = 8  # of each step, in a log without tokens
# Fields that a row and a Sample have alike, and that are left out while they are empty.
_OPTIONAL = ("rewards", "details", "mask_sample", "messages", "failure")


class RolloutRow(BaseModel):
    """Any other column is the prompt's metadata."""

    model_config = ConfigDict(extra="allow")

    step: int = Field(ge=1)
    group: int | str
    episode: int | str | None = None  # rows of a group with the same one are the sequences of one episode
    prompt_tokens: list[NonNegativeInt] = Field(min_length=1)
    response_tokens: list[NonNegativeInt]
    finish_reason: FinishReason
    reward: float | None
    action_mask: list[bool] | None = None
    sampler_logprobs: list[float | None] | None = None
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
    not_trained: str | None = None  # for people: a replay works it out again, under its own recipe

    @field_validator("reward")
    @classmethod
    def nonfinite_is_unscored(cls, reward: float | None) -> float | None:
        if reward is not None and MAX_REWARD < abs(reward) < math.inf:
            raise ValueError(f"{reward:g} is not within ±{MAX_REWARD:g}")
        return reward if reward is not None and math.isfinite(reward) else None

    @model_validator(mode="after")
    def lists_match_the_response(self) -> Self:
        for name, values in (("action_mask", self.action_mask), ("sampler_logprobs", self.sampler_logprobs)):
            if values is not None and len(values) != len(self.response_tokens):
                raise ValueError(f"{name} has {len(values)} entries for {len(self.response_tokens)} response_tokens")
        return self

    def to_sample(self, origin: str) -> Sample:
        logprobs, details = self.sampler_logprobs, self.details or {}
        return Sample(
            group=self.group,
            prompt=Prompt(
                content=self.prompt or "",
                tokens=self.prompt_tokens,
                reference=self.reference,
                metadata=self.model_extra or {},
                origin=origin,
            ),
            response_tokens=np.array(self.response_tokens, np.int32),
            finish_reason=self.finish_reason,
            response=self.response or "",
            action_mask=None if self.action_mask is None else np.array(self.action_mask, bool),
            sampler_logprobs=None if logprobs is None else np.array(logprobs, np.float32),
            weights_version=self.weights_version,
            turns=self.turns or [],
            environment_reward=None if self.reward is None and "environment" in details else 0.0,
            reward=self.reward,
            correct=self.correct,
            **{name: value for name in _OPTIONAL if (value := getattr(self, name))},
        )


def encode_rows(step: int, samples: Sequence[Sample], teacher_key: str, with_tokens: bool) -> Iterator[bytes]:
    if not with_tokens:
        samples = [sample for group in by_group(samples)[:TEXT_GROUPS] for sample in group]
    members: Counter[str | int] = Counter()
    for sample in samples:
        parts, fields = sample.parts, _fields(step, sample, teacher_key)
        ends = (sample.log_text or map(_encode_tokens, parts)) if with_tokens else [b'"length":%d}' % sample.length]
        sample.log_text = None
        if sample.later_parts and with_tokens:
            fields["episode"] = members[sample.group]
        members[sample.group] += 1
        for part, end in zip(parts, ends, strict=False):
            turns = (
                part.turns if with_tokens else sorted((t for p in parts for t in p.turns), key=lambda t: t.order or 0)
            )
            yield b"%b, %b" % (json.dumps(fields | _turns(turns)).encode()[:-1], end)
            fields.pop("messages", None)


def encode_early(sample: Sample) -> None:
    """The costly part of a row, for a lead that only waits for servers. Later it would take time from training."""
    sample.log_text = list(map(_encode_tokens, sample.parts))


def _fields(step: int, sample: Sample, teacher_key: str) -> dict[str, Any]:
    """Of the metadata only what picks a reward or a teacher is kept, and a reference only if it is a short answer."""
    prompt = sample.prompt
    optional = {
        "prompt": sample.opening or prompt.content,
        "system": None if sample.opening else prompt.system_prompt,
        "chat_template_kwargs": prompt.template_kwargs or None,
        "response": sample.response,
        "reference": prompt.reference if isinstance(prompt.reference, str | int | float) else None,
        "weights_version": sample.weights_version,
        "correct": sample.correct,
        "not_trained": sample.not_trained,
        **{name: getattr(sample, name) or None for name in _OPTIONAL},
        **{key: prompt.metadata.get(key) for key in ("data_source", teacher_key) if key not in RolloutRow.model_fields},
    }
    required = {"step": step, "group": sample.group, "reward": sample.reward, "finish_reason": sample.finish_reason}
    return required | {key: value for key, value in optional.items() if value is not None}


def _turns(turns: list[Turn]) -> dict[str, Any]:
    if len(turns) < 2 and not any(t.invalid_tool_call or t.malformed_thinking or t.order is not None for t in turns):
        return {}
    return {"turns": [{key: value for key, value in vars(turn).items() if value is not None} for turn in turns]}


def _encode_tokens(part: Part) -> bytes:
    """The end of a row. A logprob that is not finite is written as null."""
    arrays = {
        "action_mask": None if part.action_mask is None else part.action_mask.view(np.uint8),
        "sampler_logprobs": part.sampler_logprobs,
        "prompt_tokens": part.prompt_tokens,
        "response_tokens": part.response_tokens,
    }
    given = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    # orjson writes arrays with no Python object for each number, but it refuses some text and integers of users.
    return orjson.dumps(given, option=orjson.OPT_SERIALIZE_NUMPY)[1:]
