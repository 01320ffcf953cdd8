"""Hands weights to servers on the trainer's own GPUs, where NCCL refuses to run: vLLM's packed CUDA IPC format."""

import base64
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

ALIGNMENT = 16  # bytes


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    sizes = [_padded(tensor) for tensor in tensors]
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
