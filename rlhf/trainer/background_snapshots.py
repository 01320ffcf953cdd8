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
from rlhf.runtime.network import local_ranks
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
        self._sizes: dict[str, int] = {}  # of this rank's files, in elements, by their paths in a checkpoint
        self._reserved: dict[str, Future[NDArray[np.float32]]] = {}  # a block of memory for each file

    def fits_in_memory(self) -> bool:
        """Return whether this machine has enough free memory for each of its ranks to make a copy like this rank's."""
        if (sizes := self._file_sizes()) != self._sizes:  # AdamW's moments appear with a model's first update
            self._sizes, self._reserved = sizes, {}
        if self._reserved or not sizes:
            return True
        # If the launcher does not say how many ranks share this machine, all of them may.
        free = free_host_bytes() / (self._topology.local_size if local_ranks() else self._topology.world_size)
        if self._topology.device.type == "cpu":  # the next step needs its activations and gradients again
            free -= bytes_below_peak()
        return sum(sizes.values()) * torch.float32.itemsize <= MAX_SHARE_OF_FREE_MEMORY * free

    def reserve(self) -> None:
        """Allocate and fill the memory for the next copy on the thread, which takes the page faults out of `start`.

        On a virtual machine, the faults can take ten times as long as the copy. Call `fits_in_memory` first.
        """
        for path, size in self._sizes.items():
            if path not in self._reserved:  # NumPy asks the kernel for huge pages, and PyTorch does not
                self._reserved[path] = self._thread.submit(np.ones, size, np.float32)

    def start(self, checkpoint: Path, write_id: str) -> None:
        """Copy this rank's files to host memory, and start writing them into the folder `checkpoint`.

        Every rank must call it after `reserve`, with the same new `write_id`. The models may change once it returns.
        """
        reserved, self._reserved, copies = self._reserved, {}, {}
        for name, model in self._models.items():
            for file, tensors in own_files(model):
                copies[f"{name}/{file}"] = _copy_to_host(tensors, reserved.pop(f"{name}/{file}").result())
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
        except BaseException as error:  # also a panic in safetensors, or rank 0 would wait for good
            report = json.dumps({"error": getattr(error, "strerror", None) or first_line(error)})
        self._store.set(f"{write_id}/{self._topology.rank}", report)


def _copy_to_host(tensors: dict[str, Tensor], block: NDArray[np.float32]) -> dict[str, Tensor]:
    """Copy float32 tensors into `block`, which has as many elements as all of them, and return views of it."""
    parts = torch.from_numpy(block).split([tensor.numel() for tensor in tensors.values()])
    return {
        key: part.view(tensor.shape).copy_(tensor.detach())
        for (key, tensor), part in zip(tensors.items(), parts, strict=True)
    }
