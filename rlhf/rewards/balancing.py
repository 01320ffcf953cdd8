"""Spreads HTTP requests over the addresses that one host name resolves to."""

import asyncio
import contextlib
import socket
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import httpx

_MAX_ADDRESS_COOLDOWN = 600  # the most seconds for which an address that has failed is avoided
_RESOLVE_EVERY_SECONDS = 5
_RESOLVE_TIMEOUT_SECONDS = 1
ON_BYTES = "on_bytes"  # a request extension: a function to call whenever part of a successful reply arrives


@dataclass
class _AddressLoad:
    """The load and health of one IP address."""

    in_flight: int = 0
    used_at: float = 0.0
    cooldown: float = 0.0  # seconds; doubles with each failure in a row
    avoid_until: float = 0.0

    def note_failure(self) -> None:
        now = time.monotonic()
        if now >= self.avoid_until:  # requests that fail together count once
            self.cooldown = min(max(2 * self.cooldown, _RESOLVE_EVERY_SECONDS), _MAX_ADDRESS_COOLDOWN)
            self.avoid_until = now + self.cooldown


class BalancingTransport(httpx.AsyncHTTPTransport):
    """A transport for one host, which sends each plain HTTP request to that host's least busy IPv4 address.

    A scaled service has an address for each container. An ordinary client keeps its connections alive, and so stays
    with the addresses that it reached first, however busy they are.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._loads: defaultdict[str, _AddressLoad] = defaultdict(_AddressLoad)
        self._addresses: list[str] = []
        self._resolve_at = 0.0
        self._resolving = asyncio.Lock()

    @property
    def has_several_addresses(self) -> bool:
        return len(self._addresses) > 1

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        addresses = await self._resolve(request.url.host) if request.url.scheme == "http" else []
        healthy = [address for address in addresses if self._loads[address].avoid_until <= time.monotonic()]
        if len(addresses) > 1 and healthy:
            address = min(healthy, key=lambda each: (self._loads[each].in_flight, self._loads[each].used_at))
            try:
                return await self._send_to(address, request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                pass  # a machine may listen on only one of its addresses; connecting by name tries them all
        return await self._exchange(request)

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        """Send a request and read its whole reply, since an address is busy until the body has ended."""
        body = bytearray()
        async with contextlib.aclosing(await super().handle_async_request(request)) as response:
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
            load.cooldown = 0.0
        return response

    async def _resolve(self, host: str) -> list[str]:
        """Return the host's IPv4 addresses, which are looked up again every few seconds."""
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
