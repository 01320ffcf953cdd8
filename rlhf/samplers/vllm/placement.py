"""Which nodes and GPUs the run's own servers get, and whether the trainer uses them too."""

import os
import socket
from dataclasses import dataclass

from rlhf.config.recipe import Recipe
from rlhf.runtime.errors import InputError
from rlhf.runtime.network import LOOPBACK, address_toward
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology


@dataclass(frozen=True)
class Placement:
    servers: list[list[str]]  # each one's GPUs, as CUDA_VISIBLE_DEVICES names them; none on a CPU
    shared: bool = False


@dataclass(frozen=True)
class Node:
    name: str
    address: str  # at which rank 0 reaches it
    gpus: dict[int, str | None]  # each of its ranks' GPU; None on a CPU


def find_nodes(ranks: Ranks) -> list[Node]:
    """Group the ranks by machine, rank 0's first. Containers may share a host name, so the address counts too."""
    nodes: dict[tuple[str, str], Node] = {}
    for rank, (name, address, gpu) in enumerate(ranks.run(_locate, ranks.topology)):
        node = nodes.setdefault((name, address), Node(name, address if nodes else LOOPBACK, {}))
        node.gpus[rank] = gpu
    return list(nodes.values())


def _locate(topology: Topology) -> tuple[str, str, str | None]:
    """Return this rank's host name, its address, and its GPU."""
    gpu = None
    if topology.device.type == "cuda":
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), topology.device.index
        gpu = visible.split(",")[index].strip() if visible else str(index)
    address = address_toward(os.environ.get("MASTER_ADDR", LOOPBACK)) if topology.world_size > 1 else LOOPBACK
    return socket.gethostname(), address, gpu


def place_on_nodes(recipe: Recipe, nodes: list[Node]) -> list[Placement]:
    """The settings must fit the first node. Another gets no server unless they fit it in the same way."""
    first, *others = ([gpu for gpu in node.gpus.values() if gpu is not None] for node in nodes)
    placements = [place(recipe, first)]
    for trainer in others:
        try:
            placement = place(recipe, trainer)
        except InputError:
            placement = Placement([])
        placements.append(placement if placement.shared == placements[0].shared else Placement([]))
    return placements


def place(recipe: Recipe, trainer: list[str]) -> Placement:
    config, size = recipe.rollout.vllm, recipe.rollout.vllm.tensor_parallel
    if recipe.rollout.urls:
        return Placement([])
    gpus = [str(gpu) for gpu in config.gpus] if config.gpus else trainer
    if not gpus:
        return Placement([[] for _ in range(config.servers or 1)])
    count = config.servers or max(len(gpus) // size, 1)
    if count * size > len(gpus):
        raise InputError(
            f"rollout.vllm.servers × rollout.vllm.tensor_parallel is {count} × {size}, but the trainer has "
            f"{len(gpus)} GPUs on this machine. Lower them, or name other GPUs in rollout.vllm.gpus."
        )
    shared = set(gpus) <= set(trainer)
    if not shared and set(gpus) & set(trainer):
        raise InputError(
            f"rollout.vllm.gpus={config.gpus} must be all among the trainer's GPUs ({', '.join(trainer)}), "
            "or all apart from them."
        )
    if shared and recipe.rollout.max_staleness:
        raise InputError(
            f"rollout.max_staleness={recipe.rollout.max_staleness} generates while the trainer works, so the two "
            "cannot share GPUs. Name others in rollout.vllm.gpus, or set rollout.max_staleness=0."
        )
    return Placement([gpus[start : start + size] for start in range(0, count * size, size)], shared)
