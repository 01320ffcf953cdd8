"""Tunes glibc's allocator for training on a CPU, where it holds every tensor."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


def settle_heap() -> None:
    """Returns what loading left behind, and keeps freed memory from then on.

    Each step frees and allocates the same activations, and fresh pages would cost a fault each.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the few larger tensors would only fragment the heap
    libc.mallopt(_M_MXFAST, 0)  # so would small freed blocks that are not merged with their neighbours
