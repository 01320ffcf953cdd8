"""The command loop between rank 0, the controller, and every other rank, a worker.

Each worker has one socket to rank 0. It carries commands and their results, errors, stop signals and a heartbeat.
Unlike a collective, a wait on it can time out or be interrupted, so a failure on any rank always reaches rank 0:

- An error in a command is sent back in place of the result, and raised by `Controller.run`.
- If other ranks stay blocked in a collective after that, or a rank dies or freezes, the workers are *lost*. They exit,
  which breaks the collective, and rank 0 raises the first cause.
"""

import enum
import hmac
import os
import pickle
import secrets
import select
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import cloudpickle

from rlhf.runtime.errors import InputError, RunError, describe_failure, first_line, mark_reported
from rlhf.runtime.interrupts import forwarding_signals, interrupt, interruptibly, request_stop
from rlhf.runtime.launcher import stop_signals
from rlhf.runtime.listening import listen_beside_gloo
from rlhf.runtime.processes import close_in_forks
from rlhf.runtime.topology import Topology, abort_collectives, rank_timeout

T = TypeVar("T")

BEAT_SECONDS = 0.5
GRACE_SECONDS = 5  # after one rank's error in a command, for the others to return from it
STUCK_SECONDS = 10  # for rank 0 to leave a collective once the workers are lost. Gloo waits on for a frozen peer.
_HEADER, _GREETING = struct.Struct("!BQ"), struct.Struct("!32sI")
_DIED = "{} died without a message. Was it killed, or out of memory?"
_SILENT = (
    "{} has not answered for {:g} s. Is it frozen, or its machine gone? If it was only busy, raise RLHF_RANK_TIMEOUT."
)


class Kind(enum.IntEnum):
    """The kinds of message on a link."""

    # From rank 0.
    JOB_BEGINS = enum.auto()
    COMMAND = enum.auto()  # a pickled call that runs to its end
    INDEPENDENT_COMMAND = enum.auto()  # one with no collective, which INTERRUPT abandons
    INTERRUPT = enum.auto()
    JOB_RETURNS = enum.auto()
    JOB_RAISES = enum.auto()
    EXIT = enum.auto()
    # From a worker.
    RESULT = enum.auto()
    ERROR = enum.auto()
    SIGNAL = enum.auto()
    # Both ways.
    BEAT = enum.auto()
    CLOSED = enum.auto()  # never sent: it stands for the end of the connection


class Link:
    """One end of the connection between rank 0 and a worker. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer = peer  # its rank, process and machine, for messages
        self.silence = 0.0  # seconds since the last message
        self._socket, self._sending = connection, threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        close_in_forks(connection)

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        """Send a message. A broken connection is not reported here, but by `receive`."""
        with self._sending, suppress(OSError):
            self._socket.sendall(_HEADER.pack(kind, len(payload)))
            self._socket.sendall(payload)

    def receive(self) -> tuple[Kind, bytearray]:
        try:
            kind, size = _HEADER.unpack(_read(self._socket, _HEADER.size))
            self.silence = 0.0
            return Kind(kind), _read(self._socket, size)
        except OSError:
            return Kind.CLOSED, bytearray()

    def hang_up(self) -> None:
        """End the connection, and release any thread that is blocked on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def join_ranks(topology: Topology) -> "Controller | Worker":
    """Connect every worker to rank 0, and return this rank's side of the command loop. Every rank must call it."""
    names = topology.gather(f"rank {topology.rank} (process {os.getpid()} on {socket.gethostname()})")
    if topology.rank > 0:
        invitation: Any = topology.gather(None)[0]
        address, token = invitation
        connection = socket.create_connection(address, rank_timeout())
        connection.sendall(_GREETING.pack(token, topology.rank))
        return Worker(Link(connection, names[0]), topology)
    links: dict[int, Link] = {}
    with listen_beside_gloo(topology.world_size) as listener:
        token = secrets.token_bytes(32)  # messages are pickles, so only who has had this may send one
        topology.gather((listener.getsockname()[:2], token))
        listener.settimeout(rank_timeout())
        while len(links) < topology.world_size - 1:
            connection = listener.accept()[0]
            connection.settimeout(GRACE_SECONDS)
            with suppress(OSError):
                given, rank = _GREETING.unpack(_read(connection, _GREETING.size))
                if hmac.compare_digest(given, token):
                    links[rank] = Link(connection, names[rank])
    return Controller([links[rank] for rank in sorted(links)], topology)


@dataclass
class _RunningCommand:
    is_independent: bool
    replies: dict[Link, bytearray] = field(default_factory=dict)
    news: SimpleQueue[None] = field(default_factory=SimpleQueue)  # wakes rank 0 at a reply or a loss
    error: BaseException | None = None
    seconds_since_error: float = 0.0
    seconds_since_loss: float = 0.0


class Controller:
    """Lets rank 0 run a call on every rank and collect the results, and tells the workers when a job begins and ends.

    It also watches the workers. If one dies or goes silent, `run` raises RunError.
    """

    def __init__(self, links: list[Link], topology: Topology) -> None:
        self.kill_workers: Callable[[], None] | None = None  # set if this process started them
        self.open_jobs = 0
        self._links, self._local_size, self._patience = links, topology.local_size, rank_timeout()
        self._lock = threading.RLock()
        self._command: _RunningCommand | None = None
        self._loss: BaseException | None = None  # why the workers are lost
        self._closed = threading.Event()
        for link in links:
            threading.Thread(target=self._listen, args=[link], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def worker_count(self) -> int:
        return len(self._links)

    @property
    def has_workers(self) -> bool:
        return self._loss is None

    def begin_job(self) -> None:
        self.open_jobs += 1
        self._tell_all(Kind.JOB_BEGINS)

    def end_job(self, result: object, error: BaseException | None) -> None:
        """Send the workers the job's `result`, or its `error` if any, for their `run_job` to return or raise."""
        self.open_jobs -= 1
        if error:
            self._tell_all(Kind.JOB_RAISES, _pickle_error(error))
        else:
            self._tell_all(Kind.JOB_RETURNS, pickle.dumps(result))

    def run(self, own_call: Callable[[], T], pickled_calls: list[bytes], is_independent: bool) -> list[T]:
        """Send each worker its call, make rank 0's, and return the results in rank order. Raises any rank's error.

        `pickled_calls` has one call for each worker, and is emptied. `is_independent` says that the calls use no
        collective, so that they can be abandoned at a stop signal or at one rank's error.
        """
        command = _RunningCommand(is_independent)
        with self._lock:
            if isinstance(self._loss, RunError):
                raise RunError(str(self._loss))
            if self._loss:
                raise RunError(f"The other ranks have ended, after this failure: {first_line(self._loss)}")
            self._command = command
        try:
            for link in self._links:
                link.send(Kind.INDEPENDENT_COMMAND if is_independent else Kind.COMMAND, pickled_calls.pop(0))
            own_result = self._attempt(own_call, command)
            if is_independent and not command.error:  # a stop signal may also come while only workers are busy
                self._attempt(lambda: self._wait_for_replies(command), command)
            self._wait_for_replies(command)
        except BaseException as error:  # Ctrl-C, which may have cut a collective or a message short
            self._lose_workers(error)
            raise
        finally:
            with self._lock:
                self._command = None
                interrupt(None)
        if failure := self._loss or command.error:
            raise failure
        return [own_result, *(pickle.loads(command.replies.pop(link)) for link in self._links)]

    def close(self) -> None:
        self._closed.set()
        interrupt(None)
        for link in self._links:
            link.hang_up()

    def _wait_for_replies(self, command: _RunningCommand) -> None:
        while not self._loss and len(command.replies) < len(self._links):
            command.news.get()

    def _attempt(self, call: Callable[[], Any], command: _RunningCommand) -> Any:
        """Make rank 0's own call. Its error is recorded in `command`, to be raised once the workers have replied."""
        try:
            return interruptibly(call) if command.is_independent else call()
        except BaseException as error:
            if not isinstance(error, Exception) and not command.is_independent:
                raise
            self._fail(command, error)
            command.error = error  # rank 0's has its traceback, and the others often fail in the same way
            return None

    def _fail(self, command: _RunningCommand, error: BaseException) -> None:
        with self._lock:
            if command.error:
                return
            command.error = error
            if command.is_independent:
                interrupt(error)
                self._tell_all(Kind.INTERRUPT)

    def _listen(self, link: Link) -> None:
        while (message := link.receive())[0] != Kind.CLOSED:
            kind, payload = message
            if kind == Kind.BEAT:
                link.send(Kind.BEAT)
            elif kind == Kind.SIGNAL:
                request_stop(payload[0])
            elif command := self._command:
                if kind == Kind.ERROR:
                    self._fail(command, _unpickle_error(payload))
                command.replies[link] = payload
                command.news.put(None)
        if not self._closed.is_set():
            self._lose_workers(RunError(_DIED.format(link.peer)))

    def _watch(self) -> None:
        """Give up on the workers if one goes silent or stays blocked after an error, and exit if rank 0 then hangs.

        It runs on a thread, and counts ticks and not clock time, so that a suspended job can go on later.
        """
        while not self._closed.wait(BEAT_SECONDS):
            for link in self._links if self.open_jobs else ():
                link.silence += BEAT_SECONDS
                if link.silence > self._patience + BEAT_SECONDS:
                    self._lose_workers(RunError(_SILENT.format(link.peer, self._patience)), frozen=link)
            if not (command := self._command):
                continue
            if self._loss:
                command.seconds_since_loss += BEAT_SECONDS
                if command.seconds_since_loss > STUCK_SECONDS and not command.is_independent:
                    _exit(*describe_failure(self._loss))
            elif command.error and not command.is_independent:
                command.seconds_since_error += BEAT_SECONDS
                if command.seconds_since_error > GRACE_SECONDS:
                    self._lose_workers(command.error)

    def _lose_workers(self, cause: BaseException, frozen: Link | None = None) -> None:
        """Give up on the workers, and free rank 0 from whatever it is waiting for."""
        is_first, self._loss = self._loss is None, self._loss or cause
        if frozen:
            frozen.hang_up()  # a thread may be blocked in sending to it, and hold the lock below
        if not is_first or not self.open_jobs:
            return
        with self._lock:
            interrupt(cause)
            if command := self._command:
                command.news.put(None)
        if self.kill_workers:
            self.kill_workers()
        elif command:
            status = describe_failure(cause)[0]
            for rank, link in enumerate(self._links, 1):
                # A launcher ends all its ranks when one fails, and rank 0 has yet to raise the error.
                link.send(Kind.EXIT, bytes([0 if rank < self._local_size else status]))
        abort_collectives()

    def _tell_all(self, kind: Kind, payload: bytes = b"") -> None:
        for link in self._links:
            link.send(kind, payload)


class Worker:
    """Another rank's side of the command loop. Commands run on the thread that calls `serve`."""

    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._rank, self._patience = link, topology.rank, rank_timeout()
        # One rank on each machine reports the loss of rank 0.
        self._reports_loss = topology.rank == 1 or os.environ.get("LOCAL_RANK") == "0"
        self._inbox: SimpleQueue[tuple[Kind, bytearray]] = SimpleQueue()
        self._open_jobs = 0  # as the listening thread has heard, which may be ahead of `serve`
        self._stop_signal: int | None = None
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        for job in (self._listen, self._beat, self._watch):
            threading.Thread(target=job, daemon=True).start()

    def serve_one_job(self) -> Any:
        """Run rank 0's commands until its next job ends, and return that job's result or raise its error."""
        with forwarding_signals(self._wakeup):
            kind, payload = self._serve()
        if kind == Kind.CLOSED:
            self._exit_without_rank_0(_DIED.format(self._link.peer))
        if kind == Kind.JOB_RAISES:
            raise mark_reported(_unpickle_error(payload))
        return pickle.loads(payload)

    def serve_until_exit(self) -> NoReturn:
        """Run the commands of all rank 0's jobs, and exit when its program ends."""
        with forwarding_signals(self._wakeup):
            while self._serve()[0] != Kind.CLOSED:
                pass
        sys.exit(0)

    def _serve(self) -> tuple[Kind, bytearray]:
        """Run commands until no job is open, and return the last message."""
        open_jobs = 0
        while True:
            kind, payload = self._inbox.get()
            if kind in (Kind.COMMAND, Kind.INDEPENDENT_COMMAND):
                self._link.send(*self._execute(payload, kind == Kind.INDEPENDENT_COMMAND))
                continue
            open_jobs += 1 if kind == Kind.JOB_BEGINS else -1
            if open_jobs == 0 or kind == Kind.CLOSED:
                return kind, payload

    def _execute(self, payload: bytearray, is_independent: bool) -> tuple[Kind, bytes]:
        try:
            call = pickle.loads(payload)
            payload.clear()  # it may hold a whole batch
            result = interruptibly(call) if is_independent else call()
            return Kind.RESULT, pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        except BaseException as error:
            if not isinstance(error, InputError | RunError):
                frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
                error.add_note(f"It was raised on rank {self._rank}, at:\n{frames}")
            return Kind.ERROR, _pickle_error(error)

    def _listen(self) -> None:
        kind = Kind.BEAT
        while kind != Kind.CLOSED:
            kind, payload = self._link.receive()
            match kind:
                case Kind.BEAT:
                    continue
                case Kind.EXIT:
                    _exit(payload[0], "")
                case Kind.CLOSED if self._open_jobs:
                    self._exit_without_rank_0(_DIED.format(self._link.peer))
                case Kind.INTERRUPT:
                    interrupt(RunError("another rank has failed"))
                    continue
                case Kind.JOB_BEGINS:
                    self._open_jobs += 1
                case Kind.JOB_RETURNS | Kind.JOB_RAISES:
                    self._open_jobs -= 1
                case _:
                    interrupt(None)  # it was meant for the previous command
            self._inbox.put((kind, payload))

    def _beat(self) -> None:
        """Send rank 0 a heartbeat, and any stop signal that this process receives."""
        while True:
            if select.select([self._signals], [], [], BEAT_SECONDS)[0]:
                for number in stop_signals().intersection(self._signals.recv(64)):
                    self._stop_signal = number
                    self._link.send(Kind.SIGNAL, bytes([number]))
            if self._open_jobs:
                self._link.send(Kind.BEAT)

    def _watch(self) -> None:
        """Exit this process if rank 0 stays silent during a job for `STUCK_SECONDS` longer than the rank timeout."""
        # The launcher ends every rank when one exits, so the rank that reports the cause must go first.
        limit = self._patience + STUCK_SECONDS + (0 if self._reports_loss else GRACE_SECONDS)
        while self._link.silence <= limit:
            time.sleep(BEAT_SECONDS)
            if self._open_jobs:
                self._link.silence += BEAT_SECONDS
        self._exit_without_rank_0(_SILENT.format(self._link.peer, self._patience))

    def _exit_without_rank_0(self, message: str) -> NoReturn:
        if self._stop_signal:  # rank 0 has had it too
            _exit(128 + self._stop_signal, "")
        _exit(1, f"error: {message}" if self._reports_loss else "")


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    with memoryview(data) as view:
        filled = 0
        while filled < size:
            if not (count := connection.recv_into(view[filled:])):
                raise ConnectionResetError
            filled += count
    return data


def _pickle_error(error: BaseException) -> bytes:
    """Pickle an exception together with its description, which stands in for one that cannot travel."""
    description = describe_failure(error)[1].removeprefix("error: ")
    for dumps in (pickle.dumps, cloudpickle.dumps):  # the first keeps a class in `__main__` the same class
        with suppress(Exception):
            return pickle.dumps((dumps(error), description))
    return pickle.dumps((b"", description))


def _unpickle_error(payload: bytearray) -> BaseException:
    pickled, description = pickle.loads(payload)
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:  # such as a class whose constructor takes other arguments than it stores
        return RunError(description)
    return error


def _exit(status: int, message: str) -> NoReturn:
    """End this process from any thread. The servers that it started exit by themselves once it is gone."""
    with suppress(OSError):  # the terminal may have gone
        if sys.stdout.isatty():
            print("\x1b[?25h", end="", flush=True)  # the progress bar hid the cursor
        if message:
            print(message, file=sys.__stderr__, flush=True)
    os._exit(status)
