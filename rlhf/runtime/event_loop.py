"""Bridges between blocking code and coroutines: a background event loop, awaitable threads, and pausable timeouts."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from rlhf.runtime.errors import RunError

Value = TypeVar("Value")

CURRENT_DEADLINE: contextvars.ContextVar["Deadline"] = contextvars.ContextVar("deadline")  # of a call of user code
_CLOSED = "the run was closed before its work had ended"


class EventLoop:
    """An asyncio event loop on a background thread, to which blocking code on any thread can submit coroutines."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._closed = False
        self._unfinished: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        """Schedule a coroutine on the loop, and return its future. Raises RunError if the loop is closed."""
        with self._lock:
            if self._closed:
                work.close()
                raise RunError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a plain or an `async` function on the loop's thread, and wait for its result."""

        async def result() -> Any:
            value = function(*arguments)
            return await value if inspect.isawaitable(value) else value

        return wait_for(self.submit(result()))

    def close(self) -> None:
        """Stop the loop and cancel all its futures, so that no caller keeps waiting even if the loop is stuck."""
        with self._lock:
            self._closed = True
        for future in self._unfinished.copy():
            future.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(2)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # on exit, it cancels the remaining tasks
            runner.get_loop().run_forever()


def wait_for(future: Future[Value]) -> Value:
    """Block until a future of an `EventLoop` has its result. Raises RunError if the loop was closed first."""
    try:
        return future.result()
    except CancelledError:
        raise RunError(_CLOSED) from None


class Deadline:
    """A countdown of `seconds` that any thread can pause or restart."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.paused_seconds = 0.0  # in total
        self._lock = threading.Lock()
        self._open_pauses = 0
        self.restart()

    def restart(self, left: float | None = None) -> None:
        """Start the countdown again from `left` seconds, by default from its full length."""
        with self._lock:
            self._left, self._updated_at = left or self.seconds, time.monotonic()

    @property
    def has_passed(self) -> bool:
        return self._update() <= 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the countdown inside the block. Pauses may overlap."""
        self._update(new_pauses=1)
        try:
            yield
        finally:
            self._update(new_pauses=-1)

    async def wait(self, outcome: Future[Any]) -> bool:
        """Wait until `outcome` is done or the time runs out, and return whether it is done.

        An outcome that is done counts as in time, even if a busy event loop noticed it late.
        """
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        outcome.add_done_callback(wake)
        while not outcome.done() and (left := self._update()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.05)):
                    await ended.wait()
        return outcome.done()

    def _update(self, new_pauses: int = 0) -> float:
        """Account for the time since the last update, open or close a pause, and return the seconds left."""
        with self._lock:
            now = time.monotonic()
            if self._open_pauses:
                self.paused_seconds += now - self._updated_at
            else:
                self._left -= now - self._updated_at
            self._updated_at = now
            self._open_pauses += new_pauses
            return self._left


def untimed() -> AbstractContextManager[None]:
    """Pause the timeout of the current tool call inside the block, such as while it queues for a sandbox."""
    deadline = CURRENT_DEADLINE.get(None)
    return deadline.paused() if deadline else nullcontext()


def start_thread(function: Callable[[], Value]) -> Future[Value]:
    """Start a blocking function on a new daemon thread, and return the future of its result."""
    outcome: Future[Value] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(as_error(error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return outcome


async def on_thread(function: Callable[[], Value], limit: float | Deadline) -> Value:
    """Run a blocking function on a new thread, and await its result for at most `limit` seconds.

    Raises TimeoutError after that. Python cannot kill a thread, so the function keeps running, on a daemon thread.
    """
    deadline = limit if isinstance(limit, Deadline) else Deadline(limit)
    outcome = start_thread(function)
    if not await deadline.wait(outcome):
        raise TimeoutError(f"no answer within {deadline.seconds:g} s")
    return outcome.result()


def as_error(raised: BaseException) -> Exception:
    """Return `raised` if it is an Exception, or else a RuntimeError for it: SystemExit would stop an event loop."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, SystemExit):
        return RuntimeError(f"it exited with {raised.code}")
    return RuntimeError(f"it raised {raised!r}")
