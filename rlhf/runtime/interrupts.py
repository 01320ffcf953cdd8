"""Turns stop signals, and other ranks' failures, into exceptions at the places where a job can safely stop.

A signal that arrives during a weight update or a checkpoint is only noted. It is raised as `Stopped` by the next
`raise_if_interrupted`, or at once inside `interruptibly`. Signals belong to the whole process, and so does this state.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from rlhf.runtime.errors import Stopped
from rlhf.runtime.launcher import is_supervised, stop_signals
from rlhf.runtime.processes import handling_signals

T = TypeVar("T")

_WAKE_UP = signal.SIGURG  # ends a blocking call on the main thread; without a handler it is ignored


@dataclass
class _State:
    is_catching: bool = False
    is_interruptible: bool = False
    stop_signal: int | None = None
    error: BaseException | None = None


_state = _State()


class _Abandon(BaseException):
    """Unwinds interruptible work. It is not an Exception, so that no retry loop on the way up swallows it."""


@contextmanager
def catching_signals() -> Iterator[None]:
    """Make SIGTERM, SIGHUP and Ctrl-C only set a flag inside the block, instead of ending the process.

    `raise_if_interrupted` and `interruptibly` then raise `Stopped`. Off the main thread it does nothing.
    """
    if _state.is_catching or not _on_main_thread():
        yield
        return
    with _handling(_note_signal):
        yield


@contextmanager
def forwarding_signals(wakeup: socket.socket) -> Iterator[None]:
    """Write each stop signal's number to `wakeup`, and otherwise ignore it. For a worker, whose stop rank 0 decides.

    Python's handlers wait while the main thread is in a collective, but the number is written at once.
    """
    with ExitStack() as stack:
        if _on_main_thread():
            stack.enter_context(_handling(lambda *_: None, wakeup))
        yield


@contextmanager
def ignoring_sigterm_if(condition: Callable[[], bool]) -> Iterator[None]:
    """Let SIGTERM end the process inside the block only while `condition()` is false. A program's own handler stays."""

    def end_or_ignore(number: int, frame: FrameType | None) -> None:
        if not condition():
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    is_unhandled = _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with handling_signals([signal.SIGTERM] if is_unhandled else [], end_or_ignore):
        yield


def interruptibly(work: Callable[[], T]) -> T:
    """Call `work` and return its result. A stop signal cuts it short with `Stopped`, and `interrupt` with its error.

    Only the main thread can be cut short. `work` must not take part in a collective.
    """
    on_main_thread = _on_main_thread()  # no other can be interrupted
    try:
        with handling_signals([_WAKE_UP] if on_main_thread else [], _abandon_work):
            try:
                _state.is_interruptible = on_main_thread
                raise_if_interrupted()
                result = work()
            finally:
                _state.is_interruptible = False
    except (Exception, _Abandon):
        raise_if_interrupted()  # first, as a scheduler's signal also ends the servers that `work` waited for
        raise
    raise_if_interrupted()
    return result


def raise_if_interrupted() -> None:
    """Raise `Stopped` if a stop signal has arrived, or else the error of an `interrupt`."""
    if _state.stop_signal:
        raise Stopped(_state.stop_signal) from None
    if _state.error:
        raise _state.error from None


def interrupt(error: BaseException | None) -> None:
    """Store `error` for the main thread to raise: at once inside `interruptibly`, or at `raise_if_interrupted`.

    Any thread may call it. None clears the stored error.
    """
    _state.error = error
    if error:
        _wake_main_thread()


def request_stop(number: int) -> None:
    """Treat signal `number`, which another rank received, as if this process had. Any thread may call it.

    Inside `catching_signals` it is noted for `raise_if_interrupted`. Outside, it is sent to this process, unless it is
    SIGINT.
    """
    if _state.is_catching:
        _state.stop_signal = _state.stop_signal or number
        _wake_main_thread()
    elif number != signal.SIGINT:  # a terminal sends Ctrl-C to every rank, so this one has had its own
        os.kill(os.getpid(), number)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], wakeup: socket.socket | None = None) -> Iterator[None]:
    with handling_signals(stop_signals(), handler, wakeup):
        _state.is_catching = True
        try:
            yield
        finally:
            _state.is_catching, _state.stop_signal, _state.error = False, None, None


def _note_signal(number: int, frame: FrameType | None) -> None:
    # A launcher repeats the terminal's signal, so under one a second Ctrl-C cannot be told from the first.
    is_launched = is_supervised() or os.environ.get("WORLD_SIZE", "1") != "1"
    if number == _state.stop_signal == signal.SIGINT and not is_launched:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
    _state.stop_signal = _state.stop_signal or number
    _abandon_work(number, frame)


def _abandon_work(number: int, frame: FrameType | None) -> None:
    if _state.is_interruptible and (_state.stop_signal or _state.error):
        _state.is_interruptible = False
        raise _Abandon


def _wake_main_thread() -> None:
    if _state.is_interruptible:
        signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
