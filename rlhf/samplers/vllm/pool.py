"""Spreads requests over the servers that hold the current weights, and redoes the work of one that fails."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import anyio

from rlhf.runtime.errors import RunError
from rlhf.samplers.interface import Completion, Request
from rlhf.samplers.vllm.server import Server, with_retries

log = logging.getLogger(__name__)

HEARTBEAT = 2.0  # seconds


async def on_each(servers: Iterable[Server], *actions: Callable[[Server], Awaitable[object]]) -> None:
    """Runs all actions on all servers at once. A fault drops its server, and disturbs no other."""

    async def run(server: Server, action: Callable[[Server], Awaitable[object]]) -> None:
        with server.guard():
            await action(server)

    try:
        async with anyio.create_task_group() as tasks:
            for server in servers:
                for action in actions:
                    tasks.start_soon(run, server, action)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Pool:
    """Lives on one event loop, so nothing here needs a lock."""

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self._homes: dict[str | int, Server] = {}
        self._groups: Counter[Server] = Counter()
        self._open = anyio.Event()
        self._warned_of_context = False

    @property
    def alive(self) -> list[Server]:
        return [server for server in self.servers if server.fault is None]

    def failure(self, headline: str) -> RunError:
        reasons = [f"  {server.name}: {server.fault}" for server in self.servers if server.fault is not None]
        return RunError("\n".join([headline, *reasons]))

    def hold(self) -> None:
        """New requests wait until `open`."""
        if self._open.is_set():
            self._open = anyio.Event()

    def open(self) -> None:
        self._homes.clear()  # an update has emptied every prefix cache
        self._groups.clear()
        for server in self.servers:
            server.warns = True
        self._open.set()

    def close(self) -> None:
        """Fails every request that is waiting or in flight."""
        for server in self.servers:
            server.warns = False
            server.drop("the run has ended")
        self._open.set()

    async def complete(self, request: Request, count: int) -> list[Completion]:
        while True:
            while not self._open.is_set():
                await self._open.wait()
            server = self._home(request.group)
            with server.guard():
                completions = await server.complete(request, count)
                if any(
                    each.finish_reason == "length" and len(each.tokens) < request.max_tokens for each in completions
                ):
                    self._warn_of_context(server, request)
                return completions

    def _warn_of_context(self, server: Server, request: Request) -> None:
        if not self._warned_of_context:
            self._warned_of_context = True
            log.warning(
                "A sample ends as truncated: the vLLM server %s holds %d tokens, and the turn began at %d. It and "
                "others like it count as failures. Give the server a larger --max-model-len or more "
                "memory, or lower data.max_prompt_tokens.",
                *(server.name, server.max_tokens, len(request.tokens)),
            )

    def _home(self, group: str | int) -> Server:
        ready = [server for server in self.servers if server.ready]
        if not ready:
            raise self.failure("No vLLM server is left.")
        if self._homes.get(group) not in ready:
            self._homes[group] = min(ready, key=lambda server: (server.samples_in_flight, self._groups[server]))
            self._groups[self._homes[group]] += 1
        return self._homes[group]

    async def watch(self, server: Server) -> None:
        """A sample may take any time, so a server that hangs is found by asking it something else."""
        while True:
            await anyio.sleep(HEARTBEAT)
            if server.samples_in_flight:
                with server.guard(), suppress(RunError):  # our own trouble, which a request will report
                    await with_retries(server.confirm)
