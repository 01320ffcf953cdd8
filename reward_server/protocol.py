"""The request and reply schemas of the reward service. Only pydantic is imported, as the trainer uses them too."""

import hashlib
import math
import sys
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

MAX_BODY_BYTES = 32 * 2**20
MAX_ITEMS = 1024
MAX_DETAIL_CHARS = 300
TOKEN_VARIABLE = "REWARD_SERVER_TOKEN"
THINKING, END_THINKING = "<think>", "</think>"  # around a model's reasoning
BAD_STEPS = "malformed steps: "  # starts the detail of an error on which a trainer stops, as it is a verifier's bug

Steps = list[tuple[int, float]]  # each step's end, as a character offset in the response, and its reward
Status = Literal["ok", "timeout", "invalid_reference", "error"]
Prompt = str | list[dict[str, Any]]


class Item(BaseModel):
    """One response to score, with its prompt and reference."""

    prompt: Prompt | None = Field(default=None, description="Text, or a list of chat messages")
    response: str
    reference: Any = Field(default=None, description="What the verifier judges the response against")
    metadata: dict[str, Any] | None = Field(default_factory=dict, description="The row's other columns")
    truncated: bool = Field(default=False, description="The response was cut off by a limit, not ended by the model")
    _prepended: int = 0  # characters

    @model_validator(mode="after")
    def _prepend_thinking_tag(self) -> Self:
        if (opened := self.opened_by(THINKING)) is not self.response:
            self.response, self._prepended = opened, len(THINKING)
        return self

    def as_sent(self, steps: Steps) -> Steps:
        """Convert steps of `response` to steps of the text that the client sent, which may lack the `<think>`."""
        return without_prefix(steps, self._prepended)

    def opened_by(self, tag: str) -> str:
        """Return the response with `tag` prepended, if a text prompt ends with that tag and the response lacks it."""
        is_in_prompt = isinstance(self.prompt, str) and self.prompt.rstrip().endswith(tag)
        return tag + self.response if is_in_prompt and not self.response.startswith(tag) else self.response


class Result(BaseModel):
    """The outcome of scoring one item: a reward, or the reason that there is none."""

    reward: float | None = Field(allow_inf_nan=False, description="Null when the item could not be judged")
    status: Status
    detail: str = ""
    extracted: str | None = Field(
        default=None,
        description="The response's answer, spelled alike for equal answers. Empty if it has none; null if not known",
    )
    caused_by_response: bool = Field(
        default=False,
        exclude_if=lambda value: not value,
        description="On an `error` that the response may have caused. A trainer should rank such a response last",
    )
    steps: Steps = Field(
        default_factory=list,
        exclude_if=lambda value: not value,
        description="Process rewards beside `reward`, as [end, reward]. `end` counts the response's code points",
    )

    @property
    def total(self) -> float | None:
        """The reward together with any process rewards, or None if the item could not be judged."""
        return self.reward if self.reward is None or not self.steps else self.reward + sum(r for _, r in self.steps)

    @field_validator("extracted", mode="before")
    @classmethod
    def _hash_long_answer(cls, extracted: object) -> str | None:
        """Replace a long answer by its hash, so that different answers stay different.

        A value that is not text is dropped, not refused: another service may use this field for something else.
        """
        if not isinstance(extracted, str):
            return None
        text = extracted.encode(errors="backslashreplace")
        return text.decode() if len(text) <= MAX_DETAIL_CHARS else hashlib.sha256(text).hexdigest()

    @field_validator("detail", mode="before")
    @classmethod
    def _truncate_detail(cls, detail: object) -> object:
        """Truncate the detail and replace lone surrogates, as it may quote a response."""
        return detail[:MAX_DETAIL_CHARS].encode(errors="replace").decode() if isinstance(detail, str) else detail

    @classmethod
    def ok(cls, reward: float, detail: str = "", extracted: str | None = None) -> Self:
        """Return the result of an item that was scored normally."""
        return cls(reward=float(reward), status="ok", detail=detail, extracted=extracted)

    @classmethod
    def timeout(cls, detail: str) -> Self:
        """Return a reward of 0 for a response that exceeded a time or memory limit."""
        return cls(reward=0.0, status="timeout", detail=detail)

    @classmethod
    def invalid_reference(cls, detail: str) -> Self:
        """Return a result without a reward, for an item whose reference or metadata is unusable."""
        return cls(reward=None, status="invalid_reference", detail=detail)

    @classmethod
    def error(cls, detail: str) -> Self:
        """Return a result without a reward, for an item on which the service or the verifier failed."""
        return cls(reward=None, status="error", detail=detail)

    @classmethod
    def failed_on_response(cls, detail: str) -> Self:
        """Return an error result that the response may have caused, for example by making the verifier raise."""
        return cls(reward=None, status="error", detail=detail, caused_by_response=True)


def is_list(value: object) -> bool:
    """Return whether a value is more than a number or None. Under "steps", a number is a count and not a reward."""
    return value is not None and (isinstance(value, str) or getattr(value, "ndim", not hasattr(value, "__float__")) > 0)


def read_steps(given: Any, length: float = math.inf) -> Steps:
    """Return `[[end, reward], ...]` for a response of `length` characters. Raises ValueError if it is malformed."""
    if not is_list(given):
        return []
    if not isinstance(entries := _plain(given), list | tuple):
        raise ValueError(f"steps is {given!r:.60}, not a list of [end, reward]")
    steps = []
    for index, entry in enumerate(map(_plain, entries)):
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise ValueError(f"steps[{index}] is {entry!r:.60}, not [end, reward]")
        end, reward = map(_plain, entry)
        if isinstance(end, bool) or not _is_finite(end) or end != int(end):
            raise ValueError(f"steps[{index}] ends at {end!r:.60}, which is not a character offset")
        if not 0 <= end <= length:
            extent = f" of {length} characters" if math.isfinite(length) else ""
            raise ValueError(f"steps[{index}] ends at {end!r:.60}, outside the response{extent}")
        if not _is_finite(reward):
            raise ValueError(f"steps[{index}] has the reward {reward!r:.60}, which is not a finite number")
        steps.append((int(end), float(reward)))
    return steps


def without_prefix(steps: Steps, characters: int) -> Steps:
    """Return the steps of a text, as steps of that text without its first `characters`."""
    return [(max(end - characters, 0), reward) for end, reward in steps]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # of NumPy or PyTorch


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max  # also of an integer of any size


class ScoreRequest(BaseModel):
    items: list[Item] = Field(max_length=MAX_ITEMS)


class ScoreReply(BaseModel):
    results: list[Result]


class VerifierList(BaseModel):
    verifiers: list[str]
