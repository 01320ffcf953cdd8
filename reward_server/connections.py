"""Bounds what clients can hold: uvicorn waits for ever on a half-sent request, and accepts without limit."""

import asyncio
import json
import resource
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_SECONDS = 10  # for the headers, and for any pause in a body
MIN_BODY_RATE = 2**14  # bytes per second
# Longer than clients keep an idle connection, so that it is they who close it, never we in mid-request.
KEEP_ALIVE_SECONDS = 120
_MOST_DESCRIPTORS = 2**16

_DETAIL = json.dumps({"detail": "the request was not sent whole in time"}).encode()
_TIMED_OUT = (
    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_DETAIL), _DETAIL)
)


def raise_descriptor_limit() -> int:
    """Most shells allow 1,024 and let a program ask for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, _MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


class Connections:
    """Keeps the clock of each connection on which it is the client's turn. One being answered has none."""

    def __init__(self, descriptors: int) -> None:
        self.most = descriptors * 3 // 4  # the rest are for workers, which must be replaceable at any time
        self.seconds_left: dict[_Connection, float] = {}  # the one that has been silent for longest comes first

    def protocol(self) -> type[asyncio.Protocol]:
        return type("Connection", (_Connection,), {"_all": self})

    async def count_down(self) -> None:
        """By ticks and not by the clock, so that time in which the server could not read is not held against anyone."""
        while True:
            await asyncio.sleep(1)
            for connection in list(self.seconds_left):
                self.seconds_left[connection] -= 1
                if self.seconds_left[connection] < 0:
                    connection.give_up()


class _Connection(HttpToolsProtocol):
    _all: Connections
    _begun = _received = _answered = 0  # requests; a refusal is answered before it is received

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._allow(REQUEST_SECONDS)
        if len(self.connections) > self._all.most:
            next(iter(self._all.seconds_left)).give_up()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all.seconds_left.pop(self, None)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._begun += 1
        self._restart_clock()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if (left := self._all.seconds_left.get(self)) is not None:
            self._allow(min(left + len(body) / MIN_BODY_RATE, REQUEST_SECONDS))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._received += 1
        self._restart_clock()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._answered += 1
        self._restart_clock()

    def give_up(self) -> None:
        del self._all.seconds_left[self]
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return self.transport.abort()  # `close` would wait for a client that does not read
        if self._begun > self._answered:
            self.transport.write(_TIMED_OUT)
        return self.transport.close()

    def _restart_clock(self) -> None:
        self._all.seconds_left.pop(self, None)
        if self._received <= self._answered and self in self.connections:
            self._allow(REQUEST_SECONDS if self._begun > self._received else KEEP_ALIVE_SECONDS)

    def _allow(self, seconds: float) -> None:
        self._all.seconds_left.pop(self, None)
        self._all.seconds_left[self] = seconds
