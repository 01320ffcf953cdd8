"""A vLLM server's GPU memory: its share of a GPU, the cost of streaming weights to it, and the flags that size it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from rlhf.runtime.errors import InputError

OWN_GPU_UTILIZATION = 0.9  # on a GPU that the trainer does not use; NCCL and the weight buckets need the rest
# A shared GPU's headroom is the larger of these. It covers vLLM's CUDA context, and what the trainer's process gains
# after the server has sized its cache: kernels, workspaces and NCCL's buffers.
HEADROOM_BYTES, HEADROOM_SHARE = 3 * 2**29, 0.15
BUCKET_BYTES = 256 * 2**20  # weights are streamed in buckets of about this size
BUCKET_COPIES = 3  # gathered by the trainer, packed for CUDA IPC, and copied out by the server

UTILIZATION, MAX_MODEL_LEN = "--gpu-memory-utilization", "--max-model-len"
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as vLLM reads them


class GpuMemory(NamedTuple):
    """A GPU's free and total memory in bytes."""

    free: int
    total: int


def measure(device: torch.device) -> GpuMemory | None:
    """Return the device's memory in bytes, counting every process on it. None on a CPU."""
    return GpuMemory(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else None


def shared_utilization(memory: GpuMemory) -> float:
    """Return the `--gpu-memory-utilization` for a vLLM server that shares its GPU with the trainer.

    `memory` is measured while the trainer is offloaded. vLLM takes that share of the total, whatever other processes
    hold.
    """
    headroom = max(HEADROOM_BYTES, HEADROOM_SHARE * memory.total)
    return max(round((memory.free - headroom) / memory.total, 2), 0.01)  # on a full GPU, vLLM says that it is full


def bytes_in_transit(model_bytes: int, largest_bytes: int, bucket_bytes: int = BUCKET_BYTES) -> int:
    """Return the GPU memory that the copies of one bucket take while weights are streamed to vLLM.

    A bucket can exceed `bucket_bytes` by its last tensor, whose size is at most `largest_bytes`.
    """
    return BUCKET_COPIES * min(bucket_bytes + largest_bytes, model_bytes)


def bytes_to_stream(tensor_bytes: Iterable[int], tensor_parallel: int, bucket_bytes: int) -> int:
    """Return the free GPU memory needed to stream tensors of these sizes: a vLLM worker's share, plus one bucket."""
    sizes = list(tensor_bytes)
    return sum(sizes) // tensor_parallel + bytes_in_transit(sum(sizes), max(sizes), bucket_bytes)


def utilization_flag(args: list[str]) -> float | None:
    """Return the `--gpu-memory-utilization` in vLLM's arguments, or None. Raise InputError if it is invalid."""
    if (text := extract_flag(args, UTILIZATION)[0]) is None:
        return None
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not 0 < float(text) <= 1:
        raise InputError(f"rollout.vllm.args: {UTILIZATION}={text} should be above 0 and at most 1.")
    return float(text)


def max_model_len_flag(args: list[str]) -> int | None:
    """Return the `--max-model-len` in vLLM's arguments, in tokens, or None if it is absent or left to vLLM."""
    if (text := extract_flag(args, MAX_MODEL_LEN)[0]) in (None, "-1", "auto"):
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM]?)", text or "")):
        raise InputError(f"rollout.vllm.args: {MAX_MODEL_LEN}={text} should be a number of tokens, or -1.")
    return int(float(match[1]) * _SUFFIXES[match[2]])


def extract_flag(args: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Return the flag's last value, and the arguments without it."""
    value, rest, words = None, [], iter(args)
    for word in words:
        name, equals, text = word.partition("=")
        if name.replace("_", "-") == flag:
            value = text if equals else next(words, "")
        else:
            rest.append(word)
    return value, rest
