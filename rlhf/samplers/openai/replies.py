"""From a chat completion to the text that the model wrote, as the other engines would have it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from reward_server.protocol import END_THINKING, THINKING
from rlhf.types import FinishReason

_CUT_OFF = ("length", "model_length", "max_tokens")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_NOT_THE_MODELS_END = ("content_filter", "abort", "error", "insufficient_system_resource")


class _Part(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = msgspec.UNSET  # the stop string that was met, from vLLM
    matched_stop: Any = msgspec.UNSET  # and from SGLang


class _Usage(msgspec.Struct):
    completion_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**24)] | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str  # with its reasoning, in thinking tags, and the stop string that ended it
    finish_reason: FinishReason
    length: int | None  # in tokens, if the server counts them
    names_stops: bool  # the server says which stop string it left out
    interruption: str | None  # why the server, and not the model or the limit, ended it


def read_reply(body: bytes, stop: Sequence[str]) -> Reply:
    """Raises ValueError. A token limit may fall inside a character, which then reads as U+FFFD, as in any engine."""
    try:
        completion = msgspec.convert(json.loads(body.decode("utf-8-sig", errors="replace")), _Completion)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    choice = completion.choices[0]
    named = [value for value in (choice.stop_reason, choice.matched_stop) if value is not msgspec.UNSET]
    text = _whole_text(choice.message) + next((value for value in named if value in stop), "")
    end = min((text.index(string) + len(string) for string in stop if string in text), default=None)
    return Reply(
        text=_HALF_A_CHARACTER.sub("\ufffd", text[:end]),
        finish_reason="length" if end is None and choice.finish_reason in _CUT_OFF else "stop",
        length=completion.usage.completion_tokens if completion.usage else None,
        names_stops=bool(named),
        interruption=choice.finish_reason if choice.finish_reason in _NOT_THE_MODELS_END else None,
    )


def _whole_text(message: _Message) -> str:
    answer = _text(message.content) or message.refusal or ""
    parts = message.content if isinstance(message.content, list) else []
    reasoning = message.reasoning or message.reasoning_content or "".join(_text(part.thinking) for part in parts)
    if not reasoning or answer.lstrip().startswith(THINKING):  # some gateways send it both ways
        return answer
    return THINKING + reasoning + (END_THINKING + answer if answer else "")  # with no answer, it was still thinking


def _text(content: str | list[_Part] | None) -> str:
    return "".join(part.text or "" for part in content) if isinstance(content, list) else content or ""
