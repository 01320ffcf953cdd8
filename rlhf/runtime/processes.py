"""Child processes: those that a run starts end with it, and forks inherit none of its handlers, locks or pipes."""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# Ends its own process group once its standard input closes, which happens however the parent dies.
_KEEPER_SCRIPT = "trap '' TERM INT HUP; read _; kill -TERM 0; sleep 3; kill -KILL 0"


class ChildProcess:
    """A subprocess that cannot outlive this process, and whose own children end with it.

    It runs in a separate process group, so Ctrl-C does not reach it. A small shell, the keeper, leads that group and
    ends it if this process dies. `options` go to `subprocess.Popen`, and `process` is the result.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        close_in_forks(self._keeper.stdin)
        try:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._keeper.pid, **options
            )
        except BaseException:
            self._kill_group()
            raise

    def stop(self, grace_seconds: float = 0) -> None:
        """Kill the child's process group. With `grace_seconds`, first send the child SIGTERM and wait that long."""
        if self._keeper.returncode is not None:
            return
        try:
            if grace_seconds:
                self.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace_seconds)
        finally:
            self._kill_group()
            self.process.kill()  # in case it has left the group
            self.process.wait()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.communicate()


def close_in_forks(file: File | None) -> None:
    """Register `file` to be closed in every child that is forked later. It stays open in this process.

    So its lock is released, or its pipe closes, when this process dies.
    """
    assert file is not None  # Popen's pipes are typed as optional
    _private_files.add(file)


@contextmanager
def handling_signals(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None], wakeup: socket.socket | None = None
) -> Iterator[None]:
    """Install a signal handler and a wakeup descriptor inside the block. A forked child gets the previous ones."""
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
    """Exit a child that was forked inside the block if it raises, so that it never runs the parent's clean-up."""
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
    """Drop the run's signal handlers and private files in a newly forked child."""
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
