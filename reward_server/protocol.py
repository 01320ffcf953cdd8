"""What clients and the service exchange. Imports only pydantic."""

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
    prompt: Prompt | None = Field(default=None, description="Text, or a list of chat messages")
    response: str
    reference: Any = Field(default=None, description="What the verifier judges the response against")
    metadata: dict[str, Any] | None = Field(default_factory=dict, description="The row's other columns")
    truncated: bool = Field(default=False, description="The response was cut off by a limit, not ended by the model")

    @model_validator(mode="after")
    def _response_holds_its_opening_tag(self) -> Self:
        self.response = self.opened_by(THINKING)
        return self

    def opened_by(self, tag: str) -> str:
        """The response, with `tag` before it if a text prompt ends in it and the client has not put it there."""
        is_in_prompt = isinstance(self.prompt, str) and self.prompt.rstrip().endswith(tag)
        return tag + self.response if is_in_prompt and not self.response.startswith(tag) else self.response


class Result(BaseModel):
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
    def _short_and_distinct(cls, extracted: object) -> str | None:
        """Another service may use the name for something else, which must not cost the item its reward."""
        if not isinstance(extracted, str):
            return None
        text = extracted.encode(errors="backslashreplace")
        return text.decode() if len(text) <= MAX_DETAIL_CHARS else hashlib.sha256(text).hexdigest()

    @field_validator("detail", mode="before")
    @classmethod
    def _short_and_encodable(cls, detail: object) -> object:
        """Details quote responses, which can be long and can hold lone surrogates."""
        return detail[:MAX_DETAIL_CHARS].encode(errors="replace").decode() if isinstance(detail, str) else detail

    @classmethod
    def ok(cls, reward: float, detail: str = "", extracted: str | None = None) -> Self:
        return cls(reward=float(reward), status="ok", detail=detail, extracted=extracted)

    @classmethod
    def timeout(cls, detail: str) -> Self:
        return cls(reward=0.0, status="timeout", detail=detail)

    @classmethod
    def invalid_reference(cls, detail: str) -> Self:
        return cls(reward=None, status="invalid_reference", detail=detail)

    @classmethod
    def error(cls, detail: str) -> Self:
        return cls(reward=None, status="error", detail=detail)

    @classmethod
    def failed_on_response(cls, detail: str) -> Self:
        """Return an error that the response may have caused, as when it makes a verifier raise or a judge ramble."""
        return cls(reward=None, status="error", detail=detail, caused_by_response=True)


class ScoreRequest(BaseModel):
    items: list[Item] = Field(max_length=MAX_ITEMS)


class ScoreReply(BaseModel):
    results: list[Result]


class VerifierList(BaseModel):
    verifiers: list[str]
