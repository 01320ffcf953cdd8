"""Tunes glibc's allocator for training on a CPU, where it holds every tensor."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
LONG_SAMPLE_TOKENS = 8192


def settle_heap() -> None:
    """Returns what loading left behind, and keeps freed memory from then on.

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
    """Keeps large tensors out of the heap, which they would fragment.

    A long sample's activations all count as large: they need the memory, and faults cost little beside its attention.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**20 if longest_sample > LONG_SAMPLE_TOKENS else 2**25)
