"""One chat API over HTTP: its key, its retries, and its failures in words."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    retry_if_result,
    stop_after_attempt,
    wait_combine,
    wait_random,
)

from reward_server.secrets import redact
from reward_server.verifiers.judge_client import NoAnswer, is_local, is_worth_repeating, model_names, pause_before_retry
from rlhf.runtime.errors import InputError
from rlhf.runtime.urls import is_http, without_secrets
from rlhf.samplers.openai.replies import Reply, read_reply

KEY_VARIABLE = "RLHF_EVAL_API_KEY"  # a name of our own, so that one provider's key never goes to another unasked
ATTEMPTS = 8  # their pauses outlast a rate limit that is counted by the minute
PAUSE = wait_combine(pause_before_retry, wait_random(0, 0.5))
CONNECT_SECONDS = 10.0


class ChatClient:
    def __init__(self, url: str, connections: int, timeout: float) -> None:
        if not is_http(url := url.strip()):
            raise InputError("eval.endpoint is not a URL. Write it as http://host:port/v1.")
        self._url, self.name = httpx.URL(url), without_secrets(url)
        if self._url.userinfo:
            raise InputError(f"eval.endpoint holds a user or a password. Put the API's key in {KEY_VARIABLE}.")
        self._key = key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", key):  # httpx would refuse the header, and quote it
            raise InputError(f"{KEY_VARIABLE} holds a space, a line break or a character that is not ASCII.")
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=connections)
        self._http = httpx.AsyncClient(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(limits=limits) if is_local(self._url.host) else None,  # no proxy
        )
        self._was_reached = False

    async def close(self) -> None:
        await self._http.aclose()

    async def complete(self, body: dict[str, Any], stop: Sequence[str]) -> Reply:
        """Raises NoAnswer, with the status if that was not a success."""
        # An address that has never answered is more likely wrong than busy.
        lost = retry_if_exception_type(httpx.TransportError if self._was_reached else ())
        retrying = AsyncRetrying(
            retry=lost | retry_if_result(is_worth_repeating),
            stop=stop_after_attempt(ATTEMPTS),
            wait=PAUSE,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            response: httpx.Response = await retrying(
                self._http.post, self._route("chat/completions"), content=json.dumps(body)
            )
        except httpx.HTTPError as error:
            raise NoAnswer(f"it does not answer: {self._quoted(repr(error))}") from None
        self._was_reached = True
        if (status := response.status_code) == httpx.codes.UNAUTHORIZED:  # such replies quote parts of the key
            advice = f"refuses the key in {KEY_VARIABLE}" if self._key else f"needs a key. Put it in {KEY_VARIABLE}"
            raise NoAnswer(f"it {advice}", status)
        if not response.is_success:
            moved_to = response.headers.get("Location", "").partition("?")[0]  # the query may hold a key
            said = moved_to if response.is_redirect else _complaint(response)
            raise NoAnswer(f"it answered {status}: {self._quoted(said)}", status)
        try:
            return read_reply(response.content, stop)
        except ValueError:
            raise NoAnswer(f"its reply is no chat completion: {self._quoted(response.text)}") from None

    async def models(self) -> list[str]:
        """Empty if it lists none."""
        try:
            return model_names(await self._http.get(self._route("models"), timeout=CONNECT_SECONDS))
        except httpx.HTTPError:
            return []

    def _route(self, name: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/').removesuffix('/chat/completions')}/{name}")

    def _quoted(self, text: str) -> str:
        text = redact(text.replace(self._key, "***") if self._key else text)
        return " ".join(text.split())[:300].rstrip(".")


def _complaint(response: httpx.Response) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text
