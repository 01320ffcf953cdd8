"""Keeps the run's signal handlers, locks and pipes out of the children that a user's code forks."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import IO, Any
from weakref import WeakSet

from reward_server.secrets import redact

File = IO[Any] | socket.socket | Connection

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_private_files: WeakSet[File] = WeakSet()
_signal_undos: list[ExitStack] = []
_forking = threading.local()


def close_in_forks(file: File | None) -> None:
    """Keep `file` from forked children, so that a lock is released and a pipe closes when this process dies."""
    assert file is not None  # Popen's pipes are typed as optional
    _private_files.add(file)


@contextmanager
def handling_signals(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None], wakeup: socket.socket | None = None
) -> Iterator[None]:
    """Install a signal handler and a wakeup descriptor. A forked child gets back the ones from before."""
    with ExitStack() as undo:
        if wakeup:
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler))
        _signal_undos.append(undo)
        undo.callback(_signal_undos.remove, undo)
        yield


@contextmanager
def ending_forks() -> Iterator[None]:
    """End a forked child whose `sys.exit` or exception leaves the block, before it runs the trainer's clean-up."""
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() == parent:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            print(redact(traceback.format_exc()), file=sys.stderr)
            status = 1
        sys.stdout.flush()
        os._exit(status)


def _block_signals() -> None:
    # A child may be terminated before it has dropped the handlers. The signal then waits until it has.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _detach_child() -> None:
    while _signal_undos:
        _signal_undos[-1].close()
    if _private_files:
        # Replaced and not closed: the file object still owns the number, and would close whatever had reused it.
        with Path(os.devnull).open("r+b") as null:
            for file in _private_files:
                with suppress(ValueError, OSError):  # it is closed already
                    os.dup2(null.fileno(), file.fileno(), inheritable=False)
        _private_files.clear()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


os.register_at_fork(before=_block_signals, after_in_parent=_restore_mask, after_in_child=_detach_child)
