"""OpenEnv's wire protocol: a WebSocket for each session, and how many of those a server has room for."""

import asyncio
import json
import random
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from rlhf.runtime.errors import RunError

_MAX_MESSAGE_BYTES = 2**26
_CLOSE_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_FATAL = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")


class ServerError(RunError):
    """The server's own report, whose fields are `data`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.code = data, data.get("code")
        super().__init__(f"the OpenEnv server answered {self.code}: {data.get('message')}")


class Connection:
    """One session. It may be closed in any state, and opened again."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._stack = AsyncExitStack()
        self._is_idle = False  # the server holds a session, and waits for our next message

    async def open(self) -> None:
        """Raises ServerError with the code CAPACITY_REACHED if the server is full."""
        client = await self._stack.enter_async_context(aiohttp.ClientSession())
        try:
            async with asyncio.timeout(self._timeout):
                self._socket = await client.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
        except TimeoutError:
            raise TimeoutError(f"no connection within {self._timeout:g} s") from None
        self._inbox: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._socket, self._inbox))
        self._stack.callback(self._reader.cancel)
        try:
            await self.ask("hello")  # a server says nothing when it has room, but answers even a type that it lacks
        except ServerError as error:
            if error.code in _FATAL:
                raise

    async def open_when_free(self, patience: float) -> bool:
        """False if the server is still full after `patience` seconds."""
        now, pause = asyncio.get_running_loop().time, _FIRST_PAUSE
        end = now() + patience
        while True:
            try:
                await self.open()
                return True
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
            await self.aclose()
            if now() > end:
                return False
            await asyncio.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        self._is_idle = False
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(ConnectionError):  # the reason for that may be in the inbox
                    await self._socket.send_json({"type": kind, "data": data or {}})
                text = await self._inbox.get()
        except TimeoutError:
            raise TimeoutError(f"the OpenEnv server gave no answer to {kind} within {self._timeout:g} s") from None
        if text is None:
            raise ConnectionError(f"the OpenEnv server closed the connection, with the code {self._socket.close_code}")
        answer = json.loads(text)
        self._is_idle = answer["data"].get("code") not in _FATAL
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return answer["data"]

    async def aclose(self) -> None:
        """Waits for the server to hang up, which it does once the session's place is free."""
        async with self._stack:
            if self._is_idle:
                self._is_idle = False
                with suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
                    await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)

    @staticmethod
    async def _read(socket: aiohttp.ClientWebSocketResponse, inbox: asyncio.Queue[str | None]) -> None:
        """Runs between turns too, since only reading answers the pings without which a server drops a session."""
        try:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    inbox.put_nowait(message.data)
        finally:
            inbox.put_nowait(None)


async def action_schema(url: str, timeout: float) -> dict[str, Any]:
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as client,
        client.get(f"{url}/schema") as response,
    ):
        return (await response.json())["action"]


async def count_sessions(url: str, timeout: float, wanted: int) -> tuple[int, int]:
    """Of `wanted` sessions, how many are free now and how many the server has. It tells only when it is full."""
    async with AsyncExitStack() as stack:
        opened = 0
        while opened < wanted:
            connections = [Connection(url, timeout) for _ in range(min(max(opened, 1), wanted - opened))]
            stack.push_async_callback(_close_all, connections)
            faults = await asyncio.gather(*(each.open() for each in connections), return_exceptions=True)
            opened += faults.count(None)
            for fault in filter(None, faults):
                if not isinstance(fault, ServerError) or fault.code != "CAPACITY_REACHED":
                    raise fault
                return opened, min(fault.data["max_sessions"], wanted)
        return wanted, wanted


async def _close_all(connections: list[Connection]) -> None:
    await asyncio.gather(*(each.aclose() for each in connections))
