"""Warm worker processes for one verifier. One that hangs or dies is replaced, and only its item is affected."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import time
from collections import deque
from dataclasses import dataclass

from reward_server import worker
from reward_server.errors import SetupError
from reward_server.forkserver import ForkServer
from reward_server.protocol import TOKEN_VARIABLE, Item, Result
from reward_server.registry import Spec
from reward_server.stopwatch import TICK_SECONDS, Stopwatch

log = logging.getLogger(__name__)

# Quick items travel in chunks, to save round trips; slow ones alone, so that the workers share them evenly.
MAX_CHUNK = 32
QUICK_CHUNK_SECONDS = 0.02


@dataclass
class _Job:
    message: bytes
    result: asyncio.Future[Result]
    crashed_before: bool = False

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
        stopwatch = Stopwatch(self.pid)
        while True:
            try:
                async with asyncio.timeout(TICK_SECONDS):
                    header = await self.reader.readexactly(worker.LENGTH.size)
            except TimeoutError:
                if stopwatch.read() > seconds:
                    return worker.OverLimit(f"over the time limit of {seconds:g} s")
            else:
                return pickle.loads(await self.reader.readexactly(*worker.LENGTH.unpack(header)))

    async def kill(self) -> None:
        self.writer.transport.abort()
        with contextlib.suppress(OSError):  # a template that died took its workers with it
            await asyncio.to_thread(self.template.reap, self.pid)


class WorkerPool:
    def __init__(self, spec: Spec, size: int) -> None:
        self._spec, self._size = spec, size
        self._queue: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()
        self._restarting = asyncio.Lock()
        self._drivers: list[asyncio.Task[None]] = []
        self._template: ForkServer | None = None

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

    async def close(self) -> None:
        for driver in self._drivers:
            driver.cancel()
        if self._template:
            self._template.close()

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
        self._item_seconds = await asyncio.to_thread(self._template.greeting)

    async def _fork(self) -> _Worker:
        assert self._template
        ours, theirs = socket.socketpair()
        with theirs:
            pid = await asyncio.to_thread(self._template.fork, None, [theirs.fileno()])
        return _Worker(self._template, pid, *await asyncio.open_connection(sock=ours))

    async def _replace(self, dead: _Worker) -> _Worker:
        await dead.kill()
        while True:
            async with self._restarting:
                with contextlib.suppress(OSError):
                    return await self._fork()
                try:
                    assert self._template
                    self._template.close()
                    await self._start_template()
                    return await self._fork()
                except (OSError, SetupError) as error:
                    log.error("cannot start a worker for %s: %s", self._spec.name, error)
                    while self._queue:
                        self._queue.popleft().finish(Result.error(f"cannot start a worker: {error}"))
                    await asyncio.sleep(1)

    async def _drive(self, process: _Worker) -> None:
        size = 1
        while True:
            while not self._queue:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            if process.reader.at_eof() or process.writer.is_closing():  # it died while idle: no item is to blame
                process = await self._replace(process)
                continue
            taken = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            chunk = deque(job for job in taken if not job.result.cancelled())
            started = time.monotonic()
            if not await self._run(process, chunk):
                self._queue.extendleft(reversed(chunk))
                self._has_jobs.set()
                process = await self._replace(process)
            size = min(2 * size, MAX_CHUNK) if time.monotonic() - started < QUICK_CHUNK_SECONDS else 1

    async def _run(self, process: _Worker, chunk: deque[_Job]) -> bool:
        """Removes each job from `chunk` as it is settled. False when the worker has to be replaced."""
        process.writer.write(b"".join(job.message for job in chunk))
        while chunk:
            try:
                result = await process.receive(self._item_seconds)
            except (asyncio.IncompleteReadError, OSError):
                if chunk[0].crashed_before:
                    chunk.popleft().finish(Result.timeout("crashed its worker twice"))
                else:
                    chunk[0].crashed_before = True
                return False
            if isinstance(result, worker.OverLimit):
                chunk.popleft().finish(Result.timeout(result))
                return False
            chunk.popleft().finish(result)
        return True
