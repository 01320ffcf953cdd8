"""The limits on one sandboxed program's time, threads and files, and how its use of them is measured."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from reward_server.errors import ServiceFault
from reward_server.linux import seconds_queued, task_state

# An item's wall-clock limit, as a multiple of its own time. The rest is for retries and waits for a lock or a core.
CLOCK_FACTOR = 1.5
MAX_THREADS = 64
MAX_FILES = 256
MAX_FILE_BYTES = 16 * 2**20
MAX_FOLDER_BYTES = 64 * 2**20


class Budget:
    """The time that all the sandbox runs for one item may take together.

    There are two limits. The program has `seconds` of its own, and times out when they are spent. They cover its runs,
    except attempts that were retried, and the worker's CPU time, which a huge output can drive up. The wall-clock
    `deadline` is later. Passing it means that the machine is too busy, which is an error and never a score.
    """

    def __init__(self, seconds: float = math.inf, deadline: float | None = None) -> None:
        self.deadline = time.monotonic() + CLOCK_FACTOR * seconds if deadline is None else deadline
        self.left = seconds
        self.causes_shortages = False  # set if a shortage occurred while this item's program ran alone

    @property
    def left(self) -> float:
        """Return the seconds that remain of the program's own time."""
        return self._cpu_limit - time.thread_time()

    @left.setter
    def left(self, seconds: float) -> None:
        self._cpu_limit = time.thread_time() + seconds

    def is_spent(self, running: float = 0.0) -> bool:
        """Return True if the program's own time has run out, counting `running` seconds that are not yet charged."""
        return running > self.left

    def allows_delay(self, seconds: float) -> bool:
        """Return True if the program could still use all its own time by the deadline after a delay of `seconds`."""
        return time.monotonic() + seconds + self.left <= self.deadline

    def check_deadline(self) -> None:
        """Raise ServiceFault if the wall-clock deadline has passed while the program still has time of its own."""
        if time.monotonic() > self.deadline and (left := self.left) >= 0:
            raise ServiceFault(f"the machine is too busy: the clock ran out while the program had {left:.1f} s left")


class RunTimer:
    """A timer of some processes' wall-clock time, minus their waits for a CPU core."""

    def __init__(self, *pids: int) -> None:
        self._started = time.monotonic()
        self._queued = dict.fromkeys(pids, 0.0)

    def read(self) -> float:
        """Return the wall-clock seconds so far minus waits for a core, or the processes' CPU time if that is more.

        Call it often, as an ended thread's waits are lost.
        """
        elapsed, cpu_seconds = time.monotonic() - self._started, 0.0
        for pid in self._queued:
            cpu_seconds += task_state(f"/proc/{pid}").cpu_seconds
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):  # it has just ended
                    self._queued[pid] = max(self._queued[pid], seconds_queued(thread))
        return max(elapsed - sum(self._queued.values()), cpu_seconds)


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """Create a program's working folder under `root`, and delete it with its contents on exit."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        try:
            yield Path(folder)
        finally:
            _flatten(Path(folder))


def is_overfull(folder: Path, pid: int) -> bool:
    """Return True if the program `pid` has too many files or bytes in `folder`.

    Files that it has deleted but keeps open or memory-mapped count too.
    """
    files, folders = set[Path](), [folder]
    while folders and len(files) <= MAX_FILES:
        try:
            inside = [*folders.pop().iterdir()]
            folders += filter(Path.is_dir, inside)
        except (FileNotFoundError, NotADirectoryError):  # it has just been moved
            continue
        except OSError:  # made unreadable, or too deep, so it could hide anything
            return True
        files.update(inside)
    sizes = _deleted_files(folder, pid)
    for file in files:
        with contextlib.suppress(OSError):
            found = file.stat()
            sizes[found.st_ino] = found.st_size
    return len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_FOLDER_BYTES


def _deleted_files(folder: Path, pid: int) -> dict[int, int]:
    """Return the sizes, by inode, of the deleted files that a process still keeps on the disk."""
    sizes, disk = {}, folder.stat().st_dev
    with contextlib.suppress(OSError, ValueError):  # it has just ended
        *_, thread = Path(f"/proc/{pid}/task").iterdir()  # the main thread shows nothing if it has exited first
        mapped = _deleted_and_mapped(folder, thread)
        for descriptor in (thread / "fd").iterdir():
            with contextlib.suppress(OSError):
                found = descriptor.stat()
                if found.st_nlink == 0 and found.st_dev == disk:
                    sizes[found.st_ino] = found.st_size
        # Only root can learn the size of a file that is mapped but not open, so it counts as the largest allowed.
        # The maps are read again, as Python's `mmap` keeps its file open and may have just been closed.
        if hidden := mapped - sizes.keys():
            sizes |= dict.fromkeys(hidden & _deleted_and_mapped(folder, thread), MAX_FILE_BYTES)
    return sizes


def _deleted_and_mapped(folder: Path, thread: Path) -> set[int]:
    """Return the inodes of the deleted files under `folder` that a thread (its folder in /proc) has memory-mapped."""
    maps, prefix = (thread / "maps").read_bytes().split(b"\n"), os.fsencode(folder)
    return {int(line.split()[4]) for line in maps if line.endswith(b" (deleted)") and prefix in line}


def _flatten(root: Path) -> None:
    """Move every nested folder directly under `root`, as `shutil` cannot delete a tree deeper than Python's stack."""
    folders = [root]
    while folders:
        for entry in [*filter(Path.is_dir, folders.pop().iterdir())]:
            entry.chmod(0o700)
            folders.append(entry.rename(root / os.urandom(8).hex()))
