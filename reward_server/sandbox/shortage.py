"""What programs share and one of them can use up: the machine's processes and the temporary folder's disk."""

import contextlib
import errno
import fcntl
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from reward_server.errors import ServiceFault
from reward_server.linux import memfd_create
from reward_server.sandbox.folders import MAX_FILES, MAX_FOLDER_BYTES

MAX_THREADS = 64
PROCESSES = "the limit on processes was reached"
_PROBE_STACK_BYTES = 2**18
_MARK_BYTES = 8
_SYMPTOMS = ("can't start new thread", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENFILE)))
# Three locks, a byte each. The file is made on import, so all the workers that are forked afterwards share it.
_LOCKS = memfd_create("sandbox-locks")
_GATE, _RUNNING, _DISK = range(3)


class NoRoom(ServiceFault):
    """The machine lacks room for what one program may use."""


@contextlib.contextmanager
def turn(alone: bool) -> Iterator[None]:
    """Holds a readers-writer lock among a verifier's workers. A run that waits to be `alone` keeps new ones out."""
    kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    try:
        fcntl.lockf(_LOCKS, kind, 1, _GATE)
        fcntl.lockf(_LOCKS, kind, 1, _RUNNING)
        fcntl.lockf(_LOCKS, fcntl.LOCK_UN, 1, _GATE)
        yield
    finally:
        fcntl.lockf(_LOCKS, fcntl.LOCK_UN)


def symptom_in(output: str) -> str:
    """Returns the error message of a shortage, if a program printed one. A program can also feign it."""
    return next((symptom for symptom in _SYMPTOMS if symptom in output), "")


def counters() -> dict[str, object]:
    """Returns a value for each kind of shortage, which changes whenever that shortage occurs."""
    return {
        PROCESSES: [counter.read_bytes() for counter in _fork_counters()],
        "the temporary folder's disk may have been full": _disk_mark(),
    }


def is_nearly_full(folder: Path) -> bool:
    """Allows a wide margin, as a program whose write failed may have deleted its own files since."""
    disk = os.statvfs(folder)
    return not _has_space(disk, min(MAX_FOLDER_BYTES, disk.f_blocks * disk.f_frsize // 4), 1)


def mark_disk_shortage() -> None:
    """Tells the runs in progress that the disk may have been full. No other run starts until this turn ends."""
    fcntl.lockf(_LOCKS, fcntl.LOCK_EX, 1, _DISK)
    os.pwrite(_LOCKS, os.urandom(_MARK_BYTES), 0)


def require_allowance(folder: Path) -> None:
    """Raises NoRoom unless there is room for all the files and threads that one program may have."""
    if not _has_space(os.statvfs(folder), MAX_FOLDER_BYTES, MAX_FILES):
        raise NoRoom(f"the temporary folder has no room for a program's {MAX_FOLDER_BYTES // 2**20} MiB of files")
    done, started = threading.Event(), []
    stack_bytes = threading.stack_size(_PROBE_STACK_BYTES)
    try:
        for _ in range(MAX_THREADS):
            thread = threading.Thread(target=done.wait)
            thread.start()
            started.append(thread)
    except RuntimeError:
        room = f"{len(started)} of a program's {MAX_THREADS} threads"
        raise NoRoom(f"the limit on processes leaves room for {room}") from None
    finally:
        threading.stack_size(stack_bytes)
        done.set()
        for thread in started:
            thread.join()


def _disk_mark() -> bytes:
    """Returns a value that `mark_disk_shortage` changes. The kernel keeps no count of the writes that it refused."""
    fcntl.lockf(_LOCKS, fcntl.LOCK_SH, 1, _DISK)
    mark = os.pread(_LOCKS, _MARK_BYTES, 0)
    fcntl.lockf(_LOCKS, fcntl.LOCK_UN, 1, _DISK)
    return mark


def _has_space(disk: os.statvfs_result, size: int, files: int) -> bool:
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail  # root may use the reserved blocks
    # A total of 0 means that the file system has no such limit.
    return (not disk.f_blocks or blocks * disk.f_frsize >= size) and (not disk.f_files or disk.f_favail >= files)


@functools.cache
def _fork_counters() -> list[Path]:
    """Finds `pids.events` for this process's control group and those above it, in version 1 or 2."""
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in ("", "pids"):
            group = Path(path.lstrip("/"))
            found += [Path("/sys/fs/cgroup", controller, each, "pids.events") for each in (group, *group.parents)]
    return [counter for counter in found if os.access(counter, os.R_OK)]
