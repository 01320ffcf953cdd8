"""Runs episodes against the pool: a bounded number at once, over a bounded number of connections."""

import asyncio
import logging
import resource
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from rlhf.samplers.interface import Completion, Episode, Request
from rlhf.samplers.vllm.pool import Pool
from rlhf.samplers.vllm.stop_strings import complete_until_string

log = logging.getLogger(__name__)

T = TypeVar("T")

EPISODES_A_SERVER = 2048  # about twice what vLLM decodes at once, as some are with their environments


def max_requests() -> int:
    """Each holds a descriptor until its last token. The other half is for rewards, tools and files."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


@dataclass
class _Bundle:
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


class PoolSampler:
    """Samples from a pool of vLLM servers, on that pool's event loop."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._admission = asyncio.Lock()  # an earlier round starts all its episodes before a later one starts any
        self._episodes = asyncio.Semaphore(EPISODES_A_SERVER * len(pool.servers))
        self._max_requests = max_requests()
        self._connections = asyncio.Semaphore(self._max_requests)
        self._warned = False
        self._forming: _Bundle | None = None
        self._sending: set[asyncio.Task[None]] = set()

    async def play(self, episodes: Sequence[Episode[T]]) -> list[T]:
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
            self._forming = _Bundle(request)
            task = asyncio.create_task(self._send(self._forming))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
        self._forming.answers.append(answer := asyncio.get_running_loop().create_future())
        return await answer

    async def _send(self, bundle: _Bundle) -> None:
        if self._forming is bundle:
            self._forming = None
        if self._connections.locked():
            self._warn_of_limit()
        try:
            async with self._connections:
                if all(answer.cancelled() for answer in bundle.answers):  # their round has failed
                    return
                completions = await self._pool.complete(bundle.first, len(bundle.answers))
            for answer, completion in zip(bundle.answers, completions, strict=True):
                if not answer.done():
                    answer.set_result(completion)
        except Exception as error:
            for answer in bundle.answers:
                if not answer.done():
                    answer.set_exception(error)

    def _warn_of_limit(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The vLLM servers get %d requests at once, half of `ulimit -n`. Raise it if they have room for more.",
                self._max_requests,
            )
