"""The plan of a job: its recipe with everything resolved that depends on the machine or on the models.

It is made once, as the job starts, and its recipes are frozen copies. The caller's recipe is never changed.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from rlhf.config import frozen, with_values
from rlhf.config.recipe import AnyRecipe, Recipe, VllmConfig
from rlhf.memory import vllm_budget
from rlhf.memory.job import Job, auto_local_batch_size, choose_sharing
from rlhf.memory.training import CONTEXT_BYTES, auto_micro_batch_tokens, micro_batch_fits, shares_gpus_with_vllm
from rlhf.memory.vllm_budget import Sharing
from rlhf.models.precision import compute_dtype
from rlhf.models.shape import ModelShape
from rlhf.runs.starts import export_starts, starting_lora
from rlhf.runs.state import RunState
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology, gpu_memory
from rlhf.samplers import vllm
from rlhf.trainer.recipe_models import ModelSources, open_policy, open_sources, shape_of

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=AnyRecipe)
VLLM_SERIES = "0.35"


@dataclass(frozen=True)
class Plan(Generic[Kind]):
    """What a job will do, settled before any weights load."""

    recipe: Kind  # as it is stored: what the user wrote, and the LoRA that a new run chose from its starting model
    resolved: Kind  # as the components read it: with no `auto`, and with model folders in place of checkpoints
    sources: ModelSources
    dtype: torch.dtype
    chosen_micro_batch: int | None  # the tokens that `train.micro_batch_tokens: auto` resolved to on a GPU
    chosen_local_batch: int | None  # the rows that `rollout.local_batch_size: auto` resolved to on a GPU
    note: str | None  # tells the user which LoRA was chosen
    sharing: Sharing | None  # what moves, if a training run starts vLLM on the trainer's GPUs


def make_plan(
    ranks: Ranks, recipe: Kind, base_folder: Path, resumed: RunState | None = None, policy_only: bool = False
) -> Plan[Kind]:
    """Resolve the recipe's `auto` settings for this machine, and open its models' configs and tokenizers.

    A checkpoint that the recipe names as a model is exported into `base_folder`. A `resumed` run keeps its earlier
    choices. With `policy_only`, no reference, critic or teacher is opened.
    """
    recipe = frozen(recipe)
    dtype, note = compute_dtype(recipe, ranks.topology.device), None
    keys = ("model.name",) if policy_only else ("",)
    resolved = with_values(recipe, export_starts(recipe, base_folder, keys, again=not resumed))
    if not resumed:
        lora, note = starting_lora(resolved)
        recipe, resolved = (with_values(one, {"model.lora": lora}) for one in (recipe, resolved))
    if policy_only:
        sources = ModelSources(ranks.create(open_policy, resolved), None, None, {})
    else:
        sources = open_sources(resolved, ranks)
    resolved = with_engine(resolved, ranks.topology.device)
    recorded = resumed.micro_batch_tokens if resumed else None
    tokens = choose_micro_batch(ranks, resolved, shape_of(sources.policy), recorded)
    if tokens:
        resolved = with_values(resolved, {"train.micro_batch_tokens": tokens})
    rows = choose_local_batch(ranks, resolved, shape_of(sources.policy), resumed.local_batch_size if resumed else None)
    if rows:
        resolved = with_values(resolved, {"rollout.local_batch_size": rows})
    # A `Policy` or an evaluation is not the job that the estimate describes.
    sharing = None if policy_only else plan_sharing(ranks, resolved, shape_of(sources.policy))
    return Plan(recipe, resolved, sources, dtype, tokens, rows, note, sharing)


def with_engine(recipe: Kind, device: torch.device) -> Kind:
    """Return the recipe with `rollout.engine: auto` replaced by the engine that suits this machine."""
    if not isinstance(recipe, Recipe) or recipe.rollout.engine != "auto":
        return recipe
    uses_vllm = prefers_vllm(recipe, on_gpu=gpu_memory(device) is not None)
    values: dict[str, Any] = {"rollout.engine": "vllm" if uses_vllm else "local"}
    if not recipe.rollout.urls and not recipe.rollout.vllm.gpus:
        values["rollout.max_staleness"] = 0  # an engine that shares the trainer's devices never lags
    return with_values(recipe, values)


def choose_micro_batch(ranks: Ranks, recipe: AnyRecipe, shape: ModelShape, recorded: int | None = None) -> int | None:
    """Return the tokens per micro-batch that `train.micro_batch_tokens: auto` means on these GPUs.

    Returns None on a CPU, or if the key is not `auto`. A resumed run keeps the `recorded` number while it fits, since
    another would change the update's rounding.
    """
    device = ranks.topology.device
    if recipe.train.micro_batch_tokens != "auto" or gpu_memory(device) is None:
        return None
    memory = min(ranks.run(_own_gpu_memory, ranks.topology))
    job = recipe, shape, len(ranks), compute_dtype(recipe, device).itemsize, memory
    return recorded if recorded and micro_batch_fits(*job, recorded) else auto_micro_batch_tokens(*job)


def choose_local_batch(ranks: Ranks, recipe: AnyRecipe, shape: ModelShape, recorded: int | None = None) -> int | None:
    """Return the batch size for `rollout.local_batch_size: auto`: the most sequences that fit the smallest GPU.

    A resumed run keeps its `recorded` size while that fits. Returns None without `auto`, the local engine or a GPU.
    """
    device = ranks.topology.device
    if not isinstance(recipe, Recipe) or recipe.rollout.engine != "local":
        return None
    if recipe.rollout.local_batch_size != "auto" or gpu_memory(device) is None:
        return None
    memory = min(ranks.run(_own_gpu_memory, ranks.topology))
    return auto_local_batch_size(Job(recipe, shape, len(ranks), 1, memory, device.type), recipe, recorded)


def plan_sharing(ranks: Ranks, recipe: AnyRecipe, shape: ModelShape) -> Sharing | None:
    """Return which of the trainer and vLLM give up their memory in turn, or None if they share no GPU.

    The choice changes no update, so it may take account of other processes, and a resumed run makes it anew.
    """
    topology = ranks.topology
    if gpu_memory(topology.device) is None or not shares_gpus_with_vllm(recipe, topology.local_size):
        return None
    assert isinstance(recipe, Recipe)
    gpus = topology.local_size if len(ranks) % topology.local_size == 0 else len(ranks)
    free, total = min(ranks.run(_unclaimed_gpu_memory, topology))
    with suppress(InputError):  # a mistake in `rollout.vllm` is explained as the servers start
        job = Job(recipe, shape, gpus, len(ranks) // gpus, total, topology.device.type)
        return choose_sharing(job, recipe, taken=total - free)
    return vllm_budget.BOTH_MOVE


def _unclaimed_gpu_memory(topology: Topology) -> tuple[float, float]:
    """Return the bytes of this rank's GPU that the job may use, its CUDA context among them, and the GPU's total."""
    allowed = _own_gpu_memory(topology)
    free, total = vllm_budget.measure(topology.device) or (allowed, allowed)
    return min(allowed, free + CONTEXT_BYTES), total


def _own_gpu_memory(topology: Topology) -> float:
    return gpu_memory(topology.device) or 0.0


def prefers_vllm(recipe: Recipe, on_gpu: bool) -> bool:
    """Return whether `rollout.engine: auto` picks vLLM.

    It always does with `rollout.urls`. Otherwise it needs a GPU, and either a recipe that sets vLLM's `gpus` or
    `program`, or an installed, supported vLLM that can run the model.
    """
    config = recipe.rollout.vllm
    if recipe.rollout.urls:
        return True
    if not on_gpu:
        return False
    if config.gpus or config.program != VllmConfig().program:
        return True  # the recipe counts on vLLM, so if that is missing the run says so
    # vLLM may not know an unlisted family, and it refuses bfloat16 on GPUs before Ampere.
    has_dtype = recipe.model.dtype == "float32" or torch.cuda.is_bf16_supported(including_emulation=False)
    return vllm.is_installed(config.program) and has_dtype and not recipe.model.unlisted and not _has_unsupported_vllm()


def _has_unsupported_vllm() -> bool:
    """Return whether this environment's vLLM is of an unsupported series, and warn if so. Its weight sync differs."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:  # the program belongs to another environment
        return False
    if is_other := not version.startswith(f"{VLLM_SERIES}."):
        log.warning("vLLM %s is installed, not %s, so the slower local engine generates.", version, VLLM_SERIES)
    return is_other
