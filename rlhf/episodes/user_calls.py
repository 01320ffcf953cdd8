"""Calls of tools and environments: off the episodes' event loop, under a timeout, and interrupted when they overrun."""

import asyncio
import ctypes
import functools
import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from rlhf.episodes.patches import refusing_alarms
from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import CURRENT_DEADLINE, Deadline, EventLoop, as_error, on_thread
from rlhf.runtime.text import WarnOnce

log = logging.getLogger(__name__)

_INTERRUPT_ATTEMPTS = 5
_INTERRUPT_PAUSE_SECONDS = 0.1


class UserCode:
    """A runner for users' functions, each call of which may take `timeout` seconds.

    A plain function gets a thread, up to `threads` at once. All `async` functions share one event loop, so that they
    can share clients and locks; with `bounds_async_calls` they count towards the same limit.
    """

    def __init__(self, threads: int, timeout: float, bounds_async_calls: bool = False) -> None:
        self.timeout = timeout
        self._threads = asyncio.Semaphore(threads)
        self._async_calls: AbstractAsyncContextManager[Any] = self._threads if bounds_async_calls else nullcontext()
        self._loop: _SharedLoop | None = None
        self._warn_once = WarnOnce(log)

    def close(self) -> None:
        """Stop the event loop of the `async` functions."""
        if self._loop:
            self._loop.close()

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a plain or an `async` function, and return its result or raise TimeoutError.

        Waiting for a free thread does not count towards the timeout, and a call that times out frees its thread's slot.
        """
        work, deadline = functools.partial(function, *arguments, **keywords), Deadline(self.timeout)
        name = f"A call of {getattr(function, '__name__', 'the environment')}"
        token = CURRENT_DEADLINE.set(deadline)
        try:
            with refusing_alarms(function):
                if inspect.iscoroutinefunction(function):
                    return await self._call_on_loop(work, deadline, name)
                async with self._threads:
                    deadline.restart()
                    result = await call_on_thread(work, deadline, Interruptible(name, self._warn_once))
                if inspect.isawaitable(result):
                    return await self._call_on_loop(lambda: result, deadline, name)
                return result
        finally:
            CURRENT_DEADLINE.reset(token)

    async def _call_on_loop(self, work: Callable[[], Awaitable[Any]], deadline: Deadline, name: str) -> Any:
        """Await `work()` on the shared loop. Time for which other calls block that loop extends the deadline."""
        async with self._async_calls:
            loop = self._loop = self._loop or _SharedLoop()
            call = _AsyncCall(work, loop, name, self._warn_once)
            deadline.restart()
            outcome = loop.submit(call.run())
            try:
                while not await deadline.wait(outcome):
                    blocked_seconds = max(0.0, time.monotonic() - loop.busy_since)  # by the call that runs now
                    if self._loop is not loop or blocked_seconds > self.timeout:
                        await self._abandon_loop(loop, call)
                    left = self.timeout - call.own_seconds() + blocked_seconds + deadline.paused_seconds
                    if left <= 0:
                        call.timed_out = True
                        await call.stop()
                        raise TimeoutError(f"no answer within {self.timeout:g} s")
                    deadline.restart(left)
                return outcome.result()
            except CancelledError:
                raise RunError("the call was cancelled") from None
            finally:
                outcome.cancel()

    async def _abandon_loop(self, loop: "_SharedLoop", call: "_AsyncCall") -> NoReturn:
        """Give up a blocked loop. Raise TimeoutError if `call` blocks it, and RunError if `call` only waits for it."""
        if self._loop is loop:  # later calls get a new loop, and this one stops if it is ever unblocked
            self._loop = None
            loop.submit(_stop_running_loop())
        message = "an async function blocks the event loop that all of them share. Make it a plain function."
        call.timed_out = True
        if not call.is_running:
            raise RunError(message)
        await call.stop()
        raise TimeoutError(message)


class Abandoned(BaseException):
    """The exception that is raised inside a call that has timed out. `except Exception` does not catch it."""


class Interruptible:
    """A handle for stopping code on another thread, so that a call that has timed out does not slow the training."""

    def __init__(self, name: str, warn_once: WarnOnce) -> None:
        self._name, self._warn_once = name, warn_once
        self._lock = threading.Lock()
        self._thread: int | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Register the current thread, inside the block, as the one that `interrupt` and `stop` act on."""
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._thread = None

    def interrupt(self) -> None:
        """Raise `Abandoned` in the thread at its next Python instruction. A call into C code has to return first."""
        with self._lock:
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(Abandoned))

    async def stop(self) -> None:
        """Interrupt the code a few times until it ends, and warn if it does not."""
        for _ in range(_INTERRUPT_ATTEMPTS):
            if not self.is_running:
                return
            self.interrupt()
            await asyncio.sleep(_INTERRUPT_PAUSE_SECONDS)
        if self.is_running:
            self._warn_once(
                "%s ran out of time and is still running: it waits outside Python, or catches every exception. While "
                "it computes, it slows the run. Do such work in a process that the call kills at a limit of its own.",
                self._name,
                key=self._name,
            )


async def call_on_thread(function: Callable[[], Any], deadline: Deadline, call: Interruptible) -> Any:
    """Call `function` on a new thread. At the deadline, interrupt it through `call` and raise TimeoutError."""

    def run() -> Any:
        with call.running():
            return function()

    try:
        return await on_thread(run, deadline)
    except TimeoutError:
        await call.stop()
        raise
    except asyncio.CancelledError:
        call.interrupt()
        raise


class _SharedLoop(EventLoop):
    """The event loop of users' `async` functions, with a record of the time that they spend running on it."""

    def __init__(self) -> None:
        super().__init__("environment")
        self.busy_seconds = 0.0
        self.busy_since = math.inf  # when the running call last resumed; infinite while none runs


class _AsyncCall(Interruptible):
    """One call on the shared loop. It drives the coroutine step by step, to time each step and to interrupt it."""

    def __init__(self, work: Callable[[], Awaitable[Any]], loop: _SharedLoop, name: str, warn_once: WarnOnce) -> None:
        super().__init__(name, warn_once)
        self._work, self._loop = work, loop
        self._start = time.monotonic() - loop.busy_seconds
        self.timed_out = False  # then it is cancelled at its next step, as nothing would stop it later

    def own_seconds(self) -> float:
        """Return the time since the call began, less the time for which other calls have blocked the loop."""
        return time.monotonic() - self._loop.busy_seconds - self._start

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
            loop.busy_since = time.monotonic()
            try:
                with self.running():
                    if self.timed_out and not is_cancelled:
                        resume, is_cancelled = functools.partial(steps.throw, asyncio.CancelledError()), True
                    awaited = resume()
            except StopIteration as end:
                return end.value
            finally:
                seconds, loop.busy_since = time.monotonic() - loop.busy_since, math.inf
                loop.busy_seconds += seconds
                self._start -= seconds  # its own steps do count towards its timeout
            try:
                sent = yield awaited
                resume = functools.partial(steps.send, sent)
            except BaseException as error:
                resume = functools.partial(steps.throw, error)


async def _stop_running_loop() -> None:
    asyncio.get_running_loop().stop()
