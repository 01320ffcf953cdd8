"""Stops a call of a user's code that has run out of time, so that it does not take the interpreter from training."""

import asyncio
import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.runtime.deadline import Deadline
from rlhf.runtime.event_loop import on_thread

log = logging.getLogger(__name__)

_ATTEMPTS, _PAUSE_SECONDS = 5, 0.1


class Abandoned(BaseException):
    """Raised within a call that has run out of time. Like KeyboardInterrupt, it passes `except Exception`."""


class Interruptible:
    """Code on another thread, in which an exception can be raised while it is `running`."""

    def __init__(self, name: str, warned: set[str]) -> None:
        """`warned` has the names that the run has already warned of."""
        self._name, self._warned, self._lock = name, warned, threading.Lock()
        self._thread: int | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._thread = None

    def interrupt(self) -> None:
        """Raise `Abandoned` at the next Python instruction. A call into C code or the kernel has to return first."""
        with self._lock:
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(Abandoned))

    async def stop(self) -> None:
        """Interrupt the code until it ends, and warn if it does not."""
        for _ in range(_ATTEMPTS):
            if not self.is_running:
                return
            self.interrupt()
            await asyncio.sleep(_PAUSE_SECONDS)
        if self.is_running and self._name not in self._warned:
            self._warned.add(self._name)
            log.warning(
                "%s ran out of time and is still running: it waits outside Python, or catches every exception. While "
                "it computes, it slows the run. Do such work in a process that the call kills at a limit of its own.",
                self._name,
            )


async def call_on_thread(function: Callable[[], Any], deadline: Deadline, call: Interruptible) -> Any:
    """Call `function` on a thread of its own. Raises TimeoutError, and then stops the call if Python can."""
    try:
        return await on_thread(call.running()(function), deadline)
    except TimeoutError:
        await call.stop()
        raise
    except asyncio.CancelledError:
        call.interrupt()
        raise
