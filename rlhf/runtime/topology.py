"""The ranks of a run, and the exchanges of Python objects between them."""

import atexit
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf.runtime.accelerator import ON_GPU, deepspeed
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.listening import prepare_to_listen
from rlhf.runtime.network import GLOO_INTERFACE, on_loopback

T = TypeVar("T")

# The heartbeat notices a rank that is dead or frozen, so this only has to outlast a long generation phase.
HOST_TIMEOUT = timedelta(hours=12)
# A hung GPU leaves its rank's heartbeat alive, and only this ends the run. Long waits belong on the host group.
NCCL_TIMEOUT = timedelta(minutes=30)
RANK_TIMEOUT_SECONDS = 300
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Topology:
    """Ranks form `replicas` data-parallel groups, each of `sequence_parallel` neighbours that share a micro-batch."""

    rank: int
    world_size: int
    sequence_parallel: int
    device: torch.device
    sequence_group: Any  # None without sequence parallelism
    host_group: Any  # gloo, so that waiting for rank 0 keeps no GPU busy

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    @property
    def replicas(self) -> int:
        return self.world_size // self.sequence_parallel

    @property
    def replica(self) -> int:
        return self.rank // self.sequence_parallel

    @property
    def shard(self) -> int:
        return self.rank % self.sequence_parallel

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. This rank's entry is `value` itself, not a copy."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
            values[self.rank] = value
        return values

    def gather_on_lead(self, value: T) -> list[T]:
        """On rank 0, every rank's value in rank order. On the others, nothing."""
        if self.is_lead:
            return [value, *map(self.receive, range(1, self.world_size))]
        self.send(value, 0)
        return []

    def scatter(self, values: Sequence[T]) -> T:
        """Each rank's own entry of rank 0's `values`."""
        if not self.is_lead:
            return self.receive(0)
        for rank in range(1, self.world_size):
            self.send(values[rank], rank)
        return values[0]

    def send(self, value: object, rank: int) -> None:
        dist.send_object_list([value], rank, self.host_group, _HOST)

    def receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self.host_group, _HOST)
        return box[0]

    def from_lead(self, compute: Callable[[], T]) -> T:
        """Runs `compute` on rank 0 alone; every rank waits for it and gets its result, InputError or RunError."""
        if self.world_size == 1:
            return compute()
        try:
            result: Any = compute() if self.is_lead else None
        except (InputError, RunError) as error:
            self.fail_the_others(error)
            raise
        theirs, failure = self._broadcast((result, None))
        if failure:
            raise failure
        return result if self.is_lead else theirs

    def fail_the_others(self, error: InputError | RunError) -> None:
        """For rank 0, while the others wait in `from_lead`."""
        if self.world_size > 1:
            self._broadcast((None, (InputError if isinstance(error, InputError) else RunError)(str(error))))

    def barrier(self) -> None:
        dist.barrier(self.host_group)

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]


def rank_timeout() -> int:
    """The seconds for which a rank may be silent."""
    word = os.environ.get("RLHF_RANK_TIMEOUT", "").strip() or str(RANK_TIMEOUT_SECONDS)
    if not word.isdecimal() or not 2 <= float(word) <= HOST_TIMEOUT.total_seconds():
        raise InputError(f"RLHF_RANK_TIMEOUT={word} is not a number of seconds from 2 to {HOST_TIMEOUT.seconds}.")
    return int(word)


def collective_timeout(backend: str) -> timedelta:
    return max(NCCL_TIMEOUT, timedelta(seconds=rank_timeout())) if backend == "nccl" else HOST_TIMEOUT


@contextmanager
def restoring_local_rank() -> Iterator[None]:
    """DeepSpeed needs LOCAL_RANK. Left behind, it would tell transformers that a launcher had started the program."""
    was_set = "LOCAL_RANK" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("LOCAL_RANK", None)


@functools.cache
@on_loopback(GLOO_INTERFACE)
def connect(sequence_parallel: int) -> Topology:
    """Joins the launcher's ranks, or makes a world of one."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if world_size % sequence_parallel:
        raise InputError(
            f"train.sequence_parallel={sequence_parallel} does not divide the number of ranks, {world_size}. "
            f"Change it, or add --gpus {sequence_parallel}."
        )
    device = _start_deepspeed()
    rank = dist.get_rank()
    sequence_group = None
    if sequence_parallel > 1:
        sequence_group, _ = dist.new_subgroups(sequence_parallel, timeout=collective_timeout(dist.get_backend()))
    host_group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    return Topology(rank, world_size, sequence_parallel, device, sequence_group, host_group)


@functools.cache
def _start_deepspeed() -> torch.device:
    os.environ.setdefault("LOCAL_RANK", "0")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    else:
        _assign_threads()
    backend = "nccl" if ON_GPU else "gloo"
    timeout = collective_timeout(backend)
    if not dist.is_initialized():
        atexit.register(_disconnect)
        _kept_open = prepare_to_listen(timeout)
    if "RANK" not in os.environ and not dist.is_initialized():  # a world of one needs no port
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    # DeepSpeed binds no device in a world of one, where that has made `new_group` fail. The current one is right.
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")
    return device


def _disconnect() -> None:
    """Close the process groups at exit. If they were left open, NCCL would print a warning under our last words."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _assign_threads() -> None:
    """This thread gets the rank's share of the cores, and every later thread gets one.

    If gloo's threads had teams of their own, OpenMP would see more threads than cores and let them sleep between
    operations, which makes each small one several times slower.
    """
    sharing = 1 if "OMP_NUM_THREADS" in os.environ else int(os.environ.get("LOCAL_SIZE", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // sharing))
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(torch.set_num_threads, 1).result()
