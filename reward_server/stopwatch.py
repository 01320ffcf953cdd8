"""Time limits that do not depend on the machine's load."""

import contextlib
import os
import time
from pathlib import Path

TICK_SECONDS = 0.05
_CLOCK_TICKS = os.sysconf("SC_CLK_TCK")


class Stopwatch:
    """Charges processes for the time that they compute or sleep, but not for the time that they wait for a core.

    It samples, so call `read` about every TICK_SECONDS. Counting starts at the first call.
    """

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._cpu: dict[int, float] = {}
        self._read_at: float | None = None
        self._charged = 0.0
        self.threads = 0

    def read(self) -> float:
        now, computed, states = time.monotonic(), 0.0, []
        for pid in self._pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the process or a thread has just ended
                cpu = sum(map(int, _stat(Path(f"/proc/{pid}"))[11:13])) / _CLOCK_TICKS
                computed += cpu - self._cpu.get(pid, cpu)
                self._cpu[pid] = cpu
                states += [_stat(task)[0] for task in Path(f"/proc/{pid}/task").iterdir()]
        if self._read_at is not None:
            # A late sample says little about the time before it.
            slept = 0.0 if b"R" in states else min(now - self._read_at, 2 * TICK_SECONDS)
            self._charged += computed or slept
        self._read_at, self.threads = now, len(states)
        return self._charged


def _stat(folder: Path) -> list[bytes]:
    """The fields of proc_pid_stat(5) that follow the command's name."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
