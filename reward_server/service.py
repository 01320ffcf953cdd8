"""Runs the served verifiers: a bounded queue for each, and pools of worker processes for those that need them."""

import asyncio
import collections
import contextlib
import logging
import os
import pickle
import signal
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from reward_server import worker
from reward_server.errors import SetupError
from reward_server.forkserver import ForkServer
from reward_server.protocol import TOKEN_VARIABLE, Item, Result
from reward_server.registry import Spec, load
from reward_server.secrets import redact, remember
from reward_server.stopwatch import TICK_SECONDS, Stopwatch
from reward_server.verifiers.base import Scorer

log = logging.getLogger(__name__)

T = TypeVar("T")

# Quick items are sent in chunks to save round trips. Slow ones are sent singly, so that workers share them evenly.
MAX_CHUNK = 32
QUICK_CHUNK_SECONDS = 0.02
PROBE_SECONDS = 0.25
# A program that uses up the machine's processes is stopped quickly, so items wait this long for a worker, then fail.
FORK_WAIT_SECONDS = 2.0
FORK_RETRY_SECONDS = 0.1


class Service:
    """All served verifiers. Scores requests by verifier name, bounds each queue and keeps the Prometheus metrics."""

    def __init__(self, specs: list[Spec], workers: int, max_queue: int) -> None:
        self.specs = specs
        remember([spec.options for spec in specs])
        self._scorers: dict[str, Scorer] = {
            spec.name: WorkerPool(spec, workers) if spec.needs_workers else load(spec) for spec in specs
        }
        self._max_queue = max_queue
        self._pending = dict.fromkeys(self._scorers, 0)
        self.metrics = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._items = Counter("reward_items", "Items answered", ["verifier", "status"], registry=registry)
        self._refused = Counter("reward_refused_requests", "Requests answered 429", ["verifier"], registry=registry)
        self._queued = Gauge("reward_pending_items", "Items waiting or being judged", ["verifier"], registry=registry)
        self._seconds = Histogram("reward_request_seconds", "Time to score a request", ["verifier"], registry=registry)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start every verifier on entering the context, and close them all on leaving it."""
        async with contextlib.AsyncExitStack() as stack:
            for scorer in self._scorers.values():
                stack.push_async_callback(scorer.close)
            await asyncio.gather(*(scorer.start() for scorer in self._scorers.values()))
            yield

    async def faults(self) -> dict[str, str]:
        """Return the reason for each verifier that cannot score items now, by name. Empty if all are healthy."""
        pools = {name: scorer for name, scorer in self._scorers.items() if isinstance(scorer, WorkerPool)}
        reasons = await asyncio.gather(*(pool.fault() for pool in pools.values()))
        return {name: redact(reason) for name, reason in zip(pools, reasons, strict=True) if reason}

    def finished(self, name: str) -> int:
        """Return how many items a verifier has scored so far, including those of unfinished requests."""
        return self._scorers[name].finished

    async def score(self, name: str, items: list[Item]) -> list[Result]:
        """Score items with the named verifier.

        Raise HTTPException 404 if it is unknown, or 429 if its queue is full.
        """
        if name not in self._scorers:
            raise HTTPException(404, f"no verifier {name!r} here; this service has {', '.join(self._scorers)}")
        # An empty queue takes any request, or one larger than the queue would be refused for ever.
        if self._pending[name] and self._pending[name] + len(items) > self._max_queue:
            self._refused.labels(name).inc()
            raise HTTPException(429, f"the queue of {name!r} is full", headers={"Retry-After": "1"})
        self._add_pending(name, len(items))
        try:
            with self._seconds.labels(name).time():
                results = await self._scorers[name].score(items)
        finally:
            self._add_pending(name, -len(items))
        for result in results:
            result.detail = redact(result.detail)
        for status, count in collections.Counter(result.status for result in results).items():
            self._items.labels(name, status).inc(count)
        if errors := [result.detail for result in results if result.status == "error"]:
            log.error("%s failed on %d of %d items: %r", name, len(errors), len(items), errors[0])
        return results

    def _add_pending(self, name: str, count: int) -> None:
        self._pending[name] += count
        self._queued.labels(name).set(self._pending[name])


@dataclass
class _Job:
    """A queued item, already pickled, and the future that receives its result."""

    message: bytes
    result: asyncio.Future[Result]
    exit_codes: list[int] = field(default_factory=list)  # of the workers that died on it

    def finish(self, result: Result) -> None:
        if not self.result.cancelled():
            self.result.set_result(result)


@dataclass
class _Worker:
    """A worker process and the socket to it."""

    fork_server: ForkServer
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self, seconds: float) -> Result | worker.OverLimit:
        """Wait for the worker's next result. Raise TimeoutError once it has computed or slept for `seconds`.

        Time spent waiting for a CPU core does not count.
        """
        stopwatch = Stopwatch(self.pid)
        while True:
            try:
                async with asyncio.timeout(TICK_SECONDS):
                    header = await self.reader.readexactly(worker.LENGTH.size)
            except TimeoutError:
                if stopwatch.read() > seconds:
                    raise
            else:
                return pickle.loads(await self.reader.readexactly(*worker.LENGTH.unpack(header)))


class WorkerPool:
    """The worker processes of one verifier. A worker that hangs or dies is replaced, and only its item is affected."""

    def __init__(self, spec: Spec, size: int) -> None:
        self._spec, self._size = spec, size
        self._queue: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()
        self._restarting = asyncio.Lock()
        self._feeders: list[asyncio.Task[None]] = []
        self._fork_server: ForkServer | None = None
        # One thread, kept from the start: when a worker has to be replaced, the kernel may be refusing new ones.
        self._thread = ThreadPoolExecutor(1)
        self._missing_workers = 0  # dead workers that could not be replaced within FORK_WAIT_SECONDS
        self._probe: asyncio.Future[Result] | None = None
        self._fault = ""
        self.finished = 0

    async def start(self) -> None:
        """Load the verifier and fork the workers. Raise SetupError if that fails."""
        try:
            await self._start_fork_server()
            workers = [await self._fork() for _ in range(self._size)]
        except OSError as error:
            raise SetupError(f"the verifier {self._spec.name!r} could not start: {error}") from error
        self._feeders = [asyncio.create_task(self._feed_worker(process)) for process in workers]

    async def score(self, items: list[Item]) -> list[Result]:
        """Queue the items for the workers, and return their results in the same order."""
        results = list(map(self._submit, items))
        try:
            return [await result for result in results]
        finally:
            for result in results:
                result.cancel()  # does nothing unless the request was cancelled

    async def fault(self) -> str:
        """Probe a worker, and return why the pool cannot score items, or "" if it can.

        If every worker is too busy to answer the probe, the previous finding is returned.
        """
        if not self._probe or self._probe.done():
            self._probe = asyncio.get_running_loop().create_future()
            self._probe.add_done_callback(self._record_probe)
            self._queue.appendleft(_Job(worker.frame(None), self._probe))
            self._has_jobs.set()
        await asyncio.wait([self._probe], timeout=PROBE_SECONDS)
        return self._fault

    async def close(self) -> None:
        for feeder in self._feeders:
            feeder.cancel()
        if self._fork_server:
            self._fork_server.close()
        self._thread.shutdown(wait=False)

    def _record_probe(self, probe: asyncio.Future[Result]) -> None:
        self._fault = probe.result().detail

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def _submit(self, item: Item) -> asyncio.Future[Result]:
        result = asyncio.get_running_loop().create_future()
        try:
            self._queue.append(_Job(worker.frame(item), result))
        except RecursionError:
            result.set_result(Result.invalid_reference("the item is nested too deeply"))
        self._has_jobs.set()
        return result

    async def _start_fork_server(self) -> None:
        env = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        self._fork_server = ForkServer(worker.setup, self._spec, env | {"PYTHONHASHSEED": "0"})
        self._item_seconds, self._is_sandboxed = await self._in_thread(self._fork_server.greeting)

    async def _fork(self) -> _Worker:
        assert self._fork_server
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                pid = await self._in_thread(self._fork_server.fork, None, [theirs.fileno()])
        except OSError:
            ours.close()
            raise
        return _Worker(self._fork_server, pid, *await asyncio.open_connection(sock=ours))

    async def _kill(self, process: _Worker) -> int:
        """Kill a worker and return its exit code."""
        process.writer.transport.abort()
        try:
            return await self._in_thread(process.fork_server.reap, process.pid)
        except OSError:  # the fork server has died, which killed its workers
            return -signal.SIGKILL

    async def _fork_or_restart(self) -> _Worker:
        """Fork a worker, first restarting the fork server if that has died."""
        async with self._restarting:
            with contextlib.suppress(ConnectionError):
                return await self._fork()
            assert self._fork_server
            self._fork_server.close()
            await self._start_fork_server()
            return await self._fork()

    async def _start_replacement(self) -> _Worker:
        """Return a new worker, retrying until one starts.

        Meanwhile, queued items fail only if the pool has no other worker left to take them.
        """
        give_up_at, is_missing = time.monotonic() + FORK_WAIT_SECONDS, False
        while True:
            try:
                process = await self._fork_or_restart()
            except (OSError, SetupError) as error:
                if not is_missing and time.monotonic() > give_up_at:
                    log.error("cannot start a worker for %s: %s", self._spec.name, redact(str(error)))
                    is_missing = True
                    self._missing_workers += 1
                while self._missing_workers == self._size and self._queue:
                    self._queue.popleft().finish(Result.error(f"cannot start a worker: {error}"))
                await asyncio.sleep(1 if isinstance(error, SetupError) else FORK_RETRY_SECONDS)  # loading is slow
            else:
                if is_missing:
                    self._missing_workers -= 1
                return process

    async def _feed_worker(self, process: _Worker) -> None:
        """Feed queued items to one worker for ever, and replace the worker whenever it dies or is killed."""
        size = 1
        while True:
            while not self._queue:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            if process.reader.at_eof() or process.writer.is_closing():  # it died while idle: no item is to blame
                await self._kill(process)
                process = await self._start_replacement()
                continue
            taken = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            chunk = deque(job for job in taken if not job.result.cancelled())
            started = time.monotonic()
            if not await self._run_chunk(process, chunk):
                self._queue.extendleft(reversed(chunk))
                self._has_jobs.set()
                process = await self._start_replacement()
            size = min(2 * size, MAX_CHUNK) if time.monotonic() - started < QUICK_CHUNK_SECONDS else 1

    async def _run_chunk(self, process: _Worker, chunk: deque[_Job]) -> bool:
        """Run jobs on a worker and resolve each one's future. Return False if the worker died or was killed.

        Each finished job is removed from `chunk`, so what remains must be queued again.
        """
        process.writer.write(b"".join(job.message for job in chunk))
        while chunk:
            try:
                result = await process.receive(self._item_seconds)
            except TimeoutError:
                self.finished += 1
                # A sandbox stops a slow program itself, so a late sandboxed verifier is the service's fault.
                late = Result.error if self._is_sandboxed else Result.timeout
                chunk.popleft().finish(late(f"over the time limit of {self._item_seconds:g} s"))
                await self._kill(process)
                return False
            except (asyncio.IncompleteReadError, OSError):
                self._record_crash(chunk, await self._kill(process))
                return False
            self.finished += 1
            if isinstance(result, worker.OverLimit):
                chunk.popleft().finish(Result.timeout(result))
                await self._kill(process)
                return False
            chunk.popleft().finish(result)
        return True

    def _record_crash(self, chunk: deque[_Job], exit_code: int) -> None:
        """Record that a worker died on the first job of `chunk`.

        The job is retried once, and fails on a second death.
        """
        exit_codes = chunk[0].exit_codes
        exit_codes.append(exit_code)
        if exit_code == -signal.SIGKILL:
            log.warning("a worker for %s was killed, most likely for lack of memory", self._spec.name)
        if len(exit_codes) < 2:
            return
        if -signal.SIGKILL in exit_codes:
            chunk.popleft().finish(Result.error("its worker was killed, most likely for lack of memory"))
        else:
            chunk.popleft().finish(Result.timeout("crashed its worker twice"))
