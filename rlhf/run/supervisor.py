"""Ends a run on all ranks together: at a checkpoint after a signal, and at once after a failure."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType, TracebackType
from typing import Any, NoReturn, Self, TypeVar

import torch.distributed as dist

from rlhf.errors import Stopped, describe_failure
from rlhf.launcher import is_fronted, stop_signals
from rlhf.training.topology import TIMEOUT, Topology

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5


class Supervisor:
    """With several ranks, a thread on each exchanges their status, so none waits in a collective for a dead peer."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._signal: int | None = None
        self._catching = self._interruptible = False
        self._failure: tuple[int, str] | None = None
        self._done = threading.Event()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        # Python's handlers wait while the main thread is in a collective, but a signal's number arrives here at once.
        self._arrivals, self._doorbell = (self._cleanup.enter_context(end) for end in socket.socketpair())
        self._doorbell.setblocking(False)
        if self._topology.world_size > 1:
            group = dist.new_group(backend="gloo", timeout=TIMEOUT)
            heartbeat = threading.Thread(target=self._exchange_status, args=(group,), daemon=True)
            heartbeat.start()
            self._cleanup.callback(heartbeat.join)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error and not isinstance(error, Stopped):
            self._failure = describe_failure(error)
        self._done.set()
        self._cleanup.close()

    def catch_signals(self) -> None:
        """From now on SIGTERM, SIGHUP and Ctrl-C ask for a stop. Before, there is nothing to save."""
        if threading.current_thread() is threading.main_thread():
            self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._doorbell.fileno()))
            for number in stop_signals():
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self._catching = True

    def interruptibly(self, work: Callable[[], T]) -> T:
        """Every rank runs its own `work`, which has no collective and is simply abandoned at a signal."""
        try:
            self._interruptible = True
            result = work() if self._signal is None else None
            self._interruptible = False
        except _Abandon:
            pass
        finally:
            self._interruptible = False
        self.stop_if_asked()
        return result  # type: ignore[return-value]

    def stop_if_asked(self) -> None:
        """Raises Stopped on every rank if any has had a signal."""
        if signals := [number for number in self._topology.gather(self._signal) if number]:
            raise Stopped(signals[0])

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT and self._topology.world_size == 1 and not is_fronted():
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
        self._signal = self._signal or number
        if self._interruptible:
            self._interruptible = False
            raise _Abandon

    def _exchange_status(self, group: Any) -> None:
        while True:
            statuses: list[Any] = [None] * self._topology.world_size
            done = self._done.is_set()
            try:
                dist.all_gather_object(statuses, (self._failure, self._arrived_signal(), done), group=group)
            except RuntimeError:
                _end(1, "error: another rank died without a message. Was it killed, or out of memory?")
            failures, signals, finished = zip(*statuses, strict=True)
            if any(failures):
                first, (status, message) = next((rank, failure) for rank, failure in enumerate(failures) if failure)
                _end(status, message if first == self._topology.rank else "", group)
            if all(finished):
                return
            if any(signals) and self._signal is None and self._catching and not done:
                # The launcher signals one rank, and waits for it before it signals the next.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(HEARTBEAT_SECONDS / (10 if done else 1))

    def _arrived_signal(self) -> int | None:
        with suppress(BlockingIOError):
            numbers = self._arrivals.recv(64, socket.MSG_DONTWAIT)
            return next((number for number in numbers if number in stop_signals()), self._signal)
        return self._signal


class _Abandon(BaseException):
    """Not an Exception, so that no retry loop on the way up swallows it."""


def _end(status: int, message: str, group: Any = None) -> NoReturn:
    """Servers that the run started exit by themselves when this process is gone."""
    if sys.stdout.isatty():
        print("\x1b[?25h", end="", flush=True)  # the progress bar hid the cursor
    if message:
        print(message, file=sys.__stderr__, flush=True)
    try:
        if group:
            dist.barrier(group)  # the launcher must not kill the rank that is still printing
    finally:
        os._exit(status)
