"""Starts jobs in the sandbox, enforces their limits, and retries a run that a shortage on the machine disturbed."""

import contextlib
import logging
import os
import pickle
import select
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from reward_server.errors import ServiceFault, SetupError
from reward_server.forkserver import ForkServer
from reward_server.linux import memfd_create, pidfd_open, task_state
from reward_server.sandbox import launcher, shortage
from reward_server.sandbox.launcher import OUT_OF_MEMORY
from reward_server.sandbox.limits import MAX_THREADS, Budget, RunTimer, is_overfull, scratch_folder
from reward_server.stopwatch import TICK_SECONDS, Stopwatch

log = logging.getLogger(__name__)
T = TypeVar("T")

OVER_TIME = "over the time limit"
OVER_BUDGET = "over the time limit for all cases"
TIME_LIMITS = (OVER_TIME, OVER_BUDGET)
OVER_THREADS = "over the limit on threads"
OVER_FILES = "over the limit on files"
_SHARED_ATTEMPTS = 2  # tries beside other programs, before one that runs alone and so holds up every worker
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each further arena would take 64 MB of the address space
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # pandas' text columns: Arrow's own pool would take 1 GB of it
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "MPLBACKEND": "agg",
    "LC_ALL": "C.UTF-8",
}
_LIMIT_BY_EXIT = {
    -signal.SIGXFSZ: "over the output limit",
    -signal.SIGXCPU: OVER_TIME,
    OUT_OF_MEMORY: "over the memory limit",
}


@dataclass
class Process:
    """A sandboxed process and its outcome. The fields after `folder` are set once it has ended."""

    pid: int
    folder: Path
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0
    limit: str = ""  # the limit that it broke, if any
    fault: str = ""  # set if the machine or the sandbox ended it, and not the program or one of its limits

    @property
    def failure_reason(self) -> str:
        """Return why the process failed: the limit it broke, else its last line of stderr, else its exit code."""
        return self.limit or self.stderr.strip().rpartition("\n")[2] or f"exit code {self.exit_code}"


class Sandbox:
    """Runs jobs, which are picklable functions without arguments, each in a new confined process.

    The processes are forked from a launcher that has imported `job_modules`. It starts on first use, and again if it
    dies. With `with_packages`, jobs may import installed packages, which adds about 2 ms to each start. `package_data`
    names paths under site-packages whose data files they may read too.
    """

    def __init__(
        self, job_modules: tuple[str, ...], with_packages: bool = True, package_data: tuple[str, ...] = ()
    ) -> None:
        self._settings = job_modules, with_packages, package_data
        self._launched: tuple[ForkServer, Path] | None = None
        self._ended: list[Process] = []  # in the current attempt

    def close(self) -> None:
        """Stop the launcher and delete its folder. The next job starts a new one."""
        if self._launched:
            server, root = self._launched
            self._launched = None
            server.close()
            shutil.rmtree(root, ignore_errors=True)  # a launcher that was killed has left it

    def run(
        self,
        job: Callable[[], None],
        seconds: float,
        memory_mb: int,
        stdin: str = "",
        subfolders: bool = False,
        budget: Budget | None = None,
    ) -> Process:
        """Run one job to its end in a new working folder, and return the ended process.

        A job that fails or breaks a limit raises nothing: see the process's `exit_code` and `limit`. `seconds` limits
        this run, which is also charged to `budget`, the time for all of an item's runs. With `subfolders`, the job may
        make folders. Retries and raises ServiceFault as `with_retries` does.
        """
        charged = budget or Budget()

        def attempt() -> Process:
            with (
                self.folder() as folder,
                self.start(job, folder, seconds, memory_mb, stdin, subfolders=subfolders) as process,
            ):
                wait(process, seconds=seconds, budget=charged)
            return process

        return self.with_retries(attempt, charged)

    def with_retries(self, attempt: Callable[[], T], budget: Budget) -> T:
        """Return `attempt()`, which starts jobs in this sandbox, retrying if the machine ran out of processes or disk.

        The last attempt runs while no other program does, after a check that the machine has all that a program may
        use. A shortage is then the program's own doing, so that outcome is final. Only the final attempt is charged to
        `budget`.

        Raises ServiceFault if that check fails, if the last attempt is killed, or if the budget's deadline passes.
        """
        left = budget.left
        for _ in range(_SHARED_ATTEMPTS):
            started = time.monotonic()
            try:
                with shortage.turn(alone=False):
                    outcome, shortages = self._attempt_watched(attempt, budget)
                    self._raise_if_disturbed(shortages, budget)
                return outcome
            except ServiceFault as fault:
                budget.left = left
                budget.check_deadline()
                log.warning("running a program again: %s", fault)
            # A slow program that causes shortages must not use up the deadline, which would turn its 0 into an error.
            if not budget.allows_delay(time.monotonic() - started):
                break
        with shortage.turn(alone=True):
            self._require_resources()
            outcome, shortages = self._attempt_watched(attempt, budget)
        budget.causes_shortages |= bool(shortages)
        return outcome

    def folder(self) -> contextlib.AbstractContextManager[Path]:
        """Return a context manager for a new working folder, to pass to `start`."""
        return scratch_folder(self._launch()[1])

    @contextlib.contextmanager
    def start(
        self,
        job: Callable[[], None],
        folder: Path,
        seconds: float,
        memory_mb: int,
        stdin: str = "",
        channels: Sequence[IO[bytes]] = (),
        subfolders: bool = False,
    ) -> Iterator[Process]:
        """Start `job` in a confined process that works in `folder`, and yield it.

        On exit, kill it and record its outcome. The caller enforces the limits on time, threads and files by calling
        `wait`. `channels` are pipe ends that the job gets as CHANNEL_IN and CHANNEL_OUT, and are closed here. With
        `subfolders`, the job may make folders.
        """
        server, _ = self._launch()
        with contextlib.ExitStack() as stack:
            contents = stdin.encode(errors="replace"), b"", b"", pickle.dumps(job)  # stdin, stdout, stderr, JOB
            files = [_memory_file(data, stack) for data in contents]
            limits = str(folder), seconds, memory_mb, subfolders
            pid = server.fork(limits, [*files, *(end.fileno() for end in channels)])
            process, started = Process(pid, folder), time.monotonic()
            try:
                for end in channels:
                    end.close()
                yield process
                state = task_state(f"/proc/{pid}")  # before our own SIGKILL
            finally:
                process.exit_code = server.reap(pid)
            process.seconds = time.monotonic() - started
            process.limit = process.limit or _LIMIT_BY_EXIT.get(process.exit_code, "")
            process.stdout, process.stderr = (_contents(fd) for fd in files[1:3])
            # A program can fake neither fault: it cannot send signals, and its job's file is closed before it runs.
            if state.exit_code == -signal.SIGKILL and state.cpu_seconds > seconds:  # by RLIMIT_CPU
                process.limit = process.limit or OVER_TIME
            elif state.exit_code == -signal.SIGKILL:
                process.fault = "a program within its own limits was killed, most likely for lack of memory"
            elif state.exit_code and os.lseek(files[launcher.JOB], 0, os.SEEK_CUR) == 0:
                process.fault = f"the sandbox failed before the program began: {process.failure_reason}"
            self._ended.append(process)

    def _launch(self) -> tuple[ForkServer, Path]:
        """Return the launcher, starting it if need be, and the folder in which working folders must be made."""
        if not self._launched:
            inherited = {name: os.environ[name] for name in ("TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
            server = ForkServer(launcher.setup, self._settings, _ENVIRONMENT | inherited)
            try:
                self._launched = server, Path(server.greeting())
            except (OSError, SetupError):
                server.close()
                raise
        return self._launched

    def _attempt_watched(self, attempt: Callable[[], T], budget: Budget) -> tuple[T, list[str]]:
        """Call `attempt`, and return its result with the descriptions of the shortages that occurred meanwhile."""
        budget.check_deadline()
        before = shortage.counters()
        outcome = self._attempt(attempt)
        return outcome, [name for name, value in shortage.counters().items() if value != before[name]]

    def _raise_if_disturbed(self, shortages: list[str], budget: Budget) -> None:
        """Raise ServiceFault if a lack of processes or disk may have changed the outcome of the latest attempt.

        `shortages` describes those that were detected while it ran.
        """
        if _broke_resource_limit(self._ended):
            return
        printed = any(shortage.symptom_in(text) for each in self._ended for text in (each.stderr, each.stdout))
        if any(process.limit for process in self._ended) and not printed:
            # Endless loops are common and slow to retry, and only a refused thread is likely to make a program hang.
            shortages = [name for name in shortages if name == shortage.PROCESSES]
        # A program known to cause shortages is not retried, as running it alone again would delay other items.
        if shortages and not budget.causes_shortages:
            raise ServiceFault(shortages[0])
        if shortages or printed:
            self._require_resources()

    def _require_resources(self) -> None:
        self._attempt(lambda: shortage.require_resources(self._launch()[1]))

    def _attempt(self, attempt: Callable[[], T]) -> T:
        """Return `attempt()`, or raise ServiceFault if the sandbox failed or a job was killed from outside."""
        self._ended = []
        try:
            outcome = attempt()
        except (OSError, SetupError) as error:
            if isinstance(error, ConnectionError | FileNotFoundError):  # the launcher or its folder is gone
                self.close()
            raise ServiceFault(str(error)) from error
        faults = [process.fault for process in self._ended if process.fault]
        if faults and not _broke_resource_limit(self._ended):
            raise ServiceFault(faults[0])
        return outcome


def wait(first: Process, *others: Process, seconds: float, budget: Budget) -> None:
    """Wait until `first` ends or the processes together break a limit, which is then recorded in `first.limit`.

    The limits are on time (`seconds`, and what is left of `budget`), threads and files. No process is killed here.
    Charges their time to `budget`, and raises ServiceFault if its wall-clock deadline passes.
    """
    processes = (first, *others)
    pids = [process.pid for process in processes]
    stopwatch, run_timer = Stopwatch(*pids), RunTimer(*pids)
    saw_full_disk = False
    with os.fdopen(pidfd_open(first.pid), "rb", buffering=0) as handle:
        ended = select.poll()
        ended.register(handle, select.POLLIN)
        while not first.limit and not ended.poll(TICK_SECONDS * 1000):
            spent = run_timer.read()
            # The stopwatch misses the sleep of a program that also computes in every tick.
            if stopwatch.read() > seconds or spent > 1.25 * seconds + 1:
                first.limit = OVER_TIME
            elif stopwatch.threads > MAX_THREADS:
                first.limit = OVER_THREADS
            elif any(is_overfull(process.folder, process.pid) for process in processes):
                first.limit = OVER_FILES
            elif budget.is_spent(spent):
                first.limit = OVER_BUDGET
            else:
                budget.check_deadline()
            saw_full_disk |= shortage.is_nearly_full(first.folder)
    if saw_full_disk or first.limit == OVER_FILES or shortage.is_nearly_full(first.folder):
        shortage.mark_disk_shortage()  # now, as killing the program frees the disk again
    budget.left -= run_timer.read()
    if budget.is_spent():
        first.limit = first.limit or OVER_BUDGET


def startup_error(verifier: str, fault: ServiceFault) -> SetupError:
    """Return the error with which a verifier refuses to start, given the fault of its trial run in the sandbox."""
    if isinstance(fault, shortage.InsufficientResources):
        return SetupError(f"the {verifier} verifier cannot run a program: {fault}")
    needs = "Linux 6.2 or later with Landlock enabled, and libseccomp"
    return SetupError(f"the {verifier} verifier has no working sandbox ({fault}). It needs {needs}.")


def _broke_resource_limit(processes: list[Process]) -> bool:
    """Return True if any process broke a limit other than time, which no shortage could have made it break."""
    return any(process.limit not in ("", *TIME_LIMITS) for process in processes)


def _memory_file(data: bytes, stack: contextlib.ExitStack) -> int:
    """Return the descriptor of an in-memory file that holds `data`, to be closed with `stack`.

    Such files serve as a job's streams. Unlike a pipe they need no draining, and the limit on file size bounds them.
    """
    fd = memfd_create("sandbox")
    stack.callback(os.close, fd)
    os.pwrite(fd, data, 0)
    return fd


def _contents(fd: int) -> str:
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")
