"""Ends a run on all ranks together: at a checkpoint where its state is whole, and otherwise at once."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType, TracebackType
from typing import Self, TypeVar

from rlhf.runtime.errors import PeerError, Stopped, describe_failure
from rlhf.runtime.heartbeat import Heartbeat, Status
from rlhf.runtime.launcher import is_fronted, stop_signals
from rlhf.runtime.processes import handling_signals
from rlhf.runtime.topology import Topology

T = TypeVar("T")
HALT_SECONDS = 20


class Supervisor:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._signal: int | None = None
        self._failure: tuple[int, str] | None = None
        self._catching = self._interruptible = self._halted = self._lead_reports = self._done = False
        self._all_halted = threading.Event()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        # Python's handlers wait while the main thread is in a collective, but a signal's number arrives here at once.
        self._arrivals, self._doorbell = (self._cleanup.enter_context(end) for end in socket.socketpair())
        self._doorbell.setblocking(False)
        self._heartbeat = Heartbeat(self._topology, self._status, self._hear) if self._topology.world_size > 1 else None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error and not isinstance(error, Stopped) and (self._topology.is_lead or not self._lead_reports):
            self._failure = describe_failure(error)
        self._done = True
        with self._cleanup:
            if self._heartbeat:
                self._heartbeat.join()

    def catch_signals(self) -> None:
        """From now on SIGTERM, SIGHUP and Ctrl-C ask for a stop. Before, there is nothing to save."""
        if threading.current_thread() is threading.main_thread():
            self._cleanup.enter_context(handling_signals(stop_signals(), self._on_signal, self._doorbell))
            self._catching = True

    def interruptibly(self, work: Callable[[], T]) -> T:
        """Every rank runs its own `work`, which has no collective and is simply abandoned at a signal.

        If it fails on one rank, all raise.
        """
        result = error = None
        try:
            try:
                self._interruptible = True
                result = work() if self._signal is None else None
            finally:
                self._interruptible = False
        except _Abandon:
            pass
        except Exception as raised:
            error = raised
        self.stop_if_asked()  # first, as a scheduler's signal also ends the servers that `work` waited for
        self._raise_on_all(error)
        return result  # type: ignore[return-value]

    def together(self, work: Callable[[], None]) -> None:
        """Every rank runs its own `work`, which has no collective, to its end. If it fails on one rank, all raise."""
        error = None
        try:
            work()
        except Exception as raised:
            error = raised
        self._raise_on_all(error)

    def stop_if_asked(self) -> None:
        """Raises Stopped on every rank if any has had a signal."""
        if signals := [number for number in self._topology.gather(self._signal) if number]:
            raise Stopped(signals[0])

    def halt(self) -> bool:
        """For a rank that has met an error. Whether all have, so that they can still act together."""
        self._halted = True
        return self._heartbeat is None or self._all_halted.wait(HALT_SECONDS)

    def leave_report_to_lead(self) -> None:
        """Rank 0 has this error too, and must not be ended while it finishes a checkpoint or stops its servers."""
        self._lead_reports = True

    def _raise_on_all(self, error: Exception | None) -> None:
        failures = [failure for failure in self._topology.gather(error and describe_failure(error)) if failure]
        if failures:
            raise error or PeerError(*failures[0])

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT and self._topology.world_size == 1 and not is_fronted():
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
        self._signal = self._signal or number
        if self._interruptible:
            self._interruptible = False
            raise _Abandon

    def _status(self) -> Status:
        done = self._done  # read first, as it is set last
        arrived = b""
        with suppress(BlockingIOError):
            arrived = self._arrivals.recv(64, socket.MSG_DONTWAIT)
        return Status(self._failure, bool(self._signal or stop_signals() & set(arrived)), self._halted, done)

    def _hear(self, run: Status) -> None:
        if run.halted:
            self._all_halted.set()
        if run.signalled and self._signal is None and self._catching and not self._done:
            # The launcher signals one rank, and waits for it before it signals the next.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class _Abandon(BaseException):
    """Not an Exception, so that no retry loop on the way up swallows it."""
