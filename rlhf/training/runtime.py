"""DeepSpeed, imported quietly and set up for this machine. Everything else imports it from here."""

import ctypes
import logging
import os
import platform
import warnings

import torch

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
logging.disable(logging.WARNING)  # it logs as it is imported
import deepspeed  # noqa: E402

logging.disable(logging.NOTSET)
deepspeed.utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")  # not ours to fix
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes at the first start

ON_GPU = os.environ["DS_ACCELERATOR"] == "cuda"

__all__ = ["ON_GPU", "deepspeed"]

if not ON_GPU and platform.libc_ver()[0] == "glibc":
    # Each step frees and allocates the same large tensors. Handing them back to the system costs a page fault
    # for every 4 kB on their next use, so they stay in the heap: M_TRIM_THRESHOLD and M_MMAP_MAX.
    ctypes.CDLL(None).mallopt(-1, -1)
    ctypes.CDLL(None).mallopt(-4, 0)
