"""Forks for `table.py`, watched from outside. A fork already has its parent's imports, and a peak memory of its own."""

import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import yaml

from rlhf import cli


def peak_gib(pid: int | str = "self") -> float:
    """Return the most resident memory that a live process has had."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 2**20


class Fork:
    """Calls a function in a forked process. If that fails, so does this process, and the cause is in their log."""

    def __init__(self, function: Callable, *arguments: object) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
        self._process.start()

    def wait_until(self, has_happened: Callable[[], bool], interval: float = 0.002) -> float:
        """Poll until something has happened, and return the `time.perf_counter()` at which it was seen."""
        while self._process.is_alive():
            if has_happened():
                return time.perf_counter()
            time.sleep(interval)
        self.finish()
        raise RuntimeError("the process ended before it could be measured")

    def peak_gib(self) -> float:
        return peak_gib(self._process.pid)

    def finish(self) -> None:
        self._process.join()
        if self._process.exitcode:
            sys.exit(self._process.exitcode)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def rlhf_command(*arguments: object) -> None:
    """Run an `rlhf` command in this process, and exit if it fails."""
    if status := cli.main(list(map(str, arguments))):
        sys.exit(status)


def write_recipe(recipe: dict) -> str:
    path = Path(recipe["output_dir"]).with_suffix(".yaml")
    path.write_text(yaml.safe_dump(recipe))
    return str(path)


def has_logged(recipe: dict, steps: int) -> Callable[[], bool]:
    """Return a test of whether the recipe's run has logged this many steps."""
    path = Path(recipe["output_dir"], "metrics.jsonl")
    return lambda: path.exists() and path.read_bytes().count(b"\n") >= steps


def split_cores() -> tuple[list[int], list[int]]:
    """Return the trainer's cores and the vLLM server's: half each, as each would have GPUs of its own."""
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    return cores[half:], cores[:half] or cores
