"""What a request must pass before it is parsed, the token and the size limit, and how an unfinished one ends."""

import asyncio
import base64
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reward_server.protocol import MAX_BODY_BYTES, TOKEN_VARIABLE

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


class Gate:
    """Checks each request. Drops the work of a client that has hung up, so that its retries do not queue behind it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def reply(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            await self._admit(scope, receive, reply)
        except asyncio.CancelledError:  # uvicorn cancels what outlasts the drain, and would answer it with a 500
            if not has_replied:
                await _STOPPING(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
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
        return await self._answer(scope, bytes(body), receive, send)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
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
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
