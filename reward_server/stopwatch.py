"""Measures the time that processes use, so that time limits do not depend on the machine's load."""

import contextlib
import time
from pathlib import Path

from reward_server.linux import task_state

TICK_SECONDS = 0.05


class Stopwatch:
    """A timer of how long some processes compute or sleep. Time spent waiting for a CPU core does not count.

    It works by sampling /proc, so call `read` about every TICK_SECONDS.
    """

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._cpu: dict[int, float] = {}
        self._read_at: float | None = None
        self._seconds = 0.0
        self.threads = 0

    def read(self) -> float:
        """Return the seconds counted since the first call, and update `threads`, the processes' thread count."""
        now, computed = time.monotonic(), 0.0
        threads: list[Path] = []
        for pid in self._pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the process has just ended
                cpu = task_state(f"/proc/{pid}").cpu_seconds
                computed += cpu - self._cpu.get(pid, cpu)
                self._cpu[pid] = cpu
                threads += Path(f"/proc/{pid}/task").iterdir()
        if self._read_at is not None:
            if computed:
                self._seconds += computed
            elif not any(map(_is_runnable, threads)):
                self._seconds += min(now - self._read_at, 2 * TICK_SECONDS)  # capped: they may not have slept all along
        self._read_at, self.threads = now, len(threads)
        return self._seconds


def _is_runnable(thread: Path) -> bool:
    try:
        return task_state(thread).is_runnable
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return False
