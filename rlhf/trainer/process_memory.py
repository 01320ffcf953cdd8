"""The process's own memory: freeing it after a job, and tuning the garbage collector and glibc's allocator."""

import ctypes
import gc
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from rlhf.runtime.ranks import Ranks

_PACKAGES_WITH_TENSORS = ("rlhf", "torch", "deepspeed", "transformers", "peft")
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
LONG_SAMPLE_TOKENS = 8192


def free_memory_at_exit(ranks: Ranks) -> None:
    """Arrange to free a job's memory when it ends, including the tensors that an error's traceback holds.

    Call it before any model is loaded, so that the memory is freed after the models close.
    """

    def clear_tracebacks(kind: object, error: BaseException | None, traceback: object) -> None:
        while error and error is not earlier_error:
            clear_frames(error)
            error = error.__context__

    earlier_error = sys.exception()
    ranks.at_exit(_free_memory)
    ranks.cleanup.push(clear_tracebacks)


@contextmanager
def collecting_garbage_rarely() -> Iterator[None]:
    """Within the block, collect garbage less often and skip all objects that already exist.

    A scan of the libraries' million objects would stall a step for a second.
    """
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # otherwise the caller's program has frozen them, and will unfreeze them
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(20_000)  # at 700, thousands of episodes under way are scanned again and again
        yield


def clear_frames(error: BaseException) -> None:
    """Clear the local variables of the error's finished frames in rlhf and its ML libraries, to free their tensors.

    The user's own frames keep their variables, for a debugger.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES_WITH_TENSORS:
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def _free_memory() -> None:
    gc.collect()  # an engine is full of reference cycles
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # the pinned memory of offloading
    trim_heap()


def keep_freed_heap() -> None:
    """Give the system the memory that loading left free, and make glibc keep what is freed from then on.

    Each step frees and allocates the same activations, and fresh pages would cost a fault each.
    """
    trim_heap()
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)  # never
        _GLIBC.mallopt(_M_MXFAST, 0)  # small freed blocks that are not merged would fragment the heap
    limit_heap_blocks(0)


def trim_heap() -> None:
    """Give the heap's free memory back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def limit_heap_blocks(longest_sample: int) -> None:
    """Set glibc's mmap threshold: 1 MiB if `longest_sample`, in tokens, exceeds `LONG_SAMPLE_TOKENS`, else 32 MiB.

    A long sample's activations all count as large: they need the memory, and faults cost little beside its attention.
    Blocks above the threshold are mapped apart from the heap, which they would fragment.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**20 if longest_sample > LONG_SAMPLE_TOKENS else 2**25)
