"""Replaces a recipe's `auto` engine and micro-batch size by what suits this machine."""

import torch

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe, RolloutConfig
from rlhf.config.vllm import VllmConfig
from rlhf.models.shape import ModelShape
from rlhf.models.tensors import compute_dtype
from rlhf.rollout import vllm
from rlhf.runtime.topology import Topology
from rlhf.training.memory import auto_micro_batch_tokens, micro_batch_fits


def choose_engine(recipe: AnyRecipe, topology: Topology) -> None:
    """Set `rollout.engine` in place, if it is `auto`. Every rank calls this and gets the same engine."""
    if isinstance(recipe, Recipe) and recipe.rollout.engine == "auto":
        recipe.rollout.engine = "vllm" if all(topology.gather(_prefers_vllm(recipe.rollout, topology))) else "local"


def choose_micro_batch(
    recipe: AnyRecipe, shape: ModelShape, topology: Topology, recorded: int | None = None
) -> int | None:
    """Fit `train.micro_batch_tokens: auto` to the GPUs, in place. Every rank calls this and gets the same number.

    Returns that number, or None if there was nothing to choose. A resumed run keeps the `recorded` one while it fits,
    since another would round the update differently.
    """
    if recipe.train.micro_batch_tokens != "auto" or (memory := gpu_memory(topology.device)) is None:
        return None
    width = compute_dtype(recipe, topology.device).itemsize
    job = recipe, shape, topology.world_size, width, min(topology.gather(memory))
    tokens = recorded if recorded and micro_batch_fits(*job, recorded) else auto_micro_batch_tokens(*job)
    recipe.train.micro_batch_tokens = tokens
    return tokens


def gpu_memory(device: torch.device) -> float | None:
    """Return the bytes that this process may use on its GPU, or None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


def _prefers_vllm(rollout: RolloutConfig, topology: Topology) -> bool:
    if rollout.urls:
        return True
    # A program that the user named is wanted, and if it is missing the run says so.
    is_named = rollout.vllm.program != VllmConfig().program
    return gpu_memory(topology.device) is not None and (is_named or vllm.is_installed(rollout.vllm.program))
