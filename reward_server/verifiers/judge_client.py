"""The judge's side of an OpenAI-style chat API. What a server refuses is learnt from its replies, not from names."""

import contextlib
import ipaddress
import json
import logging
import os
import re
import time
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, retry_if_result, stop_after_attempt

from reward_server.errors import SetupError
from reward_server.secrets import redact
from reward_server.verifiers.conversation import Chat

log = logging.getLogger(__name__)

KEY_VARIABLE = "REWARD_JUDGE_API_KEY"
DOCKER_HOST_NAME = "host.docker.internal"
_BRIEF, _LONG = 512, 16384  # tokens for a verdict, and for a model that reasons first
_LONGEST_WAIT = 120.0
_REFUSAL = re.compile(r"unsupported|not support|unrecogni|unknown|unexpected|(not|is) (permitted|allowed)|deprecated")


class NoAnswer(Exception):
    def __init__(self, reason: str, status: int | None = None, is_cut_off: bool = False) -> None:
        super().__init__(redact(reason))  # a server may quote the key that it refuses
        self.status = status
        # The start-up check has shown that the settings work, so these refusals are of the text: too long, or filtered.
        self.is_about_the_chat = is_cut_off or status in (400, 413, 422)


class JudgeClient:
    def __init__(
        self, url: str, body: dict[str, Any], max_tokens: int | None, connections: int, timeout: float, retries: int
    ) -> None:
        """`body` holds the model's name, and whatever else the user wants in each request."""
        self._place = httpx.URL(url).copy_with(userinfo=b"", query=None)
        self._body, self._retries = body, retries
        self._limit, self._may_grow = max_tokens or _BRIEF, max_tokens is None
        self._refused: set[str] = set()
        key = os.environ.get(KEY_VARIABLE)
        limits = httpx.Limits(max_connections=connections, max_keepalive_connections=connections)
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=timeout,
            limits=limits,
            # Given a transport, httpx ignores the proxy variables but still reads those for certificates.
            transport=httpx.AsyncHTTPTransport(limits=limits) if is_local(self._place.host) else None,
        )

    async def check(self) -> None:
        """Tries the model, as a server may answer to names that it does not list."""
        try:
            listing = await self._http.get("models")
        except httpx.HTTPError as error:
            advice = _container_advice(self._place.host)
            raise SetupError(f"the judge at {self._place} does not answer: {error!r}{advice}") from error
        try:
            await self._send([{"role": "user", "content": "Reply with the word OK."}], self._limit, retries=0)
        except NoAnswer as error:
            model, served = self._body["model"], model_names(listing)
            said = " ".join(str(error).split())[:300]
            if error.status == 401 or (error.status == 403 and not listing.is_success):
                raise SetupError(f"the judge at {self._place} refuses the key in {KEY_VARIABLE}") from error
            if error.status not in (None, 429) and served and model not in served:
                names = ", ".join(served[:20]) + ", ..." * (len(served) > 20)
                raise SetupError(f"the judge at {self._place} has no model {model!r}, only {names}; {said}") from error
            if error.status and not _may_pass(error.status):
                raise SetupError(f"the model {model!r} at {self._place} cannot be used: {said}") from error
            log.warning("the model %r could not be tried: %s", model, said)

    async def complete(self, chat: Chat) -> str:
        limit = self._limit
        text, is_cut_off = await self._within(chat, limit)
        if is_cut_off and self._may_grow and limit < _LONG:
            text, is_cut_off = await self._within(chat, _LONG)
            if not is_cut_off:  # a model that only rambles must not raise the limit for all
                self._limit = _LONG
        if is_cut_off:
            advice = "raise `max_tokens` or its context, or let it reason less"
            raise NoAnswer(f"the judge was cut off; {advice}: {text}", is_cut_off=True)
        return text

    async def close(self) -> None:
        await self._http.aclose()

    async def _within(self, chat: Chat, limit: int) -> tuple[str, bool]:
        """The reply's text, and whether it was cut off."""
        try:
            reply = await self._send(chat, limit, self._retries)
        except NoAnswer as error:
            if not (self._may_grow and error.status in (400, 422) and "token" in str(error)):
                raise
            reply = await self._send(chat, None, self._retries)  # the model has less room than that: it may use it all
        try:
            completion = reply.json()
            choice = completion["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part["type"] == "text")
            if ((completion.get("usage") or {}).get("completion_tokens") or 0) > limit:
                self._refused.add("max_completion_tokens")  # an older server ignores it without a word
            return content.strip(), choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoAnswer(f"the judge's reply is no chat completion: {reply.text}") from None

    async def _send(self, chat: Chat, limit: int | None, retries: int) -> httpx.Response:
        dropped = set(self._refused)
        while True:  # ends, as each round gives up one of the three settings
            limits = [key for key in ("max_completion_tokens", "max_tokens") if limit and key not in dropped]
            settings = dict.fromkeys(limits[:1], limit) | ({} if "temperature" in dropped else {"temperature": 0})
            reply = await self._post(json.dumps(settings | self._body | {"messages": chat}), retries)
            if reply.is_success:
                self._refused |= dropped  # only now is it known that they were the cause
                return reply
            if not (refused := _refused_settings(reply) & (settings.keys() - self._body.keys())):
                raise NoAnswer(f"the judge answered {reply.status_code}: {reply.text}", reply.status_code)
            dropped |= refused

    async def _post(self, body: str, retries: int) -> httpx.Response:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(httpx.TransportError) | retry_if_result(is_worth_repeating),
            stop=stop_after_attempt(1 + retries),
            wait=pause_before_retry,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),  # the last reply, or its error
        )
        try:
            return await retrying(self._http.post, "chat/completions", content=body)
        except httpx.HTTPError as error:
            raise NoAnswer(f"the judge at {self._place} does not answer: {error!r}") from error


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == DOCKER_HOST_NAME or host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def _container_advice(host: str) -> str:
    if host == DOCKER_HOST_NAME:
        return ". A judge on the host must listen on Docker's bridge or on 0.0.0.0, not only on 127.0.0.1."
    if is_local(host) and Path("/.dockerenv").exists():
        return f". In a container, {host} is the container itself; the host is {DOCKER_HOST_NAME}."
    return ""


def retry_after(reply: httpx.Response) -> float:
    """Seconds, from a number or a date; 0 if the reply names none."""
    value = reply.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def pause_before_retry(state: RetryCallState) -> float:
    asked = retry_after(state.outcome.result()) if state.outcome and not state.outcome.failed else 0.0
    return max(asked, 2.0 ** (state.attempt_number - 2))


def _may_pass(status: int) -> bool:
    return status in (408, 429) or status >= 500


def is_worth_repeating(reply: httpx.Response) -> bool:
    return _may_pass(reply.status_code) and retry_after(reply) <= _LONGEST_WAIT


def _refused_settings(reply: httpx.Response) -> set[str]:
    """The first one that it names: later ones are advice, or an echo of the request."""
    text = reply.text.lower()
    named = re.search(r"temperature|max_completion_tokens|max_tokens", text)
    return {named[0]} if named and reply.status_code in (400, 422) and _REFUSAL.search(text) else set()


def model_names(listing: httpx.Response) -> list[str]:
    try:
        return [str(model["id"]) for model in listing.json()["data"]]
    except (ValueError, LookupError, TypeError):
        return []
