"""The trainer's end of a weight stream to vLLM: a gloo or NCCL broadcast, or a CUDA IPC buffer.

For a broadcast each server has a group of its own, in which the trainer is rank 0, so that its death breaks no other's
stream. NCCL refuses two processes on one GPU, so servers on the trainer's GPUs get vLLM's packed IPC format.
"""

import base64
import ctypes
import os
import pickle
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import httpx
import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rlhf.runtime.network import address_toward

ALIGNMENT = 16  # bytes, of each tensor in an IPC buffer
IPC_INIT_INFO = {"packed": True}  # for /init_weight_transfer_engine
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads only the first that is set


class Channel(Protocol):
    """A broadcast group with one server's workers. `join` and `send` block until the server does its part.

    `send` takes contiguous tensors.
    """

    init_info: dict[str, Any]  # for /init_weight_transfer_engine

    def join(self) -> None: ...

    def send(self, tensors: Sequence[Tensor]) -> None: ...

    def close(self) -> None: ...


class GlooChannel:
    """Broadcasts weights over gloo, to a server on a CPU. Its other end is plugin/rlhf_gloo.py."""

    def __init__(self, url: str, workers: int, timeout: float) -> None:
        self._address = address_toward(httpx.URL(url).host, socket.AF_INET)
        listener = socket.create_server((self._address, 0))
        port = listener.getsockname()[1]
        self._size, self._timeout = 1 + workers, timedelta(seconds=timeout)
        self._store = dist.TCPStore(
            self._address, port, is_master=True, timeout=self._timeout, master_listen_fd=listener.detach()
        )
        self._group: Any = None
        self.init_info: dict[str, Any] = {
            "master_address": self._address,
            "master_port": port,
            "world_size": self._size,
            "timeout": timeout,
        }

    def join(self) -> None:
        gloo: Any = dist.ProcessGroupGloo  # its stubs lack the options
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._address)]
        options._timeout = self._timeout
        self._group = gloo(self._store, 0, self._size, options)

    def send(self, tensors: Sequence[Tensor]) -> None:
        group = self._group  # held here, because its destructor would make `close` wait for a stuck broadcast
        for tensor in tensors:
            group.broadcast(tensor.cpu(), 0).wait()

    def close(self) -> None:
        self._group = None


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclChannel:
    """Broadcasts weights over NCCL's C API, since torch.distributed can neither join nor abort vLLM's communicator."""

    _DTYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # noqa: RUF012
    _SUM = 0

    def __init__(self, workers: int, device: torch.device) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._size, self._device = 1 + workers, device
        self._stream = torch.cuda.Stream(device)
        self._id, self._communicator = _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.init_info: dict[str, Any] = {
            "nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode(),
            "rank_offset": 1,
            "world_size": self._size,
            "packed": False,
        }

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function}: {self._library.ncclGetErrorString(status).decode()}")

    def _in_place(self, collective: str, tensor: Tensor, root_or_operation: int) -> None:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        dtype, stream = self._DTYPES[tensor.dtype], ctypes.c_void_p(self._stream.cuda_stream)
        self._call(collective, data, data, count, dtype, root_or_operation, self._communicator, stream)

    def join(self) -> None:
        torch.cuda.set_device(self._device)  # a new thread starts on GPU 0
        with torch.cuda.stream(self._stream):
            communicator = ctypes.c_void_p()  # NCCL fills it in early, and `close` must not see it half made
            self._call("ncclCommInitRank", ctypes.byref(communicator), self._size, self._id, 0)
            self._communicator = communicator
            warm_up = torch.zeros(1, dtype=torch.float32, device=self._device)  # each worker starts with this
            self._in_place("ncclAllReduce", warm_up, self._SUM)
            self._stream.synchronize()

    def send(self, tensors: Sequence[Tensor]) -> None:
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            staged = [tensor.to(self._device) for tensor in tensors]
            for tensor in staged:
                self._in_place("ncclBroadcast", tensor, 0)
            self._stream.synchronize()

    def close(self) -> None:
        """Abort the communicator, and with it any broadcast that waits for a dead server and blocks the GPU."""
        communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            with torch.cuda.device(self._device):
                self._library.ncclCommAbort(communicator)


def _allocator_settings() -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):  # not in torch 2.11
        return torch._C._accelerator_getAllocatorSettings()
    return next((os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ), "")


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Turn off CUDA's expandable segments in the block. Sharing one needs pidfd_getfd, which containers forbid."""
    settings = _allocator_settings()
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


def _aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def pack_for_ipc(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Copy the tensors in order into one new byte buffer that CUDA IPC can share, each padded to `ALIGNMENT` bytes."""
    sizes = [_aligned_bytes(tensor) for tensor in tensors]
    with _without_expandable_segments():
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    for tensor, slot in zip(tensors, buffer.split(sizes), strict=True):
        slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return buffer


@dataclass(frozen=True)
class IpcHandle:
    """Lets one worker open a buffer. torch frees the buffer only once that worker has opened and closed it."""

    gpu_uuid: str
    rebuild_arguments: tuple[Any, ...]


def ipc_handle(buffer: Tensor) -> IpcHandle:
    """Return a handle to a CUDA buffer, once all writes to it have finished."""
    torch.cuda.synchronize(buffer.device)  # the worker reads outside this process's streams
    return IpcHandle(str(torch.cuda.get_device_properties(buffer.device).uuid), reduce_tensor(buffer)[1])


def ipc_update_fields(tensors: Sequence[Tensor], handles: Sequence[IpcHandle]) -> dict[str, Any]:
    """Return the extra fields of /update_weights for an IPC buffer: its pickled handles by GPU, and its size.

    The server copies the buffer before it answers.
    """
    by_gpu = {handle.gpu_uuid: handle.rebuild_arguments for handle in handles}
    return {
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(by_gpu)).decode(),
        "chunk_capacity": sum(map(_aligned_bytes, tensors)),
        "last": True,
    }
