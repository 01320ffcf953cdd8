"""The HTTP client for an OpenAI-style chat API, shared by the `judge` verifier and by `rlhf eval` on an endpoint.

It is written on httpx because importing the `openai` package would add most of a second to every start.
"""

import contextlib
import functools
import ipaddress
import json
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar
from typing import Any

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, retry_if_result, stop_after_attempt
from tenacity.wait import WaitBaseT

from reward_server.secrets import redact, without_secrets

DOCKER_HOST_NAME = "host.docker.internal"
REFUSED = (400, 413, 422)  # statuses that blame the request, and not the server or the key
TRIAL_PROMPT = "Reply with the word OK."
_MAX_RETRY_AFTER_SECONDS = 120.0


class NoAnswer(Exception):
    """Raised when a chat API gives no usable completion. `status` is the HTTP status, if it replied with an error."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(redact(reason))  # a server may quote the key that it refuses
        self.status = status


class ChatApi:
    """A connection pool to one chat API, which sends requests and retries temporary failures.

    `url` runs up to and including /v1. `key` is sent as a bearer token unless it is empty.
    """

    def __init__(self, url: str, key: str, timeout: httpx.Timeout) -> None:
        self.url = httpx.URL(url)
        self.name = without_secrets(url)
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._completions = self._route("chat/completions")
        self._new_client = functools.partial(
            httpx.AsyncClient, headers=headers, timeout=timeout, cookies=CookieJar(),
            verify=httpx.create_ssl_context(), trust_env=not is_local(self.url.host),
        )  # fmt: skip
        self._clients = [self._new_client()]
        self._idle = self._clients.copy()

    async def request_completion(
        self, body: dict[str, Any], attempts: int, pause: WaitBaseT, retry_unreachable: bool = True
    ) -> httpx.Response:
        """Post `body` to /chat/completions, retrying temporary failures, and return the last response.

        The response may have an error status. `pause` gives the seconds to wait between attempts. A failed connection
        or a timeout is retried only if `retry_unreachable`. Raises httpx.HTTPError if the last attempt got no response.
        """
        should_retry = retry_if_exception_type(httpx.TransportError if retry_unreachable else ())
        retrying = AsyncRetrying(
            retry=should_retry | retry_if_result(_is_worth_retrying),
            stop=stop_after_attempt(attempts),
            wait=pause,
            retry_error_callback=_last_outcome,
        )
        with self._idle_client() as client:
            return await retrying(client.post, self._completions, content=json.dumps(body))

    async def request_models(self, timeout: float) -> httpx.Response:
        """Return the response of /models, for `model_names`. Raise httpx.HTTPError if none comes in `timeout` s."""
        with self._idle_client() as client:
            return await client.get(self._route("models"), timeout=timeout)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()

    @contextlib.contextmanager
    def _idle_client(self) -> Iterator[httpx.AsyncClient]:
        """Lend a client that has no request under way, and make one if there is none.

        So each has one connection. In a shared client, every request costs time in the square of its connections.
        """
        if not self._idle:
            self._clients.append(self._new_client())
            self._idle.append(self._clients[-1])
        client = self._idle.pop()
        try:
            yield client
        finally:
            self._idle.append(client)

    def _route(self, name: str) -> httpx.URL:
        base = self.url.path.rstrip("/").removesuffix("/chat/completions")
        return self.url.copy_with(path=f"{base}/{name}")


def model_names(listing: httpx.Response) -> list[str]:
    """Return the model ids in a response of /models, or [] if it is not such a list."""
    try:
        return [str(model["id"]) for model in listing.json()["data"]]
    except (ValueError, LookupError, TypeError):
        return []


def is_local(host: str) -> bool:
    """Return True if `host` is this machine or a container's Docker host, which must not be reached by a proxy."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == DOCKER_HOST_NAME or host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def is_temporary(status: int) -> bool:
    """Return True if an HTTP status means a timeout, a rate limit or a server error, so that a retry may succeed."""
    return status in (408, 429) or status >= 500


def retry_after(response: httpx.Response) -> float:
    """Return the seconds to wait that the Retry-After header gives as a number or a date, or 0 if it gives none."""
    value = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def pause_before_retry(state: RetryCallState) -> float:
    """Return the seconds to wait before the next attempt: 0.5 and doubling, or Retry-After if that is longer."""
    asked = retry_after(state.outcome.result()) if state.outcome and not state.outcome.failed else 0.0
    return max(asked, 2.0 ** (state.attempt_number - 2))


def _is_worth_retrying(response: httpx.Response) -> bool:
    return is_temporary(response.status_code) and retry_after(response) <= _MAX_RETRY_AFTER_SECONDS


def _last_outcome(state: RetryCallState) -> httpx.Response:
    """Return the last attempt's response, or raise its error, in place of tenacity's RetryError."""
    assert state.outcome
    return state.outcome.result()
