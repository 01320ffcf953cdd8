"""Spreads a part's work over processes. One process compiles one kernel at a time, and that is most of a GPU's wait."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

from rlhf.doctor.worker import end_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_PROCESSES = 5
PROCESS_BYTES = 8 * 2**30  # on the GPU: a CUDA context, and the float64 oracle of the longest case


def process_count(device: torch.device) -> int:
    """Count the processes that this rank has cores and GPU memory for. A CPU compiles nothing, and gets one."""
    if device.type != "cuda":
        return 1
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_SIZE", "1"))
    return max(1, min(MOST_PROCESSES, cores // 2, torch.cuda.mem_get_info(device)[0] // PROCESS_BYTES))


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item], processes: int) -> list[Result]:
    """Map `function` over `items` in that many new processes, or in this one if that is 1."""
    if processes == 1:
        return [function(item) for item in items]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _prepare_process) as pool:
        return list(pool.map(function, items))


def _prepare_process() -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of compilers of its own
