"""How a GPU's memory is divided between a vLLM server and the trainer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

OWN_GPU_UTILIZATION = 0.9  # NCCL and the buckets of weights need the rest
# A shared GPU's headroom is the larger of these. It takes vLLM's CUDA context, and what the trainer's process gains
# after the server has sized its cache: kernels, workspaces and NCCL's buffers.
HEADROOM_BYTES, HEADROOM_SHARE = 3 * 2**29, 0.15
BUCKET_COPIES = 3  # gathered by the trainer, packed for CUDA IPC, and copied out by the server


class GpuMemory(NamedTuple):
    free: int
    total: int


def measure(device: torch.device) -> GpuMemory | None:
    """Return the device's memory in bytes, counting every process on it. None on a CPU."""
    return GpuMemory(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else None


def shared_utilization(memory: GpuMemory) -> float:
    """Return a server's `--gpu-memory-utilization` on a GPU that has `memory` while the trainer is offloaded.

    vLLM takes that share of the total, whatever other processes hold.
    """
    headroom = max(HEADROOM_BYTES, HEADROOM_SHARE * memory.total)
    return max(round((memory.free - headroom) / memory.total, 2), 0.01)  # on a full GPU, vLLM says that it is full


def bytes_to_stream(tensor_bytes: Iterable[int], tensor_parallel: int, bucket_bytes: int) -> int:
    """Return the free memory that a shared GPU needs to take a stream: a worker's weights, and a bucket in transit."""
    sizes = list(tensor_bytes)
    largest_bucket = min(bucket_bytes + max(sizes), sum(sizes))
    return sum(sizes) // tensor_parallel + BUCKET_COPIES * largest_bucket
