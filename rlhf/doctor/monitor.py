"""Runs the doctor's parts, and prints a line for each.

Every rank that the launcher starts is a monitor, which runs its share of each part in a child process. The children
form the process group. So a crash, a hang or a broken CUDA context fails one part, and new children run the next.
"""

import functools
import itertools
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import textwrap
import threading
import time
import traceback
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import IntEnum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rich.console import Console

from reward_server.secrets import redact
from rlhf.api import import_heavy
from rlhf.config.recipe import AnyRecipe
from rlhf.doctor.parts import PARTS, Finding, Part, PartContext, Status
from rlhf.runtime.errors import OUT_OF_MEMORY_ADVICE, InputError, RunError, Stopped
from rlhf.runtime.launcher import stop_signals
from rlhf.runtime.network import LOOPBACK, free_ports, is_one_machine
from rlhf.runtime.processes import handling_signals
from rlhf.runtime.text import printable

T = TypeVar("T")

_POLL_SECONDS = 0.2
# How long a rank may take to report after another has broken off. It outlasts the command loop's STUCK_SECONDS, after
# which a rank 0 that is blocked in a collective prints the job's first error and exits.
_GRACE_SECONDS = 15
_STORE_TIMEOUT_SECONDS = 300
_SHOWN_LOG_LINES = 40
_CHILD_VARIABLES = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
_LABELS = {
    Status.SKIPPED: ("skipped", "dim"),
    Status.OK: ("ok", "green"),
    Status.WARNING: ("warning", "yellow"),
    Status.FAILED: ("FAILED", "bold red"),
}
# The wording of PyTorch, CUDA, NCCL, cuBLAS, cuDNN, Python and vLLM.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED|MemoryError|Free memory on device|No available memory"
)
_MEMORY_ADVICE = (
    "The doctor's models are tiny, so another process probably holds the memory. `nvidia-smi` lists those on a GPU, "
    "and `top` those on the host. End it, or choose free GPUs with CUDA_VISIBLE_DEVICES."
)


def run_doctor(recipe: AnyRecipe | None) -> int:
    """Run the doctor's checks, print a line for each, and return the exit status: 1 if any failed, and else 0.

    Every rank calls this. Without a `recipe`, the checks that need one are left out.
    """
    started, store = time.monotonic(), _MonitorStore()
    terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=store.rank > 0)
    statuses: dict[str, Status] = {}
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(handling_signals(stop_signals(), _raise_stopped))
        scratch = store.gather(None if store.rank else _make_scratch_folder(recipe))[0]
        assert scratch
        if store.rank == 0:
            stack.callback(_remove_all_but_failed, scratch, statuses)
        monitor = stack.enter_context(closing(_Monitor(store)))
        for part in (part for part in PARTS if recipe or not part.needs_recipe):
            began = time.monotonic()
            if part.needs_devices and statuses.get("devices") == Status.FAILED:
                finding = Finding(Status.SKIPPED, "it needs the devices")
            else:
                finding = _explain_out_of_memory(monitor.run_part(part, PartContext(recipe, scratch / part.name)))
            statuses[part.name] = finding.status
            _print_finding(terminal, part, finding, time.monotonic() - began)

    failed, warned = ([name for name in statuses if statuses[name] == kind] for kind in (Status.FAILED, Status.WARNING))
    verdict = f"Failed: {', '.join(failed)}." if failed else "No part failed."
    warnings = f" Warnings: {', '.join(warned)}." if warned else ""
    if failed and scratch.exists():
        terminal.print(f"The failed parts' models and logs are in {scratch}")
    terminal.print(f"{verdict}{warnings} It took {time.monotonic() - started:.0f} s.", style="bold")
    store.leave_together()
    return 1 if failed else 0


class _Ending(IntEnum):
    """How a check ended in one child process. Of two failures, the higher value is taken as the other's cause."""

    RETURNED = 0
    DISMISSED = 1  # it exited without a message during a job, as rank 0 tells the others to after a failure
    RAISED = 2  # or it hung
    EXITED = 3
    KILLED = 4  # by a signal


@dataclass(frozen=True)
class _Outcome:
    finding: Finding
    ending: _Ending


class _Monitor:
    """Runs the doctor's checks, each a `Part`, for one rank in a child process.

    The child is reused until a check raises, crashes or hangs on any rank.
    """

    def __init__(self, store: "_MonitorStore") -> None:
        self._store = store
        self._child: _Child | None = None

    def run_part(self, part: Part, context: PartContext) -> Finding:
        """Run one check on all ranks, and return the worst finding: of several failures, the likeliest cause."""
        if self._child is None:
            self._child = _Child(port=self._store.gather(free_ports(1)[0])[0])
        self._child.start_part(part, context)
        gathered = self._store.gather(self._wait_for(self._child, part), part.timeout_seconds)
        outcomes = {rank: outcome for rank, outcome in enumerate(gathered) if outcome}
        if any(outcome.ending != _Ending.RETURNED for outcome in outcomes.values()):
            self.close()  # the other children may be waiting in a collective
        rank = max(outcomes, key=lambda rank: (outcomes[rank].finding.status, outcomes[rank].ending))
        finding = outcomes[rank].finding
        return replace(finding, text=f"on rank {rank}, {finding.text}") if rank else finding

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _wait_for(self, child: "_Child", part: Part) -> _Outcome | None:
        """Wait for the check's outcome, a failure if it times out.

        Return None if it raised, crashed or hung on another rank, and is still running here after a grace period.
        """
        flag, deadline = f"broke off/{part.name}", time.monotonic() + part.timeout_seconds
        while (outcome := child.wait(part, _POLL_SECONDS)) is None:
            if self._store.has_flag(flag):
                return child.wait(part, _GRACE_SECONDS)
            if time.monotonic() > deadline:
                hung = Finding(Status.FAILED, f"it did not end within {part.timeout_seconds:g} s")
                outcome = _Outcome(hung, _Ending.RAISED)
                break
        if outcome.ending != _Ending.RETURNED:
            self._store.set_flag(flag)
        return outcome


class _MonitorStore:
    """Passes values between the ranks' monitors through a key-value store, which a broken collective cannot block."""

    def __init__(self) -> None:
        self.rank, self._world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._gathers = itertools.count()
        if self._world_size == 1:
            return
        from torch.distributed import TCPStore

        from rlhf.runtime.listening import loopback_store

        host, port = LOOPBACK if is_one_machine() else os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        timeout = timedelta(seconds=_STORE_TIMEOUT_SECONDS)
        try:
            if is_one_machine() and self.rank == 0:
                self._store = loopback_store(port, timeout)
            else:
                self._store = TCPStore(host, port, self._world_size, self.rank == 0, timeout)
        except RuntimeError as error:
            raise RunError(f"the {self._world_size} ranks did not meet at {host}:{port}: {error}") from None

    def gather(self, value: T, busy_seconds: float = 0) -> list[T]:
        """Return every rank's `value`, in rank order. Another rank may take `busy_seconds` more to get here."""
        if self._world_size == 1:
            return [value]
        number = next(self._gathers)
        keys = [f"{number}/{rank}" for rank in range(self._world_size)]
        self._call("set", keys[self.rank], pickle.dumps(value))
        deadline = time.monotonic() + busy_seconds + _STORE_TIMEOUT_SECONDS
        for rank, key in enumerate(keys):
            while not self.has_flag(key):  # the store's own wait would not react to signals
                if time.monotonic() > deadline:
                    raise RunError(f"rank {rank} has stopped answering. Is its machine up?")
                time.sleep(0.02)
        return [pickle.loads(self._call("get", key)) for key in keys]

    def set_flag(self, name: str) -> None:
        if self._world_size > 1:
            self._call("set", name, "")

    def has_flag(self, name: str) -> bool:
        return self._world_size > 1 and self._call("check", [name])

    def leave_together(self) -> None:
        """Wait for all ranks, as the launcher kills them once one exits with 1. The store's host, rank 0, goes last."""
        self.gather(None)
        if self.rank:
            self.set_flag(f"gone/{self.rank}")
        elif self._world_size > 1:
            self._call("wait", [f"gone/{rank}" for rank in range(1, self._world_size)])

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise RunError(f"rank {self.rank} lost its connection to the others: {error}") from None


class _Child:
    """The process in which one rank's checks run. All ranks' children form their process group on `port`."""

    def __init__(self, port: int) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="rlhf-doctor-")  # noqa: SIM115
        spawn = multiprocessing.get_context("spawn")
        self._pipe, childs_end = spawn.Pipe()
        self._process = spawn.Process(target=_serve_parts, args=(childs_end, self._log.name, port))
        with childs_end:
            self._process.start()

    def start_part(self, part: Part, context: PartContext) -> None:
        self._log.truncate(0)
        self._pipe.send((part, context))

    def wait(self, part: Part, seconds: float) -> _Outcome | None:
        """Wait up to `seconds` for the started part's outcome, and return None if it is still running."""
        try:
            if self._pipe.poll(seconds):
                return self._warn_of_fallbacks(self._pipe.recv())
            if self._process.is_alive():  # after its death, a child of its own may still hold the pipe open
                return None
        except (EOFError, ConnectionError):
            self._process.join()
        return self._explain_exit(part)

    def kill(self) -> None:
        self._process.kill()  # servers and sandboxes that it started end with it
        self._process.join()
        self._pipe.close()
        self._log.close()

    def _read_log(self) -> list[str]:
        return Path(self._log.name).read_text(errors="replace").splitlines()

    def _warn_of_fallbacks(self, outcome: _Outcome) -> _Outcome:
        """Turn OK into a warning if the log says that a kernel fell back to plain PyTorch, which is right but slow."""
        notes = [line for line in self._read_log() if "train.compile" in line or "Recurrent layers run in" in line]
        if notes and outcome.finding.status == Status.OK:
            return replace(outcome, finding=Finding(Status.WARNING, outcome.finding.text, notes[0]))
        return outcome

    def _explain_exit(self, part: Part) -> _Outcome:
        """Work out from its exit status and its log why the child has ended."""
        code, lines = self._process.exitcode or 0, self._read_log()
        messages = [index for index, line in enumerate(lines) if line.startswith("error: ")]
        exceptions = [line for line in lines if re.match(r"[\w.]*(Error|Exception)(:|$)", line)]
        if code > 0 and messages:
            message = "\n".join(lines[messages[-1] :]).removeprefix("error: ")
            return _Outcome(Finding(Status.FAILED, message, advice="" if code == 2 else None), _Ending.EXITED)
        if code < 0:
            cause, ending = f"the process was ended by {signal.Signals(-code).name}", _Ending.KILLED
        elif code > 0 and exceptions:
            cause, ending = exceptions[-1], _Ending.EXITED
        else:
            cause = f"the process exited with status {code}"
            ending = _Ending.DISMISSED if part.is_job else _Ending.EXITED
        return _Outcome(Finding(Status.FAILED, cause, traceback="\n".join(lines[-_SHOWN_LOG_LINES:])), ending)


def exit_with_parent() -> None:
    """Make this `multiprocessing` child exit as soon as its parent has ended, however that happens."""
    parent = multiprocessing.parent_process()
    assert parent

    def wait_and_exit() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _serve_parts(pipe: Connection, log_path: str, port: int) -> None:
    """Run each check that arrives on `pipe`, and send back its outcome. This is the child process's endless loop.

    Its stdout and stderr go to `log_path`, and all ranks' children form their process group on `port`.
    """
    exit_with_parent()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the monitor
    multiprocessing.set_start_method("fork", force=True)  # or libraries' locks get names, which a kill leaves behind
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.update(_CHILD_VARIABLES, MASTER_PORT=str(port))
    while True:
        part, context = pipe.recv()
        try:
            outcome = _Outcome(_run_check(part, context), _Ending.RETURNED)
        except Exception as error:
            outcome = _Outcome(_describe_error(error), _Ending.RAISED)
        sys.stdout.flush()
        pipe.send(outcome)


def _run_check(part: Part, context: PartContext) -> Finding:
    module, function = part.check.split(":")
    check = functools.partial(getattr(import_heavy(f"{__package__}.{module}"), function), context)
    if not part.is_job:
        return check()
    from rlhf.runtime.ranks import run_job

    return run_job(check)


def _describe_error(error: Exception) -> Finding:
    if isinstance(error, InputError):
        return Finding(Status.FAILED, str(error), advice="")  # its message has the advice
    if isinstance(error, RunError):
        return Finding(Status.FAILED, str(error))
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return Finding(Status.FAILED, cause, traceback="".join(traceback.format_exception(error)).rstrip())


def _explain_out_of_memory(finding: Finding) -> Finding:
    """Return `finding`, with advice to look for other processes if it is a failure from running out of memory."""
    if finding.status != Status.FAILED or not _OUT_OF_MEMORY.search(f"{finding.text}\n{finding.traceback}"):
        return finding
    return Finding(Status.FAILED, finding.text.replace(f" {OUT_OF_MEMORY_ADVICE}", ""), _MEMORY_ADVICE)


def _print_finding(terminal: Console, part: Part, finding: Finding, seconds: float) -> None:
    label, style = _LABELS[finding.status]
    first, *rest = printable(redact(finding.text)).splitlines()
    advice = finding.advice
    if advice is None:
        advice = part.advice if finding.status == Status.FAILED else ""
    terminal.print(f"{label:8}", style=style, end="")
    terminal.print(f"{part.name:12}{seconds:6.1f} s  {first}")
    for line in (*rest, *printable(advice).splitlines()):
        terminal.print(f"{'':30}{line}")
    if finding.traceback and not terminal.quiet:
        quoted = textwrap.indent(printable(redact(finding.traceback)), "    | ", lambda _: True)
        print(quoted, file=sys.stderr, flush=True)


def _make_scratch_folder(recipe: AnyRecipe | None) -> Path:
    """Make a temporary folder. Several machines must share it, so for them it is in or above `output_dir`."""
    parent = None
    if not is_one_machine():
        parent = nearest_existing(Path(recipe.output_dir if recipe else ".").expanduser())
    try:
        return Path(tempfile.mkdtemp(prefix=".rlhf-doctor-", dir=parent))
    except OSError as error:
        raise InputError(f"the doctor needs a folder to write in: {error}") from None


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and else its nearest parent that does."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if place.exists())


def _remove_all_but_failed(scratch: Path, statuses: dict[str, Status]) -> None:
    for folder in list(scratch.iterdir()):
        if statuses.get(folder.name) != Status.FAILED:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        scratch.rmdir()


def _raise_stopped(number: int, frame: object) -> NoReturn:
    raise Stopped(number)
