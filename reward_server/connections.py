"""Limits on clients: the access token, the size of a request, the time to send it and the number of connections.

Left to itself, uvicorn waits for ever on a half-sent request and accepts any number of connections.
"""

import asyncio
import base64
import hmac
import json
import resource
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from reward_server.protocol import MAX_BODY_BYTES, TOKEN_VARIABLE

REQUEST_SECONDS = 10  # for the headers, and for any pause in a body
MIN_BODY_RATE = 2**14  # bytes per second
# Longer than clients keep an idle connection, so that the server never closes one that a client is about to reuse.
KEEP_ALIVE_SECONDS = 120
_MAX_DESCRIPTORS = 2**16

_DETAIL = json.dumps({"detail": "the request was not sent whole in time"}).encode()
_TIMED_OUT = (
    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_DETAIL), _DETAIL)
)

_TOO_LARGE = JSONResponse({"detail": f"the body is over the limit of {MAX_BODY_BYTES} bytes"}, 413)
_UNAUTHORIZED = JSONResponse(
    {"detail": f"send the service's {TOKEN_VARIABLE} as a bearer token, or as the password of basic authentication"},
    401,
    headers={"WWW-Authenticate": 'Bearer, Basic realm="reward-server"'},
)
_STOPPING = JSONResponse(
    {"detail": "the service stopped before it finished this request; send it again"},
    503,
    headers={"Retry-After": "1", "Connection": "close"},
)


def raise_descriptor_limit() -> int:
    """Raise this process's soft limit on open files, up to 65,536 if allowed, and return the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, _MAX_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


class ConnectionDeadlines:
    """The deadlines of all connections on which the server is waiting for the client to send something.

    `descriptors` is the process's limit on open files, of which connections may take three quarters.
    """

    def __init__(self, descriptors: int) -> None:
        self.max_connections = descriptors * 3 // 4  # the rest are for workers, which must be replaceable at any time
        self.seconds_left: dict[_Connection, float] = {}  # ordered with the longest-idle connection first

    def protocol(self) -> type[asyncio.Protocol]:
        """Return the HTTP protocol class for uvicorn, whose connections keep their deadlines in this object."""
        return type("Connection", (_Connection,), {"_deadlines": self})

    async def count_down(self) -> None:
        """Take one second off every deadline, each second, and close the connections whose time is up.

        Counting ticks, not wall-clock time, means that clients are not penalized while the server itself is stalled.
        """
        while True:
            await asyncio.sleep(1)
            for connection in list(self.seconds_left):
                self.seconds_left[connection] -= 1
                if self.seconds_left[connection] < 0:
                    connection.drop()


class _Connection(HttpToolsProtocol):
    """An HTTP connection that is closed if its client is too slow, or if it is the idlest of too many."""

    _deadlines: ConnectionDeadlines
    _begun = _received = _answered = 0  # request counts; a refusal is answered before all is received

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_deadline(REQUEST_SECONDS)
        if len(self.connections) > self._deadlines.max_connections:
            next(iter(self._deadlines.seconds_left)).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._deadlines.seconds_left.pop(self, None)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._begun += 1
        self._reset_deadline()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if (left := self._deadlines.seconds_left.get(self)) is not None:
            self._set_deadline(min(left + len(body) / MIN_BODY_RATE, REQUEST_SECONDS))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._received += 1
        self._reset_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._answered += 1
        self._reset_deadline()

    def drop(self) -> None:
        """Close the connection, first replying 408 if a request was partly received."""
        del self._deadlines.seconds_left[self]
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return self.transport.abort()  # `close` would wait for a client that does not read
        if self._begun > self._answered:
            self.transport.write(_TIMED_OUT)
        return self.transport.close()

    def _reset_deadline(self) -> None:
        """Restart the countdown: short in mid-request, long between requests, and none while a reply is prepared."""
        self._deadlines.seconds_left.pop(self, None)
        if self._received <= self._answered and self in self.connections:
            self._set_deadline(REQUEST_SECONDS if self._begun > self._received else KEEP_ALIVE_SECONDS)

    def _set_deadline(self, seconds: float) -> None:
        self._deadlines.seconds_left.pop(self, None)
        self._deadlines.seconds_left[self] = seconds


class RequestGuard:
    """ASGI middleware that checks each request's token and body size before the app parses it.

    It also cancels the work of a client that has disconnected, so that the client's retries do not queue behind it.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def reply(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            await self._check_and_forward(scope, receive, reply)
        except asyncio.CancelledError:  # the shutdown has timed out, and uvicorn would reply with a 500
            if not has_replied:
                await _STOPPING(scope, receive, send)

    async def _check_and_forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the request's body and pass it to the app, or reply 401 to a wrong token or 413 to a large body."""
        headers = Headers(scope=scope)
        if self._token and scope["path"] != "/health" and not hmac.compare_digest(_credential(headers), self._token):
            return await _UNAUTHORIZED(scope, receive, send)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return await _TOO_LARGE(scope, receive, send)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            if len(body) > MAX_BODY_BYTES:
                return await _TOO_LARGE(scope, receive, send)
            more = message["more_body"]
        return await self._forward(scope, bytes(body), receive, send)

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the app on a request whose body has been read, and cancel it if the client disconnects."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body, "more_body": False})
        answering = asyncio.ensure_future(self._app(scope, replay.get, send))
        hung_up = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
        try:
            await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            hung_up.cancel()


def _credential(headers: Headers) -> bytes:
    """Return the bearer token or the basic-authentication password in the headers, or b"" if there is none."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
