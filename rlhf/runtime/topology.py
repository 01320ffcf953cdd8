"""The process groups of a job: how its ranks are arranged for data and sequence parallelism."""

import atexit
import functools
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf.runtime.accelerator import ON_GPU, deepspeed
from rlhf.runtime.errors import InputError
from rlhf.runtime.listening import prepare_to_listen
from rlhf.runtime.network import GLOO_INTERFACE, local_ranks, on_loopback

T = TypeVar("T")

# The command loop notices a rank that is dead or frozen, so this only has to outlast a slow start.
HOST_TIMEOUT = timedelta(hours=12)
# A hung GPU leaves its rank's heartbeat alive, and only this ends the run. Long waits belong on the host group.
NCCL_TIMEOUT = timedelta(minutes=30)
RANK_TIMEOUT_SECONDS = 300

_undo_at_disconnect = ExitStack()


@dataclass(frozen=True)
class Topology:
    """One rank's place in a job. There are `replicas` groups of `sequence_parallel` ranks that share a micro-batch."""

    rank: int
    world_size: int
    local_size: int  # the ranks on this machine
    sequence_parallel: int
    device: torch.device
    sequence_group: Any  # None without sequence parallelism
    host_group: Any  # gloo, so that a wait on it keeps no GPU busy

    @property
    def replicas(self) -> int:
        return self.world_size // self.sequence_parallel

    @property
    def shard(self) -> int:
        """This rank's index in its sequence-parallel group."""
        return self.rank % self.sequence_parallel

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Every rank must call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
            values[self.rank] = value
        return values


def gpu_memory(device: torch.device) -> float | None:
    """Return the bytes that this process may use on its GPU, or None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


def rank_timeout() -> int:
    """Return the seconds for which a rank may be silent before the job gives up on it."""
    word = os.environ.get("RLHF_RANK_TIMEOUT", "").strip() or str(RANK_TIMEOUT_SECONDS)
    if not word.isdecimal() or not 2 <= float(word) <= HOST_TIMEOUT.total_seconds():
        raise InputError(f"RLHF_RANK_TIMEOUT={word} is not a number of seconds from 2 to {HOST_TIMEOUT.seconds}.")
    return int(word)


def collective_timeout(backend: str) -> timedelta:
    return max(NCCL_TIMEOUT, timedelta(seconds=rank_timeout())) if backend == "nccl" else HOST_TIMEOUT


@contextmanager
def restoring_local_rank() -> Iterator[None]:
    """Unset LOCAL_RANK after the block if DeepSpeed's start set it, or transformers would assume a launcher."""
    was_set = "LOCAL_RANK" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("LOCAL_RANK", None)


def require_divisible(sequence_parallel: int, world_size: int | None = None) -> None:
    """Raise InputError unless the ranks can form sequence-parallel groups of this size."""
    if world_size is None:
        world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if world_size % sequence_parallel:
        raise InputError(
            f"train.sequence_parallel={sequence_parallel} does not divide the number of ranks, {world_size}. "
            f"Change it, or add --gpus {sequence_parallel}."
        )


@functools.cache
@on_loopback(GLOO_INTERFACE)
def connect(sequence_parallel: int) -> Topology:
    """Set up the process groups with the launcher's ranks, or alone, and return this rank's `Topology`.

    Every rank must call it. The result is cached until `disconnect`.
    """
    require_divisible(sequence_parallel)
    device, local_size = _start_deepspeed()
    sequence_group = None
    if sequence_parallel > 1:
        sequence_group, _ = dist.new_subgroups(sequence_parallel, timeout=collective_timeout(dist.get_backend()))
    host_group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    return Topology(rank, world_size, local_size, sequence_parallel, device, sequence_group, host_group)


def disconnect() -> None:
    """Destroy the process groups, so that this process can join a world of another size."""
    if dist.is_initialized():
        dist.destroy_process_group()
    deepspeed.utils.groups._release_process_group_references()
    deepspeed.comm.comm.cdb = None  # its backend remembers the old world's size
    # ZeRO-3 numbers parameters and modules for the whole process, and new ranks, which count from 0, must agree.
    deepspeed.zero.Init.param_id = 0
    [module_count] = (
        deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
    )
    module_count[0] = 0
    connect.cache_clear()
    _start_deepspeed.cache_clear()
    _undo_at_disconnect.close()


def abort_collectives() -> None:
    """Make NCCL's pending collectives fail, from any thread. Gloo's fail by themselves when a peer exits."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        dist.distributed_c10d._abort_process_group()


@functools.cache
def _start_deepspeed() -> tuple[torch.device, int]:
    """Start the default process group, and return this rank's device and the number of ranks on its machine."""
    os.environ.setdefault("LOCAL_RANK", "0")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    else:
        _assign_threads()
    backend = "nccl" if ON_GPU else "gloo"
    timeout = collective_timeout(backend)
    if not dist.is_initialized():
        atexit.register(disconnect)  # or NCCL prints a warning under the program's last words
        _undo_at_disconnect.callback(atexit.unregister, disconnect)
        _kept_open = prepare_to_listen(timeout)
    if "RANK" not in os.environ and not dist.is_initialized():  # a world of one needs no port
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    # DeepSpeed binds no device in a world of one, where that has made `new_group` fail. The current one is right.
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")
    return device, local_ranks() or 1


def _assign_threads() -> None:
    """Give this thread the rank's share of the cores, and every later thread one core.

    If gloo's threads had teams of their own, OpenMP would see more threads than cores and let them sleep between
    operations, which makes each small one several times slower.
    """
    sharing = 1 if "OMP_NUM_THREADS" in os.environ else int(os.environ.get("LOCAL_SIZE", "1"))
    _undo_at_disconnect.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(max(1, torch.get_num_threads() // sharing))
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(torch.set_num_threads, 1).result()
