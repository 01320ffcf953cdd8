"""Warm worker processes for one verifier. One that hangs or dies is replaced, and only its item is affected."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reward_server import worker
from reward_server.errors import SetupError
from reward_server.forkserver import ForkServer
from reward_server.protocol import TOKEN_VARIABLE, Item, Result
from reward_server.registry import Spec
from reward_server.secrets import redact
from reward_server.stopwatch import TICK_SECONDS, Stopwatch

log = logging.getLogger(__name__)
T = TypeVar("T")

# Quick items travel in chunks, to save round trips; slow ones alone, so that the workers share them evenly.
MAX_CHUNK = 32
QUICK_CHUNK_SECONDS = 0.02
PROBE_SECONDS = 0.25
# A greedy program is stopped within a tick or two, so items wait this long for a worker before they are given up.
FORK_PATIENCE_SECONDS = 2.0
FORK_RETRY_SECONDS = 0.1


@dataclass
class _Job:
    message: bytes
    result: asyncio.Future[Result]
    exit_codes: list[int] = field(default_factory=list)  # of the workers that died on it

    def finish(self, result: Result) -> None:
        if not self.result.cancelled():
            self.result.set_result(result)


@dataclass
class _Worker:
    template: ForkServer
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self, seconds: float) -> Result | worker.OverLimit:
        """Raises TimeoutError once the worker has used `seconds`."""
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
    def __init__(self, spec: Spec, size: int) -> None:
        self._spec, self._size = spec, size
        self._queue: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()
        self._restarting = asyncio.Lock()
        self._drivers: list[asyncio.Task[None]] = []
        self._template: ForkServer | None = None
        # One thread, kept from the start: when a worker has to be replaced, the kernel may be refusing new ones.
        self._thread = ThreadPoolExecutor(1)
        self._stranded = 0  # drivers that cannot get a worker
        self._probe: asyncio.Future[Result] | None = None
        self._fault = ""
        self.finished = 0

    async def start(self) -> None:
        try:
            await self._start_template()
            workers = [await self._fork() for _ in range(self._size)]
        except OSError as error:
            raise SetupError(f"the verifier {self._spec.name!r} could not start: {error}") from error
        self._drivers = [asyncio.create_task(self._drive(process)) for process in workers]

    async def score(self, items: list[Item]) -> list[Result]:
        results = list(map(self._submit, items))
        try:
            return [await result for result in results]
        finally:
            for result in results:
                result.cancel()  # does nothing unless the request was given up

    async def fault(self) -> str:
        """Returns why no item can be judged now, or "". While every worker is busy, the last finding stands."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.get_running_loop().create_future()
            self._probe.add_done_callback(self._note_probe)
            self._queue.appendleft(_Job(worker.frame(None), self._probe))
            self._has_jobs.set()
        await asyncio.wait([self._probe], timeout=PROBE_SECONDS)
        return self._fault

    async def close(self) -> None:
        for driver in self._drivers:
            driver.cancel()
        if self._template:
            self._template.close()
        self._thread.shutdown(wait=False)

    def _note_probe(self, probe: asyncio.Future[Result]) -> None:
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

    async def _start_template(self) -> None:
        env = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        self._template = ForkServer(worker.setup, self._spec, env | {"PYTHONHASHSEED": "0"})
        self._item_seconds, self._is_sandboxed = await self._in_thread(self._template.greeting)

    async def _fork(self) -> _Worker:
        assert self._template
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                pid = await self._in_thread(self._template.fork, None, [theirs.fileno()])
        except OSError:
            ours.close()
            raise
        return _Worker(self._template, pid, *await asyncio.open_connection(sock=ours))

    async def _kill(self, process: _Worker) -> int:
        """Ends a worker, and returns its exit code."""
        process.writer.transport.abort()
        try:
            return await self._in_thread(process.template.reap, process.pid)
        except OSError:  # a template that died took its workers with it
            return -signal.SIGKILL

    async def _fork_or_restart(self) -> _Worker:
        """Forks a worker, from a new template if the old one has died."""
        async with self._restarting:
            with contextlib.suppress(ConnectionError):
                return await self._fork()
            assert self._template
            self._template.close()
            await self._start_template()
            return await self._fork()

    async def _replacement(self) -> _Worker:
        """Tries until it has a new worker. Waiting items fail only if no other worker is left to take them."""
        give_up_at, is_stranded = time.monotonic() + FORK_PATIENCE_SECONDS, False
        while True:
            try:
                process = await self._fork_or_restart()
            except (OSError, SetupError) as error:
                if not is_stranded and time.monotonic() > give_up_at:
                    log.error("cannot start a worker for %s: %s", self._spec.name, redact(str(error)))
                    is_stranded = True
                    self._stranded += 1
                while self._stranded == self._size and self._queue:
                    self._queue.popleft().finish(Result.error(f"cannot start a worker: {error}"))
                await asyncio.sleep(1 if isinstance(error, SetupError) else FORK_RETRY_SECONDS)  # a set-up is costly
            else:
                if is_stranded:
                    self._stranded -= 1
                return process

    async def _drive(self, process: _Worker) -> None:
        size = 1
        while True:
            while not self._queue:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            if process.reader.at_eof() or process.writer.is_closing():  # it died while idle: no item is to blame
                await self._kill(process)
                process = await self._replacement()
                continue
            taken = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            chunk = deque(job for job in taken if not job.result.cancelled())
            started = time.monotonic()
            if not await self._run(process, chunk):
                self._queue.extendleft(reversed(chunk))
                self._has_jobs.set()
                process = await self._replacement()
            size = min(2 * size, MAX_CHUNK) if time.monotonic() - started < QUICK_CHUNK_SECONDS else 1

    async def _run(self, process: _Worker, chunk: deque[_Job]) -> bool:
        """Removes each job from `chunk` as it is settled. False when the worker has been ended."""
        process.writer.write(b"".join(job.message for job in chunk))
        while chunk:
            try:
                result = await process.receive(self._item_seconds)
            except TimeoutError:
                self.finished += 1
                # A sandbox stops a slow program itself, so there it is the service that was late.
                late = Result.error if self._is_sandboxed else Result.timeout
                chunk.popleft().finish(late(f"over the time limit of {self._item_seconds:g} s"))
                await self._kill(process)
                return False
            except (asyncio.IncompleteReadError, OSError):
                self._blame(chunk, await self._kill(process))
                return False
            self.finished += 1
            if isinstance(result, worker.OverLimit):
                chunk.popleft().finish(Result.timeout(result))
                await self._kill(process)
                return False
            chunk.popleft().finish(result)
        return True

    def _blame(self, chunk: deque[_Job], exit_code: int) -> None:
        """Notes a worker's death on the job that it held. A second death settles the job."""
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
