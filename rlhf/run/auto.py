"""Replaces a recipe's `auto` engine and micro-batch size by what suits this machine."""

import torch

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.vllm import VllmConfig
from rlhf.models.shape import ModelShape
from rlhf.models.tensors import compute_dtype
from rlhf.rollout import vllm
from rlhf.runtime.topology import Topology
from rlhf.training.memory import auto_micro_batch_tokens, micro_batch_fits


def choose_engine(recipe: AnyRecipe, topology: Topology) -> None:
    """Set `rollout.engine` in place, if it is `auto`. Every rank calls this and gets the same engine."""
    if not isinstance(recipe, Recipe) or recipe.rollout.engine != "auto":
        return
    rollout = recipe.rollout
    rollout.engine = "vllm" if all(topology.gather(_prefers_vllm(recipe, topology.device))) else "local"
    if not rollout.urls and not rollout.vllm.gpus:
        rollout.max_staleness = 0  # it is a bound, and an engine that takes turns with the trainer never lags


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


def _prefers_vllm(recipe: Recipe, device: torch.device) -> bool:
    if recipe.rollout.urls:
        return True
    if gpu_memory(device) is None:
        return False
    if (program := recipe.rollout.vllm.program) != VllmConfig().program:
        return True  # if the user's own program is missing, the run says so
    # vLLM may not know an unlisted family, and it refuses bfloat16 on GPUs before Ampere.
    has_dtype = recipe.model.dtype == "float32" or torch.cuda.is_bf16_supported(including_emulation=False)
    return vllm.is_installed(program) and has_dtype and not recipe.model.unlisted
