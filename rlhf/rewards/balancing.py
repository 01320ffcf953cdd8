"""Spreads requests over the addresses of one host name, such as the containers of a scaled service.

A plain client keeps its connections alive, so it stays with the addresses that it reached first, however busy they are.
"""

import asyncio
import socket
import time
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import httpx

_RESOLVE_EVERY_SECONDS = 5
_RESOLVE_TIMEOUT_SECONDS = 1
_MAX_REST_SECONDS = 600
ON_BYTES = "on_bytes"  # a request's extension: called whenever a part of a successful reply arrives


@dataclass
class _Load:
    in_flight: int = 0
    used_at: float = 0.0
    rest_seconds: float = 0.0  # doubles with each failure in a row
    rests_until: float = 0.0

    def note_failure(self) -> None:
        now = time.monotonic()
        if now >= self.rests_until:  # requests that fail together count once
            self.rest_seconds = min(max(2 * self.rest_seconds, _RESOLVE_EVERY_SECONDS), _MAX_REST_SECONDS)
            self.rests_until = now + self.rest_seconds


class BalancingTransport(httpx.AsyncHTTPTransport):
    """Sends each plain HTTP request to the least busy IPv4 address of its host. It serves a single host."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._loads: defaultdict[str, _Load] = defaultdict(_Load)
        self._addresses: list[str] = []
        self._resolve_at = 0.0
        self._resolving = asyncio.Lock()

    @property
    def has_several_addresses(self) -> bool:
        return len(self._addresses) > 1

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        addresses = await self._resolve(request.url.host) if request.url.scheme == "http" else []
        rested = [address for address in addresses if self._loads[address].rests_until <= time.monotonic()]
        if len(addresses) > 1 and rested:
            address = min(rested, key=lambda each: (self._loads[each].in_flight, self._loads[each].used_at))
            try:
                return await self._send_to(address, request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                pass  # a machine may listen on only one of its addresses; connecting by name tries them all
        return await self._exchange(request)

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        """Send a request and read its whole reply, since an address is busy until the body has ended."""
        body = bytearray()
        async with aclosing(await super().handle_async_request(request)) as response:
            async for chunk in response.aiter_raw():
                body += chunk
                if response.is_success and (on_bytes := request.extensions.get(ON_BYTES)):
                    on_bytes()
        return httpx.Response(response.status_code, headers=response.headers, stream=httpx.ByteStream(bytes(body)))

    async def _send_to(self, address: str, request: httpx.Request) -> httpx.Response:
        load = self._loads[address]
        load.in_flight += 1
        load.used_at = time.monotonic()
        url = request.url.copy_with(host=address)
        direct = httpx.Request(
            request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
        )
        try:
            response = await self._exchange(direct)
        except (httpx.TransportError, asyncio.CancelledError):  # the caller cancels a request to a silent server
            load.note_failure()
            raise
        finally:
            load.in_flight -= 1
        if response.is_server_error:
            load.note_failure()
        else:
            load.rest_seconds = 0.0
        return response

    async def _resolve(self, host: str) -> list[str]:
        async with self._resolving:
            if time.monotonic() >= self._resolve_at:
                loop = asyncio.get_running_loop()
                try:
                    async with asyncio.timeout(_RESOLVE_TIMEOUT_SECONDS):
                        found = await loop.getaddrinfo(host, None, family=socket.AF_INET, type=socket.SOCK_STREAM)
                    self._addresses = sorted({str(entry[4][0]) for entry in found})
                except TimeoutError:
                    pass  # every request waits for this, so the old addresses serve until the next try
                except OSError:
                    self._addresses = []  # connecting by name reports it
                self._resolve_at = time.monotonic() + _RESOLVE_EVERY_SECONDS
        return self._addresses
