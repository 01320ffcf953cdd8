"""Checks the ranks' devices, and the collectives between them."""

import os
import platform
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.doctor.installation_checks import installed_versions
from rlhf.doctor.parts import Finding, PartContext, Status
from rlhf.runtime.topology import connect

MESSAGE_BYTES = {"cpu": 2**24, "cuda": 2**28}
_REPEATS = 3


def check_devices(context: PartContext) -> Finding:
    """Connect the ranks, list their devices, and check that all have the same library versions."""
    topology = connect(1)
    hosts, names, versions = zip(
        *topology.gather((socket.gethostname(), _describe_device(topology.device), installed_versions())), strict=True
    )
    for rank, theirs in enumerate(versions):
        if differing := [name for name in theirs | versions[0] if theirs.get(name) != versions[0].get(name)]:
            name = differing[0]
            text = f"{name} is {versions[0].get(name)} on rank 0, and {theirs.get(name)} on rank {rank} ({hosts[rank]})"
            return Finding(Status.FAILED, text, "Use the same environment on every machine.")
    text = ", ".join(f"{count} × {name}" for name, count in Counter(names).items())
    if len(set(hosts)) > 1:
        text += f", on {len(set(hosts))} machines"
    if topology.device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        return Finding(Status.OK, f"{text}; CUDA {torch.version.cuda}, NCCL {nccl}")
    are_hidden = "-1" in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if shutil.which("nvidia-smi") and not torch.cuda.is_available() and not are_hidden:
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
        advice = f"This PyTorch {build}. Install one for the CUDA version that `nvidia-smi` shows, or an older one."
        return Finding(Status.WARNING, f"{text}: NVIDIA's driver is installed, but PyTorch sees no GPU", advice)
    return Finding(Status.OK, text)


def check_collectives(context: PartContext) -> Finding:
    """Check the results of the four collectives that ZeRO and Ulysses use, and time them."""
    topology = connect(1)
    device, ranks, own = topology.device, topology.world_size, topology.rank + 1
    shard = MESSAGE_BYTES[device.type] // 4 // ranks
    # Every entry of shard s of rank r's message is (r + 1) × (s + 1), so that sums are exact.
    steps = torch.arange(1.0, ranks + 1, device=device).repeat_interleave(shard)
    message, total = steps * own, ranks * (ranks + 1) / 2
    collectives: dict[str, tuple[Callable[[Tensor], object], Tensor]] = {
        "all-reduce": (lambda result: dist.all_reduce(result.copy_(message)), steps * total),
        "all-gather": (lambda result: dist.all_gather_into_tensor(result, message[:shard]), steps),
        "reduce-scatter": (lambda result: dist.reduce_scatter_tensor(result, message), steps[:shard] * own * total),
        "all-to-all": (lambda result: dist.all_to_all_single(result, message), steps * own),
    }
    speeds, wrong = [], []
    for name, (exchange, expected) in collectives.items():
        result = torch.zeros_like(expected)
        exchange(result)  # the first call also opens the connections
        seconds = min(_seconds_of(exchange, result) for _ in range(_REPEATS))
        speeds.append(f"{name} {message.nbytes / seconds / 1e9:.2f}")
        if not torch.equal(result, expected):
            wrong.append(name)
    if wrong:
        return Finding(Status.FAILED, f"wrong values came out of {' and '.join(wrong)}")
    if ranks == 1:
        return Finding(Status.OK, f"{dist.get_backend()} works; one rank has no link to time")
    return Finding(Status.OK, f"{dist.get_backend()}, {message.nbytes / 2**20:.0f} MiB, in GB/s: {', '.join(speeds)}")


def _seconds_of(exchange: Callable[[Tensor], object], result: Tensor) -> float:
    result[0].item()  # waits for the device
    started = time.perf_counter()
    exchange(result)
    result[0].item()
    return time.perf_counter() - started


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"CPU ({platform.machine()}, {threads} {'thread' if threads == 1 else 'threads'})"
    free, total = torch.cuda.mem_get_info(device)
    return f"{torch.cuda.get_device_name(device)} ({free / 2**30:.0f} of {total / 2**30:.0f} GiB free)"
