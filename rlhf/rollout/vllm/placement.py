"""Which GPUs the run's own servers get, and whether the trainer uses them too."""

import os
import socket
from dataclasses import dataclass

from rlhf.config.recipe import Recipe
from rlhf.errors import InputError
from rlhf.training.topology import Topology


@dataclass(frozen=True)
class Placement:
    servers: list[list[str]]  # each one's GPUs, as CUDA_VISIBLE_DEVICES names them; none on a CPU
    shared: bool = False


def trainer_gpus(topology: Topology) -> list[str | None]:
    """Each rank's GPU; None for a rank on a CPU, or on another machine than rank 0."""
    gpu = None
    if topology.device.type == "cuda":
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), topology.device.index
        gpu = visible.split(",")[index].strip() if visible else str(index)
    ranks = topology.gather((socket.gethostname(), gpu))
    return [gpu if host == ranks[0][0] else None for host, gpu in ranks]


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
