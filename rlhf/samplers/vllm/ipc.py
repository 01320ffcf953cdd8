"""Hands weights to servers on the trainer's own GPUs, where NCCL refuses to run: vLLM's packed CUDA IPC format."""

import base64
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

ALIGNMENT = 16  # bytes
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads only the first that is set


def allocator_settings() -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):  # not in torch 2.11
        return torch._C._accelerator_getAllocatorSettings()
    return next((os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ), "")


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Another process opens an expandable segment with pidfd_getfd, which ordinary containers forbid."""
    settings = allocator_settings()
    # torch resets options that a new string leaves out, so the others are repeated.
    fixed, changes = re.subn(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if not changes:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    sizes = [_padded(tensor) for tensor in tensors]
    with fixed_segments():
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    for tensor, slot in zip(tensors, buffer.split(sizes), strict=True):
        slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return buffer


@dataclass(frozen=True)
class Handle:
    """Lets one worker open a buffer. torch frees the buffer only once that worker has opened and closed it."""

    gpu_uuid: str
    rebuild_arguments: tuple[Any, ...]


def share(buffer: Tensor) -> Handle:
    torch.cuda.synchronize(buffer.device)  # the worker reads outside this process's streams
    return Handle(str(torch.cuda.get_device_properties(buffer.device).uuid), reduce_tensor(buffer)[1])


def update_fields(tensors: Sequence[Tensor], handles: Sequence[Handle]) -> dict[str, Any]:
    """Each bucket is a whole transfer of one chunk. The server copies it out before it answers."""
    by_gpu = {handle.gpu_uuid: handle.rebuild_arguments for handle in handles}
    return {
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(by_gpu)).decode(),
        "chunk_capacity": sum(map(_padded, tensors)),
        "last": True,
    }
