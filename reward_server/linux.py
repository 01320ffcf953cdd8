"""Linux system calls that Python lacks, and readers of a process's state in /proc.

Conda's and uv's builds of Python are compiled against old headers, so they may lack `os.memfd_create` and
`os.pidfd_open`.
"""

import contextlib
import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_BPF_INSTRUCTION_BYTES = 8
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on x86-64 and Arm alike. glibc has a function for it only since 2.36
_CLOCK_TICKS = os.sysconf("SC_CLK_TCK")
_libc = ctypes.CDLL(None, use_errno=True)


class _FilterProgram(ctypes.Structure):
    """The kernel's `sock_fprog` struct, which passes a seccomp filter to `prctl`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


@dataclass(frozen=True)
class TaskState:
    """The state of a process or thread, as proc_pid_stat(5) gives it."""

    is_runnable: bool
    cpu_seconds: float
    exit_code: int  # negative for a signal; 0 until the task begins to exit


def task_state(folder: str | Path) -> TaskState:
    """Read the state of a process or thread from its folder in /proc."""
    fields = Path(folder, "stat").read_bytes().rpartition(b")")[2].split()
    status = int(fields[49])
    exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return TaskState(fields[0] == b"R", (int(fields[11]) + int(fields[12])) / _CLOCK_TICKS, exit_code)


def seconds_queued(thread: Path) -> float:
    """Return how long a thread (its folder in /proc) has waited for a CPU core; 0 if the kernel keeps no count."""
    with contextlib.suppress(FileNotFoundError):
        return int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def set_parent_death_signal(number: int) -> None:
    """Have the kernel send this process the signal `number` when its parent dies. 0 turns that off."""
    _libc.prctl(_PR_SET_PDEATHSIG, number)


def load_seccomp_filter(instructions: bytes) -> None:
    """Apply a compiled seccomp filter to this thread, which must already have set `no_new_privs`."""
    program = _FilterProgram(len(instructions) // _BPF_INSTRUCTION_BYTES, instructions)
    _checked(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), ctypes.byref(program)))


def memfd_create(name: str) -> int:
    """Create an anonymous file in memory, and return its descriptor."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Return a file descriptor that becomes readable when the process `pid` ends."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(result: int) -> int:
    """Return a C call's result, or raise OSError from `errno` if the result is negative."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
