"""Starts jobs in the sandbox, watches them, and repeats a run that a shortage on the machine disturbed."""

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
from reward_server.sandbox.budget import Budget, RunTime
from reward_server.sandbox.folders import is_overfull, scratch_folder
from reward_server.sandbox.script import OUT_OF_MEMORY
from reward_server.stopwatch import TICK_SECONDS, Stopwatch

log = logging.getLogger(__name__)
T = TypeVar("T")

OVER_TIME = "over the time limit"
OVER_BUDGET = "over the time limit for all cases"
TIME_LIMITS = (OVER_TIME, OVER_BUDGET)
OVER_THREADS = "over the limit on threads"
OVER_FILES = "over the limit on files"
_SHARED_ATTEMPTS = 2  # a run that has the sandbox to itself holds up every worker, so it comes last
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
    """`exit_code`, `stdout` and `stderr` are set once it has ended."""

    pid: int
    folder: Path
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0
    limit: str = ""  # the limit that it broke
    mishap: str = ""  # why it ended, if that was neither its own doing nor the watcher's

    @property
    def complaint(self) -> str:
        return self.limit or self.stderr.strip().rpartition("\n")[2] or f"exit code {self.exit_code}"


class Sandbox:
    """Runs jobs from `job_modules`. The launcher that imports them starts on first use, and again if it is lost.

    `with_packages`: jobs may import installed packages. The rules that this takes add about 2 ms to each start.
    `package_data`: paths under site-packages whose data they may read too.
    """

    def __init__(
        self, job_modules: tuple[str, ...], with_packages: bool = True, package_data: tuple[str, ...] = ()
    ) -> None:
        self._settings = job_modules, with_packages, package_data
        self._launched: tuple[ForkServer, Path] | None = None
        self._ended: list[Process] = []  # in the current attempt

    def close(self) -> None:
        if self._launched:
            (server, root), self._launched = self._launched, None
            server.close()
            shutil.rmtree(root, ignore_errors=True)  # a launcher that was killed has left it

    def run(
        self,
        job: Callable[[], None],
        seconds: float,
        memory_mb: int,
        stdin: str = "",
        nested: bool = False,
        budget: Budget | None = None,
    ) -> Process:
        """Runs one job to its end, in a new folder. Raises ServiceFault as `undisturbed` does."""
        charged = budget or Budget()

        def attempt() -> Process:
            with self.folder() as folder, self.start(job, folder, seconds, memory_mb, stdin, nested=nested) as process:
                wait(process, seconds=seconds, budget=charged)
            return process

        return self.undisturbed(attempt, charged)

    def undisturbed(self, attempt: Callable[[], T], budget: Budget) -> T:
        """Calls `attempt`, which starts jobs here, until no shortage can have changed their outcome.

        The last attempt runs alone, with room for all that a program may use. Whatever it then runs short of, it has
        used up itself, so its outcome stands. Only the attempt that stands is charged to `budget`.
        Raises ServiceFault if there is no such room, if a job is killed, or if the budget's clock runs out.
        """
        left = budget.left
        for _ in range(_SHARED_ATTEMPTS):
            started = time.monotonic()
            try:
                with shortage.turn(alone=False):
                    outcome, shortages = self._watch(attempt, budget)
                    self._rule_out(shortages, budget)
                return outcome
            except ServiceFault as fault:
                budget.left = left
                budget.check_clock()
                log.warning("running a program again: %s", fault)
            if not budget.can_waste(time.monotonic() - started):
                break  # a slow program that causes shortages would run down the clock, and escape its 0
        with shortage.turn(alone=True):
            self._require_allowance()
            outcome, shortages = self._watch(attempt, budget)
        budget.causes_shortages |= bool(shortages)
        return outcome

    def folder(self) -> contextlib.AbstractContextManager[Path]:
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
        nested: bool = False,
    ) -> Iterator[Process]:
        """Runs `job`, which is pickled, and kills it on leaving. Closes the `channels` once the job has them.

        `nested`: it may make folders.
        """
        server, _ = self._launch()
        with contextlib.ExitStack() as stack:
            files = [
                _memory_file(data, stack) for data in (stdin.encode(errors="replace"), b"", b"", pickle.dumps(job))
            ]
            pid = server.fork((str(folder), seconds, memory_mb, nested), [*files, *(end.fileno() for end in channels)])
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
            # A program can feign neither mishap: it cannot send signals, and its job's file is closed before it runs.
            if state.exit_code == -signal.SIGKILL and state.cpu_seconds > seconds:  # by RLIMIT_CPU
                process.limit = process.limit or OVER_TIME
            elif state.exit_code == -signal.SIGKILL:
                process.mishap = "a program within its own limits was killed, most likely for lack of memory"
            elif state.exit_code and os.lseek(files[launcher.JOB], 0, os.SEEK_CUR) == 0:
                process.mishap = f"the sandbox failed before the program began: {process.complaint}"
            self._ended.append(process)

    def _launch(self) -> tuple[ForkServer, Path]:
        """Returns the launcher, and the folder in which it lets jobs' folders be made."""
        if not self._launched:
            inherited = {name: os.environ[name] for name in ("TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
            server = ForkServer(launcher.setup, self._settings, _ENVIRONMENT | inherited)
            try:
                self._launched = server, Path(server.greeting())
            except (OSError, SetupError):
                server.close()
                raise
        return self._launched

    def _watch(self, attempt: Callable[[], T], budget: Budget) -> tuple[T, list[str]]:
        """Returns an attempt's outcome, and the shortages that occurred meanwhile."""
        budget.check_clock()
        before = shortage.counters()
        outcome = self._attempt(attempt)
        return outcome, [name for name, value in shortage.counters().items() if value != before[name]]

    def _rule_out(self, shortages: list[str], budget: Budget) -> None:
        """Raises ServiceFault if a shortage may have changed the outcome of the attempt that has just ended."""
        if _was_greedy(self._ended):
            return
        printed = any(shortage.symptom_in(text) for each in self._ended for text in (each.stderr, each.stdout))
        if any(process.limit for process in self._ended) and not printed:
            # Endless loops are common and slow to repeat, and only a refused thread is likely to make a program hang.
            shortages = [name for name in shortages if name == shortage.PROCESSES]
        if shortages and not budget.causes_shortages:  # else its repeats could run down everyone's clock
            raise ServiceFault(shortages[0])
        if shortages or printed:
            self._require_allowance()

    def _require_allowance(self) -> None:
        self._attempt(lambda: shortage.require_allowance(self._launch()[1]))

    def _attempt(self, attempt: Callable[[], T]) -> T:
        self._ended = []
        try:
            outcome = attempt()
        except (OSError, SetupError) as error:
            if isinstance(error, ConnectionError | FileNotFoundError):  # the launcher or its folder is gone
                self.close()
            raise ServiceFault(str(error)) from error
        mishaps = [process.mishap for process in self._ended if process.mishap]
        if mishaps and not _was_greedy(self._ended):
            raise ServiceFault(mishaps[0])
        return outcome


def wait(first: Process, *others: Process, seconds: float, budget: Budget) -> None:
    """Waits until `first` ends, or until the processes together break a limit, which is then noted on `first`.

    Charges their time to `budget`, and raises ServiceFault if its clock runs out.
    """
    processes = (first, *others)
    pids = [process.pid for process in processes]
    stopwatch, run_time = Stopwatch(*pids), RunTime(*pids)
    saw_full_disk = False
    with os.fdopen(pidfd_open(first.pid), "rb", buffering=0) as handle:
        ended = select.poll()
        ended.register(handle, select.POLLIN)
        while not first.limit and not ended.poll(TICK_SECONDS * 1000):
            spent = run_time.read()
            # The stopwatch misses the sleep of a program that also computes in every tick.
            if stopwatch.read() > seconds or spent > 1.25 * seconds + 1:
                first.limit = OVER_TIME
            elif stopwatch.threads > shortage.MAX_THREADS:
                first.limit = OVER_THREADS
            elif any(is_overfull(process.folder, process.pid) for process in processes):
                first.limit = OVER_FILES
            elif budget.is_spent(spent):
                first.limit = OVER_BUDGET
            else:
                budget.check_clock()
            saw_full_disk |= shortage.is_nearly_full(first.folder)
    if saw_full_disk or first.limit == OVER_FILES or shortage.is_nearly_full(first.folder):
        shortage.mark_disk_shortage()  # before the kill, which frees the evidence
    budget.left -= run_time.read()
    if budget.is_spent():
        first.limit = first.limit or OVER_BUDGET


def refusal(verifier: str, fault: ServiceFault) -> SetupError:
    """Words a verifier's refusal to start after its trial run has failed."""
    if isinstance(fault, shortage.NoRoom):
        return SetupError(f"the {verifier} verifier cannot run a program: {fault}")
    needs = "Linux 6.2 or later with Landlock enabled, and libseccomp"
    return SetupError(f"the {verifier} verifier has no working sandbox ({fault}). It needs {needs}.")


def _was_greedy(processes: list[Process]) -> bool:
    """True if a run broke a limit that no shortage could have made it break."""
    return any(process.limit not in ("", *TIME_LIMITS) for process in processes)


def _memory_file(data: bytes, stack: contextlib.ExitStack) -> int:
    """Makes a file for a job's stream. Unlike a pipe it needs no draining, and the limit on a file's size bounds it."""
    fd = memfd_create("sandbox")
    stack.callback(os.close, fd)
    os.pwrite(fd, data, 0)
    return fd


def _contents(fd: int) -> str:
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")
