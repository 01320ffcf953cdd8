"""Requests chat completions from `eval.endpoint`, and reads them into the text that the model wrote."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import httpx
import msgspec
from tenacity import wait_combine, wait_random

from reward_server.chat_api import ChatApi, NoAnswer, model_names, pause_before_retry
from reward_server.secrets import MASK, redact
from rlhf.chat.reasoning import END_THINKING, THINKING
from rlhf.runtime.errors import InputError
from rlhf.runtime.urls import is_http
from rlhf.types import FinishReason

_CUT_OFF = ("length", "model_length", "max_tokens")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_INTERRUPTED = ("content_filter", "abort", "error", "insufficient_system_resource")

KEY_VARIABLE = "RLHF_EVAL_API_KEY"  # not OPENAI_API_KEY, so that one provider's key never goes to another by default
ATTEMPTS = 8  # the pauses between them add up to over a minute, the usual window of a rate limit
PAUSE = wait_combine(pause_before_retry, wait_random(0, 0.5))
CONNECT_SECONDS = 10.0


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
    """A chat completion, in the form in which the other engines would return the same response."""

    text: str  # with its reasoning, in thinking tags, and the stop string that ended it
    finish_reason: FinishReason
    length: int | None  # in tokens, if the server counts them
    names_stops: bool  # whether the server reports which stop string it met
    interruption: str | None  # the finish reason, if the server ended the response, as by a content filter


def read_reply(body: bytes, stop: Sequence[str]) -> Reply:
    """Parse the body of a chat completion, and cut its text after the first `stop` string.

    Raises ValueError if the body is no completion. A character that the token limit split becomes U+FFFD, as with any
    engine.
    """
    try:
        completion = msgspec.convert(json.loads(body.decode("utf-8-sig", errors="replace")), _Completion)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    choice = completion.choices[0]
    named = [value for value in (choice.stop_reason, choice.matched_stop) if value is not msgspec.UNSET]
    text = _text_with_reasoning(choice.message) + next((value for value in named if value in stop), "")
    end = min((text.index(string) + len(string) for string in stop if string in text), default=None)
    return Reply(
        text=_LONE_SURROGATE.sub("\ufffd", text[:end]),
        finish_reason="length" if end is None and choice.finish_reason in _CUT_OFF else "stop",
        length=completion.usage.completion_tokens if completion.usage else None,
        names_stops=bool(named),
        interruption=choice.finish_reason if choice.finish_reason in _INTERRUPTED else None,
    )


def _text_with_reasoning(message: _Message) -> str:
    """Return a message's text, preceded by its reasoning in `<think>` tags if the server sent that separately."""
    answer = _text(message.content) or message.refusal or ""
    parts = message.content if isinstance(message.content, list) else []
    reasoning = message.reasoning or message.reasoning_content or "".join(_text(part.thinking) for part in parts)
    if not reasoning or answer.lstrip().startswith(THINKING):  # some gateways send it both ways
        return answer
    if not answer:  # the model was still thinking
        return THINKING + reasoning
    return THINKING + reasoning + END_THINKING + answer


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content)
    return content or ""


class ChatClient:
    """The client for `eval.endpoint`. It checks the URL and key, and turns failures into readable NoAnswer errors."""

    def __init__(self, url: str, connections: int, timeout: float) -> None:
        if not is_http(url := url.strip()):
            raise InputError("eval.endpoint is not a URL. Write it as http://host:port/v1.")
        if httpx.URL(url).userinfo:
            raise InputError(f"eval.endpoint holds a user or a password. Put the API's key in {KEY_VARIABLE}.")
        self._key = key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", key):  # httpx would refuse the header, and quote it
            raise InputError(f"{KEY_VARIABLE} holds a space, a line break or a character that is not ASCII.")
        self._api = ChatApi(url, key, connections, httpx.Timeout(timeout, connect=CONNECT_SECONDS))
        self.name = self._api.name
        self._was_reached = False

    async def close(self) -> None:
        await self._api.close()

    async def complete(self, body: dict[str, Any], stop: Sequence[str]) -> Reply:
        """Request one completion, and return it cut after the first of the `stop` strings.

        Raise NoAnswer on failure.
        """
        try:
            # An address that has never answered is more likely wrong than busy.
            response = await self._api.request_completion(body, ATTEMPTS, PAUSE, retry_unreachable=self._was_reached)
        except httpx.HTTPError as error:
            raise NoAnswer(f"it does not answer: {self._quoted(repr(error))}") from None
        self._was_reached = True
        if (status := response.status_code) == httpx.codes.UNAUTHORIZED:  # such replies quote parts of the key
            advice = f"refuses the key in {KEY_VARIABLE}" if self._key else f"needs a key. Put it in {KEY_VARIABLE}"
            raise NoAnswer(f"it {advice}", status)
        if not response.is_success:
            moved_to = response.headers.get("Location", "").partition("?")[0]  # the query may hold a key
            said = moved_to if response.is_redirect else _error_message(response)
            raise NoAnswer(f"it answered {status}: {self._quoted(said)}", status)
        try:
            return read_reply(response.content, stop)
        except ValueError:
            raise NoAnswer(f"its reply is no chat completion: {self._quoted(response.text)}") from None

    async def models(self) -> list[str]:
        """Return the names of the models that the API lists, or [] if it lists none or does not answer."""
        try:
            return model_names(await self._api.request_models(CONNECT_SECONDS))
        except httpx.HTTPError:
            return []

    def _quoted(self, text: str) -> str:
        """Return a server's text for use in an error message: on one line, shortened, and with secrets masked."""
        if self._key:  # `redact` does not learn a short key from the environment
            text = text.replace(self._key, MASK)
        return " ".join(redact(text).split())[:300].rstrip(".")


def _error_message(response: httpx.Response) -> str:
    """Return the message of an OpenAI-style error response, or else its whole body."""
    with suppress(ValueError, LookupError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text
