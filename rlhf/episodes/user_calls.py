"""Runs users' code, which may block, away from the episodes' event loop and under a time limit."""

import asyncio
import functools
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NoReturn

from rlhf.episodes.abandoned import Abandoned, Interruptible, call_on_thread
from rlhf.episodes.alarms import refusing_alarms, watch_alarms
from rlhf.runtime.deadline import CURRENT, Deadline
from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import EventLoop, as_error


class UserCode:
    """A plain function gets a thread. `async` ones share one event loop, so they can share clients and locks."""

    def __init__(self, threads: int, timeout: float, bounds_async_calls: bool = False) -> None:
        self.timeout, self._threads = timeout, asyncio.Semaphore(threads)
        self._async_calls: AbstractAsyncContextManager[Any] = self._threads if bounds_async_calls else nullcontext()
        self._loop: _SharedLoop | None = None
        self._warned: set[str] = set()
        watch_alarms()

    def close(self) -> None:
        if self._loop:
            self._loop.close()

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Raises TimeoutError. The time runs once the call has begun, and one that is given up frees its place."""
        work, deadline = functools.partial(function, *arguments, **keywords), Deadline(self.timeout)
        token, name = CURRENT.set(deadline), f"A call of {getattr(function, '__name__', 'the environment')}"
        try:
            with refusing_alarms(function):
                if inspect.iscoroutinefunction(function):
                    return await self._on_loop(work, deadline, name)
                async with self._threads:
                    deadline.restart()
                    result = await call_on_thread(work, deadline, Interruptible(name, self._warned))
                return await self._on_loop(lambda: result, deadline, name) if inspect.isawaitable(result) else result
        finally:
            CURRENT.reset(token)

    async def _on_loop(self, work: Callable[[], Awaitable[Any]], deadline: Deadline, name: str) -> Any:
        async with self._async_calls:
            loop = self._loop = self._loop or _SharedLoop()
            call = _Call(work, loop, name, self._warned)
            deadline.restart()
            outcome = loop.submit(call.run())
            try:
                while not await deadline.wait(outcome):
                    holding = max(0.0, time.monotonic() - loop.holding_since)  # by a call that is running now
                    if self._loop is not loop or holding > self.timeout:
                        await self._abandon(loop, call)
                    left = self.timeout - call.own_seconds() + holding + deadline.paused_seconds
                    if left <= 0:
                        call.is_given_up = True
                        await call.stop()
                        raise TimeoutError(f"no answer within {self.timeout:g} s")
                    deadline.restart(left)
                return outcome.result()
            except CancelledError:
                raise RunError("the call was cancelled") from None
            finally:
                outcome.cancel()

    async def _abandon(self, loop: "_SharedLoop", call: "_Call") -> NoReturn:
        if self._loop is loop:  # later calls get a new one, and this one ends if it ever can
            self._loop = None
            loop.submit(_stop())
        message = "an async function blocks the event loop that all of them share. Make it a plain function."
        call.is_given_up = True
        if not call.is_running:  # it only waits for the one that does
            raise RunError(message)
        await call.stop()
        raise TimeoutError(message)


class _SharedLoop(EventLoop):
    def __init__(self) -> None:
        super().__init__("environment")
        self.held = 0.0  # seconds for which calls have run on it
        self.holding_since = math.inf


class _Call(Interruptible):
    """Keeps count of the time for which other calls hold the loop, which is no fault of this one."""

    def __init__(self, work: Callable[[], Awaitable[Any]], loop: _SharedLoop, name: str, warned: set[str]) -> None:
        super().__init__(name, warned)
        self._work, self._loop = work, loop
        self._start = time.monotonic() - loop.held
        self.is_given_up = False  # then it must not go on, as nobody would stop it if it never ended

    def own_seconds(self) -> float:
        return time.monotonic() - self._loop.held - self._start

    async def run(self) -> Any:
        try:
            return await self
        except (SystemExit, KeyboardInterrupt, Abandoned) as error:
            raise as_error(error) from None

    def __await__(self) -> Generator[Any, Any, Any]:
        steps, loop = self._work().__await__(), self._loop
        resume: Callable[[], Any] = steps.__next__
        is_cancelled = False
        while True:
            loop.holding_since = time.monotonic()
            try:
                with self.running():
                    if self.is_given_up and not is_cancelled:
                        resume, is_cancelled = functools.partial(steps.throw, asyncio.CancelledError()), True
                    awaited = resume()
            except StopIteration as end:
                return end.value
            finally:
                seconds, loop.holding_since = time.monotonic() - loop.holding_since, math.inf
                loop.held, self._start = loop.held + seconds, self._start - seconds
            try:
                resume = functools.partial(steps.send, (yield awaited))
            except BaseException as error:
                resume = functools.partial(steps.throw, error)


async def _stop() -> None:
    asyncio.get_running_loop().stop()
