"""A vLLM server's GPU memory: its share of a GPU, the cost of streaming weights to it, and the flags that size it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rlhf.runtime.errors import InputError

OWN_GPU_UTILIZATION = 0.9  # on a GPU that the trainer does not use; NCCL and the weight buckets need the rest
# A shared GPU's headroom is the larger of these. It covers vLLM's CUDA context, and what the trainer's process gains
# after the server has sized its cache: kernels, workspaces and NCCL's buffers.
HEADROOM_BYTES, HEADROOM_SHARE = 3 * 2**29, 0.15
AWAKE_HEADROOM_BYTES = 2**32  # kept free for a server that never sleeps: its copy of a bucket, and its workspace
BUCKET_BYTES = 256 * 2**20  # weights are streamed in buckets of about this size
BUCKET_COPIES = 3  # gathered by the trainer, packed for CUDA IPC, and copied out by the server

UTILIZATION, MAX_MODEL_LEN = "--gpu-memory-utilization", "--max-model-len"
CACHE_BYTES, SLEEP_MODE = "--kv-cache-memory-bytes", "--enable-sleep-mode"
UNREAD_SIZE_FLAGS = ("--config", "--device-memory-utilization", "--num-gpu-blocks-override")  # these may size it too
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as vLLM reads them


@dataclass(frozen=True)
class Sharing:
    """A plan for shared GPUs: whether vLLM sleeps during training, and the trainer offloads during generation."""

    vllm_sleeps: bool
    trainer_offloads: bool
    server_bytes: float | None = None  # a server's weights, workspace and cache on each GPU; None for all that is free

    def describe(self) -> str:
        if self.trainer_offloads:
            return "vLLM sleeps while the trainer works, and the trainer moves to host memory while vLLM generates."
        if self.vllm_sleeps:
            return "vLLM sleeps while the trainer works, and the trainer stays on the GPU."
        return "The trainer and vLLM fit on the GPU together, so neither moves."


BOTH_MOVE = Sharing(vllm_sleeps=True, trainer_offloads=True)


class GpuMemory(NamedTuple):
    """A GPU's free and total memory in bytes."""

    free: int
    total: int


def measure(device: torch.device) -> GpuMemory | None:
    """Return the device's memory in bytes, counting every process on it. None on a CPU."""
    return GpuMemory(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else None


def shared_utilization(memory: GpuMemory) -> float:
    """Return the `--gpu-memory-utilization` for vLLM on a shared GPU: the free share less headroom, at least 0.01.

    Measure `memory` while the trainer holds just what it keeps during generation. vLLM takes that share of the total.
    """
    headroom = max(HEADROOM_BYTES, HEADROOM_SHARE * memory.total)
    return max(round((memory.free - headroom) / memory.total, 2), 0.01)  # on a full GPU, vLLM says that it is full


def bytes_in_transit(model_bytes: int, largest_bytes: int, bucket_bytes: int = BUCKET_BYTES) -> int:
    """Return the GPU memory that the copies of one bucket take while weights are streamed to vLLM.

    A bucket can exceed `bucket_bytes` by its last tensor, whose size is at most `largest_bytes`.
    """
    return BUCKET_COPIES * min(bucket_bytes + largest_bytes, model_bytes)


def bytes_to_stream(tensor_bytes: Iterable[int], tensor_parallel: int, bucket_bytes: int) -> int:
    """Return the free bytes that a GPU needs while tensors of these sizes are streamed to vLLM.

    That is one tensor-parallel worker's share of them, plus the copies of one bucket of about `bucket_bytes`.
    """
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
    return _parse_size(MAX_MODEL_LEN, text or "", "a number of tokens, or -1")


def cache_bytes_flag(args: list[str]) -> int | None:
    """Return the `--kv-cache-memory-bytes` in vLLM's arguments, or None. Raise InputError if it is invalid."""
    text = extract_flag(args, CACHE_BYTES)[0]
    return None if text is None else _parse_size(CACHE_BYTES, text, "a number of bytes")


def has_flag(args: list[str], *flags: str) -> bool:
    """Return True if vLLM's arguments have any of `flags`."""
    return any(extract_flag(args, flag)[0] is not None for flag in flags)


def _parse_size(flag: str, text: str, expected: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise InputError(f"rollout.vllm.args: {flag}={text} should be {expected}.")
    return int(float(match[1]) * _SUFFIXES[match[2]])


def extract_flag(args: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Return the last value of `flag` in `args`, or None, and the arguments without any use of it.

    It reads `--flag=value` and `--flag value`, so a flag that has no value takes the next word as one.
    """
    value, rest, words = None, [], iter(args)
    for word in words:
        name, equals, text = word.partition("=")
        if name.replace("_", "-") == flag:
            value = text if equals else next(words, "")
        else:
            rest.append(word)
    return value, rest
