"""The time that all the runs for one item may take."""

import contextlib
import math
import time
from pathlib import Path

from reward_server.errors import ServiceFault
from reward_server.linux import seconds_queued, task_state

CLOCK_FACTOR = 1.5  # the wall clock also runs during repeats, and waits for a turn or a core


class Budget:
    """An item's two limits: `seconds` of its own, which decide its verdict, and a wall clock, which never does.

    Its own time is that of the runs that stand, and the worker's CPU time, which a huge output can drive up.
    """

    def __init__(self, seconds: float = math.inf, deadline: float | None = None) -> None:
        self.deadline = time.monotonic() + CLOCK_FACTOR * seconds if deadline is None else deadline
        self.left = seconds
        self.causes_shortages = False  # one occurred while its program ran alone

    @property
    def left(self) -> float:
        return self._cpu_limit - time.thread_time()

    @left.setter
    def left(self, seconds: float) -> None:
        self._cpu_limit = time.thread_time() + seconds

    def is_spent(self, running: float = 0.0) -> bool:
        """True if the program's own time has run out, counting the seconds of a run still `running`."""
        return running > self.left

    def can_waste(self, seconds: float) -> bool:
        """True if, after `seconds` that are not charged, the clock still has room for all of the program's own time."""
        return time.monotonic() + seconds + self.left <= self.deadline

    def check_clock(self) -> None:
        """Raises ServiceFault if the clock has run out before the program's own time."""
        if time.monotonic() > self.deadline and (left := self.left) >= 0:
            raise ServiceFault(f"the machine is too busy: the clock ran out while the program had {left:.1f} s left")


class RunTime:
    """The wall-clock time of a run's processes, less their waits for a core. Read it often: threads come and go."""

    def __init__(self, *pids: int) -> None:
        self._started = time.monotonic()
        self._queued = dict.fromkeys(pids, 0.0)

    def read(self) -> float:
        elapsed, computed = time.monotonic() - self._started, 0.0
        for pid in self._queued:
            computed += task_state(f"/proc/{pid}").cpu_seconds
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):  # it has just ended
                    self._queued[pid] = max(self._queued[pid], seconds_queued(thread))
        return max(elapsed - sum(self._queued.values()), computed)
