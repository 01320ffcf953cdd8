"""The request and reply schemas of the reward service. Only pydantic is imported, as the trainer uses them too."""

import hashlib
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

MAX_BODY_BYTES = 32 * 2**20
MAX_ITEMS = 1024
MAX_DETAIL_CHARS = 300
TOKEN_VARIABLE = "REWARD_SERVER_TOKEN"
THINKING, END_THINKING = "<think>", "</think>"  # around a model's reasoning

Status = Literal["ok", "timeout", "invalid_reference", "error"]
Prompt = str | list[dict[str, Any]]


class Item(BaseModel):
    """One response to score, with its prompt and reference."""

    prompt: Prompt | None = Field(default=None, description="Text, or a list of chat messages")
    response: str
    reference: Any = Field(default=None, description="What the verifier judges the response against")
    metadata: dict[str, Any] | None = Field(default_factory=dict, description="The row's other columns")
    truncated: bool = Field(default=False, description="The response was cut off by a limit, not ended by the model")

    @model_validator(mode="after")
    def _prepend_thinking_tag(self) -> Self:
        self.response = self.opened_by(THINKING)
        return self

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


class ScoreRequest(BaseModel):
    items: list[Item] = Field(max_length=MAX_ITEMS)


class ScoreReply(BaseModel):
    results: list[Result]


class VerifierList(BaseModel):
    verifiers: list[str]
