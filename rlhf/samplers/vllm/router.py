"""Routes requests to the vLLM servers that hold the current weights, and redoes the work of one that fails.

A bounded number of episodes run at once, over a bounded number of connections.
"""

import asyncio
import logging
import resource
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import aiohttp
import anyio
import numpy as np

from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import EventLoop
from rlhf.samplers.interface import Completion, Episode, Request, Sampler
from rlhf.samplers.vllm.http_client import Server, open_session, with_retries

log = logging.getLogger(__name__)

T = TypeVar("T")


HEARTBEAT = 2.0  # seconds
EPISODES_PER_SERVER = 2048  # about twice what vLLM decodes at once, as some are with their environments
FIRST_TOKENS = 64  # of a turn with stop strings. Later pieces are a quarter of the turn so far, to bound the waste.


def max_requests() -> int:
    """Return how many requests may be in flight: half the limit on open files, since each holds a socket."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def open_sessions(
    loop: EventLoop, timeout: float, servers: int, stack: ExitStack
) -> tuple[aiohttp.ClientSession, aiohttp.ClientSession | None]:
    """Open an HTTP session that connects anew each time and, if descriptors suffice, one that reuses connections."""
    client, keep_alive = loop.call(open_session, timeout), None
    stack.callback(loop.call, client.close)
    if max_requests() >= EPISODES_PER_SERVER * servers:  # idle connections hold descriptors too
        keep_alive = loop.call(open_session, timeout, True)
        stack.callback(loop.call, keep_alive.close)
    return client, keep_alive


async def on_each(servers: Iterable[Server], *actions: Callable[[Server], Awaitable[object]]) -> None:
    """Run every action on every server concurrently, and wait for all.

    A ServerFault is not raised: it drops its server, and cancels only that one's actions. Other errors are raised.
    """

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


class Router:
    """Chooses a server for each request. It lives on one event loop, so nothing here needs a lock."""

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self._server_of_group: dict[str | int, Server] = {}
        self._group_counts: Counter[Server] = Counter()
        self._open = anyio.Event()
        self._warned_of_context = False

    @property
    def alive(self) -> list[Server]:
        return [server for server in self.servers if server.fault is None]

    def failure(self, headline: str) -> RunError:
        """Return an error that lists, under `headline`, why each dropped server was dropped."""
        reasons = [f"  {server.name}: {server.fault}" for server in self.servers if server.fault is not None]
        return RunError("\n".join([headline, *reasons]))

    def hold(self) -> None:
        """Make new requests wait until `open` is called."""
        if self._open.is_set():
            self._open = anyio.Event()

    def open(self) -> None:
        """Let requests through again after a weight update."""
        self._server_of_group.clear()  # an update has emptied every prefix cache
        self._group_counts.clear()
        for server in self.servers:
            server.warns = True
        self._open.set()

    def close(self) -> None:
        """Fail every request that is waiting or in flight."""
        for server in self.servers:
            server.warns = False
            server.drop("the run has ended")
        self._open.set()

    async def complete(self, request: Request, count: int) -> list[Completion]:
        """Sample `count` completions on the server of the request's group, or on another if that one fails.

        It waits while the router is on `hold`, and raises RunError once no server is left.
        """
        while True:
            while not self._open.is_set():
                await self._open.wait()
            server = self._choose_server(request.group)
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

    def _choose_server(self, group: str | int) -> Server:
        ready = [server for server in self.servers if server.ready]
        if not ready:
            raise self.failure("No vLLM server is left.")
        if self._server_of_group.get(group) not in ready:
            least_busy = min(ready, key=lambda server: (server.samples_in_flight, self._group_counts[server]))
            self._server_of_group[group] = least_busy
            self._group_counts[least_busy] += 1
        return self._server_of_group[group]

    async def watch(self, server: Server) -> None:
        """Check the server every `HEARTBEAT` seconds while it is busy, and drop it if it fails. This never returns.

        Requests themselves have no time limit.
        """
        while True:
            await anyio.sleep(HEARTBEAT)
            if server.samples_in_flight:
                with server.guard(), suppress(RunError):  # our own trouble, which a request will report
                    await with_retries(server.confirm)


@dataclass
class _MergedRequest:
    """Requests that differ only in their consecutive seeds, which a server takes as one."""

    first: Request
    answers: list[asyncio.Future[Completion]] = field(default_factory=list)

    def is_continued_by(self, request: Request) -> bool:
        first = self.first
        return (
            request.seed == first.seed + len(self.answers)
            and (request.group, request.max_tokens) == (first.group, first.max_tokens)
            and (request.temperature, request.stop_tokens) == (first.temperature, first.stop_tokens)
            and (request.top_p, request.top_k) == (first.top_p, first.top_k)
            and (request.tokens is first.tokens or np.array_equal(request.tokens, first.tokens))
        )


class RouterSampler:
    """The sampler that episodes await on vLLM. It runs on the router's event loop."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._admission = asyncio.Lock()  # an earlier round starts all its episodes before a later one starts any
        self._episodes = asyncio.Semaphore(EPISODES_PER_SERVER * len(router.servers))
        self._max_requests = max_requests()
        self._connections = asyncio.Semaphore(self._max_requests)
        self._warned = False
        self._forming: _MergedRequest | None = None
        self._sending: set[asyncio.Task[None]] = set()

    async def play(self, episodes: Sequence[Episode[T]]) -> list[T]:
        """Run the episodes, a bounded number at once, and return their results in order."""
        tasks = []
        try:
            async with asyncio.TaskGroup() as group, self._admission:
                for episode in episodes:
                    await self._episodes.acquire()
                    tasks.append(group.create_task(episode(self)))
                    tasks[-1].add_done_callback(lambda _: self._episodes.release())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def sample(self, request: Request) -> Completion:
        """Sample one completion. The members of a group that ask together are sent to a server as one request."""
        if request.stop_strings:
            return await complete_until_string(self, request)
        if not (self._forming and self._forming.is_continued_by(request)):
            self._forming = _MergedRequest(request)
            task = asyncio.create_task(self._send(self._forming))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
        self._forming.answers.append(answer := asyncio.get_running_loop().create_future())
        return await answer

    async def _send(self, merged: _MergedRequest) -> None:
        if self._forming is merged:
            self._forming = None
        if self._connections.locked():
            self._warn_of_limit()
        try:
            async with self._connections:
                if all(answer.cancelled() for answer in merged.answers):  # their round has failed
                    return
                completions = await self._router.complete(merged.first, len(merged.answers))
            for answer, completion in zip(merged.answers, completions, strict=True):
                if not answer.done():
                    answer.set_result(completion)
        except Exception as error:
            for answer in merged.answers:
                if not answer.done():
                    answer.set_exception(error)

    def _warn_of_limit(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The vLLM servers get %d requests at once, half of `ulimit -n`. Raise it if they have room for more.",
                self._max_requests,
            )


async def complete_until_string(sampler: Sampler, request: Request) -> Completion:
    """Sample a turn in pieces, and cut it after the first stop string, which a server without a tokenizer cannot find.

    The tokens that are cut off have no effect on those before them, so the rest is still a sample of the policy.
    """
    assert request.stop_strings
    tokens, logprobs, seed = np.zeros(0, np.int32), np.zeros(0, np.float32), request.seed
    while True:
        start = len(tokens)
        size = min(max(FIRST_TOKENS, start // 4), request.max_tokens - start)
        context = np.concatenate([request.tokens, tokens]) if start else request.tokens
        piece = await sampler.sample(replace(request, tokens=context, max_tokens=size, seed=seed, stop_strings=None))
        tokens, logprobs = np.concatenate([tokens, piece.tokens]), np.concatenate([logprobs, piece.logprobs])
        if end := request.stop_strings.first_end(request.tokens, tokens.tolist(), start):
            return Completion(tokens=tokens[:end], logprobs=logprobs[:end], finish_reason="stop")
        if piece.finish_reason == "stop" or len(piece.tokens) < size or len(tokens) == request.max_tokens:
            return Completion(tokens=tokens, logprobs=logprobs, finish_reason=piece.finish_reason)
        seed = (seed + 2**55 + 2**31) % 2**62  # the same seed would repeat the piece's draws
