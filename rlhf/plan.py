"""Replaces a recipe's `auto` engine and micro-batch size by what suits this machine."""

import logging
from importlib import metadata

import torch

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.vllm import VllmConfig
from rlhf.memory.training import auto_micro_batch_tokens, micro_batch_fits
from rlhf.models.precision import compute_dtype
from rlhf.models.shape import ModelShape
from rlhf.runtime.topology import Topology
from rlhf.samplers import vllm

log = logging.getLogger(__name__)

VLLM_SERIES = "0.35"


def choose_engine(recipe: AnyRecipe, topology: Topology) -> None:
    """Set `rollout.engine` in place, if it is `auto`. Every rank calls this and gets the same engine."""
    if not isinstance(recipe, Recipe) or recipe.rollout.engine != "auto":
        return
    rollout = recipe.rollout
    on_gpu = gpu_memory(topology.device) is not None
    rollout.engine = "vllm" if topology.from_lead(lambda: prefers_vllm(recipe, on_gpu)) else "local"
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

    def choose() -> int:
        return recorded if recorded and micro_batch_fits(*job, recorded) else auto_micro_batch_tokens(*job)

    recipe.train.micro_batch_tokens = tokens = topology.from_lead(choose)
    return tokens


def gpu_memory(device: torch.device) -> float | None:
    """Return the bytes that this process may use on its GPU, or None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


def prefers_vllm(recipe: Recipe, on_gpu: bool) -> bool:
    """True if `rollout.engine: auto` means vLLM on this machine."""
    config = recipe.rollout.vllm
    if recipe.rollout.urls:
        return True
    if not on_gpu:
        return False
    if config.gpus or config.program != VllmConfig().program:
        return True  # the recipe counts on vLLM, so if that is missing the run says so
    # vLLM may not know an unlisted family, and it refuses bfloat16 on GPUs before Ampere.
    has_dtype = recipe.model.dtype == "float32" or torch.cuda.is_bf16_supported(including_emulation=False)
    return vllm.is_installed(config.program) and has_dtype and not recipe.model.unlisted and not _is_other_vllm()


def _is_other_vllm() -> bool:
    """True, with a warning, if this environment has a vLLM whose routes for weights may differ from ours."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:  # the program belongs to another environment
        return False
    if is_other := not version.startswith(f"{VLLM_SERIES}."):
        log.warning("vLLM %s is installed, not %s, so the slower local engine generates.", version, VLLM_SERIES)
    return is_other
