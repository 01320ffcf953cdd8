"""Timing of the phases of a training step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """A stopwatch for one step. `with clock("train"):` adds the block's duration to that phase."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = dict.fromkeys(("sync", "generate", "reward", "train", "log"), 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[phase] += time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        """Return the `time/...` metrics: seconds in each phase, and in the whole step so far."""
        phases = {f"time/{phase}": seconds for phase, seconds in self._seconds.items()}
        return {"time/step": time.perf_counter() - self._started, **phases}
