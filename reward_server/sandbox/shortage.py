"""Detects shortages of what all sandboxed programs share: the machine's processes and the temporary folder's disk.

One program can use these up and so make another fail. Such a failure must not be scored, so the run is retried.
"""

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
from reward_server.sandbox.limits import MAX_FILES, MAX_FOLDER_BYTES, MAX_THREADS

PROCESSES = "the limit on processes was reached"
_PROBE_STACK_BYTES = 2**18
_MARK_BYTES = 8
_SYMPTOMS = ("can't start new thread", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENFILE)))
# Three locks, on a byte each. The file is made on import, so all the workers that are forked afterwards share it.
# _RUNNING is held during a run, _GATE while waiting for _RUNNING, and _DISK guards the file's contents.
_LOCKS = memfd_create("sandbox-locks")
_GATE, _RUNNING, _DISK = range(3)


class InsufficientResources(ServiceFault):
    """The machine lacks the disk space or threads that one program is allowed to use."""


@contextlib.contextmanager
def turn(alone: bool) -> Iterator[None]:
    """Hold the lock that a verifier's workers take to run a program: shared, or exclusive if `alone`.

    While a worker waits for the exclusive lock, no new run starts.
    """
    kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    try:
        fcntl.lockf(_LOCKS, kind, 1, _GATE)
        fcntl.lockf(_LOCKS, kind, 1, _RUNNING)
        fcntl.lockf(_LOCKS, fcntl.LOCK_UN, 1, _GATE)
        yield
    finally:
        fcntl.lockf(_LOCKS, fcntl.LOCK_UN)


def symptom_in(output: str) -> str:
    """Return the message about a lack of threads, disk or open files that a program's output contains, or "".

    A program can also fake one.
    """
    return next((symptom for symptom in _SYMPTOMS if symptom in output), "")


def counters() -> dict[str, object]:
    """Return a marker for each shortage (of processes, of disk), keyed by its description.

    A marker is not a count. It changes whenever the shortage occurs, so compare those from before and after a run.
    """
    return {
        PROCESSES: [counter.read_bytes() for counter in _fork_counters()],
        "the temporary folder's disk may have been full": _disk_mark(),
    }


def is_nearly_full(folder: Path) -> bool:
    """Return True if the disk that holds `folder` is nearly full.

    The margin is wide, as a program whose write failed may have deleted its own files since.
    """
    disk = os.statvfs(folder)
    return not _has_space(disk, min(MAX_FOLDER_BYTES, disk.f_blocks * disk.f_frsize // 4), 1)


def mark_disk_shortage() -> None:
    """Change the disk's marker in `counters`, so that the runs in progress learn that it may have been full.

    This keeps a lock that blocks new runs until the caller leaves its `turn` block.
    """
    fcntl.lockf(_LOCKS, fcntl.LOCK_EX, 1, _DISK)
    os.pwrite(_LOCKS, os.urandom(_MARK_BYTES), 0)


def require_resources(folder: Path) -> None:
    """Raise InsufficientResources unless the machine can hold all the files and threads that one program is allowed."""
    if not _has_space(os.statvfs(folder), MAX_FOLDER_BYTES, MAX_FILES):
        raise InsufficientResources(
            f"the temporary folder has no room for a program's {MAX_FOLDER_BYTES // 2**20} MiB of files"
        )
    done, started = threading.Event(), []
    stack_bytes = threading.stack_size(_PROBE_STACK_BYTES)
    try:
        for _ in range(MAX_THREADS):
            thread = threading.Thread(target=done.wait)
            thread.start()
            started.append(thread)
    except RuntimeError:
        available = f"{len(started)} of a program's {MAX_THREADS} threads"
        raise InsufficientResources(f"the limit on processes leaves room for {available}") from None
    finally:
        threading.stack_size(stack_bytes)
        done.set()
        for thread in started:
            thread.join()


def _disk_mark() -> bytes:
    """Return the value that `mark_disk_shortage` last wrote. If two reads differ, the disk ran short between them.

    The kernel keeps no count of the writes that it refused.
    """
    fcntl.lockf(_LOCKS, fcntl.LOCK_SH, 1, _DISK)
    mark = os.pread(_LOCKS, _MARK_BYTES, 0)
    fcntl.lockf(_LOCKS, fcntl.LOCK_UN, 1, _DISK)
    return mark


def _has_space(disk: os.statvfs_result, size: int, files: int) -> bool:
    """Return True if the disk has `size` bytes and `files` inodes free."""
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail  # root may use the reserved blocks
    # A total of 0 means that the file system has no such limit.
    return (not disk.f_blocks or blocks * disk.f_frsize >= size) and (not disk.f_files or disk.f_favail >= files)


@functools.cache
def _fork_counters() -> list[Path]:
    """Return the `pids.events` files, which count refused forks, of this process's cgroup and its ancestors."""
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in ("", "pids"):
            group = Path(path.lstrip("/"))
            found += [Path("/sys/fs/cgroup", controller, each, "pids.events") for each in (group, *group.parents)]
    return [counter for counter in found if os.access(counter, os.R_OK)]
