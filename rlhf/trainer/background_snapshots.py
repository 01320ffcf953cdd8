"""Snapshots that each rank copies to host memory, and then writes on a thread while training goes on.

The threads make no collective. Each reports its outcome through the key-value store of `torch.distributed`, so that
rank 0 learns of it in the middle of a step, and even if the disk is full.
"""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.runtime.errors import first_line
from rlhf.runtime.host_memory import bytes_below_peak, free_host_bytes
from rlhf.runtime.topology import Topology
from rlhf.trainer.engine import ShardedModel
from rlhf.trainer.snapshot import own_file_sizes, own_files, write_file

MAX_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for what grows meanwhile: rollouts, servers, and state that is offloaded


class BackgroundSnapshots:
    """One rank's writer of the snapshots of `models`, whose keys name their folders in a checkpoint."""

    def __init__(self, topology: Topology, models: dict[str, ShardedModel]) -> None:
        self._topology, self._models = topology, models
        self._store = topology.host_group.get_group_store()
        self._thread, self._closed = ThreadPoolExecutor(1, "snapshot"), threading.Event()
        self._reserved: dict[str, Future[NDArray[np.float32]]] = {}  # a block of memory for each file

    def fits_in_memory(self) -> bool:
        """Return whether this machine has enough free memory for each of its ranks to make a copy like this rank's."""
        free = free_host_bytes() / self._topology.local_size
        if self._topology.device.type == "cpu":  # the next step needs its activations and gradients again
            free -= bytes_below_peak()
        return sum(self._file_sizes().values()) * torch.float32.itemsize <= MAX_SHARE_OF_FREE_MEMORY * free

    def reserve(self) -> None:
        """Allocate and fill the memory for the next copy on the thread, which takes the page faults out of `start`.

        On a virtual machine, the faults can take ten times as long as the copy.
        """
        sizes = self._file_sizes()
        self._reserved = {path: self._thread.submit(np.ones, size, np.float32) for path, size in sizes.items()}

    def start(self, checkpoint: Path, write_id: str) -> None:
        """Copy this rank's files to host memory, and start writing them into the folder `checkpoint`.

        Every rank must call it with the same `write_id`, which must be new. The models may change once it returns.
        """
        reserved, self._reserved, copies = self._reserved, {}, {}
        for name, model in self._models.items():
            for file, tensors in own_files(model):
                block = reserved.pop(f"{name}/{file}", None)
                copies[f"{name}/{file}"] = _copy_to_host(tensors, block.result() if block else None)
        self._thread.submit(self._write_and_report, copies, checkpoint, write_id)

    def collect(self, write_id: str) -> dict[str, str] | None:
        """Return the checksums of all ranks' files by path, or None while any rank is still writing.

        Raises OSError if a rank's write failed. Any thread may call it, until it has returned checksums or raised.
        """
        keys = [f"{write_id}/{rank}" for rank in range(self._topology.world_size)]
        if not self._store.check(keys):
            return None
        reports = [json.loads(self._store.get(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        checksums: dict[str, str] = {}
        for report in reports:
            if "error" in report:
                raise OSError(report["error"])
            checksums |= report["checksums"]
        return checksums

    def close(self) -> None:
        """Wait for the file that is being written, and drop any others."""
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)
        self._reserved = {}

    def _file_sizes(self) -> dict[str, int]:
        """Return the number of elements in each of this rank's files, by its path in a checkpoint."""
        return {
            f"{name}/{file}": size
            for name, model in self._models.items()
            for file, size in own_file_sizes(model).items()
        }

    def _write_and_report(self, copies: dict[str, dict[str, Tensor]], checkpoint: Path, write_id: str) -> None:
        checksums: dict[str, str] = {}
        try:
            for name in list(copies):
                if self._closed.is_set():
                    return
                checksums[name] = write_file(copies.pop(name), checkpoint / name)  # frees the file's copy
            report = json.dumps({"checksums": checksums})
        except Exception as error:
            report = json.dumps({"error": getattr(error, "strerror", None) or first_line(error)})
        self._store.set(f"{write_id}/{self._topology.rank}", report)


def _copy_to_host(tensors: dict[str, Tensor], block: NDArray[np.float32] | None) -> dict[str, Tensor]:
    """Copy float32 tensors into `block`, or into new host memory if there is no block of their size."""
    sizes = [tensor.numel() for tensor in tensors.values()]
    if block is None or len(block) != sum(sizes):  # AdamW's moments appear with its first update
        block = np.empty(sum(sizes), np.float32)  # NumPy asks the kernel for huge pages, and PyTorch does not
    parts = torch.from_numpy(block).split(sizes)
    return {
        key: part.view(tensor.shape).copy_(tensor.detach())
        for (key, tensor), part in zip(tensors.items(), parts, strict=True)
    }
