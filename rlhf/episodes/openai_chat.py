"""The JSON of OpenAI's /v1/chat/completions."""

import json
import secrets
import time
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, field_validator

from rlhf.chat.rendering import with_arguments_as_text
from rlhf.data.conversations import as_schemas, read_conversation
from rlhf.data.messages import BadRow
from rlhf.types import Message

Body = dict[str, Any]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Any other field is ignored. Sampling settings are the recipe's, or the logprobs would not be the policy's."""

    model: str | None = None
    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    n: int | None = Field(default=None, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: list[str] | None = Field(default=None, max_length=16)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(string.encode(errors="replace").decode() for string in self.stop or () if string)


class Choice(NamedTuple):
    message: Message
    finish_reason: str
    tokens: int


def read_request(body: bytes) -> ChatRequest:
    """With messages and tools as chat templates take them. Raises BadRow."""
    try:
        request = ChatRequest.model_validate(json.loads(body))
        request.messages = read_conversation(request.messages, "messages")
        request.tools = None if request.tool_choice == "none" else as_schemas(request.tools)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRow(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None
    except BadRow:
        raise
    except (ValueError, RecursionError) as error:
        raise BadRow(f"the request is not JSON: {error}") from None
    return request


def answer_body(request: ChatRequest, choices: list[Choice], prompt_tokens: int) -> Body:
    sampled = sum(choice.tokens for choice in choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or "policy",
        "choices": [
            {"index": index, "message": _message(choice.message), "finish_reason": choice.finish_reason}
            for index, choice in enumerate(choices)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": prompt_tokens + sampled,
        },
    }


def event_stream(request: ChatRequest, answer: Body) -> str:
    """The same answer as server-sent events."""
    head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[Body] = []
    for choice in answer["choices"]:
        message = dict(choice["message"])
        calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
        steps = [*((delta, None) for delta in (message, *calls)), ({}, choice["finish_reason"])]
        chunks += [{"choices": [{"index": choice["index"], "delta": d, "finish_reason": end}]} for d, end in steps]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": answer["usage"]})
    return "".join(f"data: {event}\n\n" for event in (*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"))


def error_body(message: str, code: str | None) -> Body:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def _message(message: Message) -> Message:
    is_call = "tool_calls" in message
    return with_arguments_as_text(message) | {"content": message["content"] or None} if is_call else message
