"""The report of `rlhf check --memory`: tables of estimates, a verdict, and settings with which the job would fit."""

import itertools
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlhf.config import load_recipe, settings_of
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.memory.job import GPUS_PER_NODE, Job, Phase, fits, host_bytes, phases_of
from rlhf.memory.training import GIB
from rlhf.memory.vllm_budget import CACHE_BYTES, MAX_MODEL_LEN, UTILIZATION, extract_flag
from rlhf.rewards.embedded import is_reward_model, reward_models_on_gpus
from rlhf.runtime.errors import InputError

DEFAULT_GPU_GIB = 80

MAX_CHANGES, MAX_REMEDIES = 4, 4
MAX_GPU_DOUBLINGS = 8
MIN_MICRO_BATCH_TOKENS = 1024


def describe_memory(
    recipe: AnyRecipe, gpus: int | None = None, nodes: int | None = None, gpu_gib: float | None = None
) -> tuple[list[str], bool]:
    """Return the lines of the memory report, and whether the job fits GPUs of `gpu_gib` (True if that is not given)."""
    job = Job.of(recipe, gpus, nodes, (gpu_gib or DEFAULT_GPU_GIB) * GIB)
    phases = phases_of(job)
    where = f"each of {job.ranks} GPUs" if job.ranks > 1 else "one GPU"
    lines = [
        f"An estimate, not a measurement, of the memory on {where} "
        f"of {job.gpu_bytes / GIB:g} GiB ({job.shape.parameters / 1e9:.2f}B parameters)."
    ]
    for phase in phases:
        lines += _table(f"During {phase.name}", phase.parts)
        if phase.note:
            lines.append(f"  {phase.note}")
    lines += _table("Host memory on each node, which is no part of the verdict", host_bytes(job))
    lines += _remarks(job)
    if gpu_gib is None:
        return [*lines, "Give your GPUs' size with --gpu-memory GIB for a verdict."], True
    tightest = min(phases, key=lambda phase: phase.spare)
    return [*lines, *_verdict(job, tightest)], tightest.spare >= 0


def _table(heading: str, parts: dict[str, float]) -> list[str]:
    rows = {name: size for name, size in parts.items() if size} | {"total": sum(parts.values())}
    return [f"{heading}:", *(f"  {name:32}{size / GIB:8.1f} GiB" for name, size in rows.items())]


def _remarks(job: Job) -> Iterator[str]:
    """Yield the report's notes on what the estimate assumes or leaves out."""
    recipe = job.recipe
    if recipe.train.micro_batch_tokens == "auto":
        yield f"train.micro_batch_tokens=auto is {job.micro_batch_tokens} on such GPUs."
    if isinstance(recipe, OfflineRecipe) and not recipe.data.max_tokens:
        yield f"A row of over {job.micro_batch_tokens} tokens needs more. Set data.max_tokens to count that in."
    if not isinstance(recipe, Recipe):
        return
    if not recipe.data.max_prompt_tokens:
        yield "Long prompts may need more. Set data.max_prompt_tokens to count them in."
    if recipe.rollout.engine == "auto":
        yield "rollout.engine=auto is planned as vLLM."
    if job.shares_gpus:
        yield job.sharing.describe()
    if recipe.rollout.urls:
        size = job.shape.parameters * job.itemsize / GIB
        yield f"The verdict leaves out the servers of rollout.urls. Each needs {size:.1f} GiB for weights, and a cache."
    for model in reward_models_on_gpus(recipe.rewards):
        counted = "The totals include it." if model.shares(job.ranks) else "The verdict leaves it out."
        yield f"The reward model {model.name} needs {model.size / GIB:.1f} GiB, on {model.place}. {counted}"


def _verdict(job: Job, tightest: Phase) -> Iterator[str]:
    """Yield the lines that say whether the job fits, and if not, which changes would make it fit."""
    amount = f"{abs(tightest.spare) / GIB:.1f} GiB"
    if tightest.spare >= 0:
        yield f"It fits. The tightest moment is {tightest.name}, with {amount} to spare."
        return
    yield f"It does not fit: {tightest.name} is short of {amount}."
    if found := remedies(job):
        yield "It would fit with any one of these lines:"
        for arguments, changed in found:
            yield f"  {arguments}  # the host then needs {sum(host_bytes(changed).values()) / GIB:.0f} GiB"
    else:
        yield "No change of settings was found that fits. Use a smaller model, or larger GPUs."


@dataclass(frozen=True)
class Change:
    """One way to make a job fit: a `key=value` override of the recipe, or more GPUs. It prints as CLI arguments."""

    override: str | None = None
    hardware: tuple[int, int] | None = None  # the GPUs of a node, and the nodes

    def __str__(self) -> str:
        if self.hardware is None:
            return shlex.quote(self.override or "")
        gpus, nodes = self.hardware
        return f"--gpus {gpus}" if nodes == 1 else f"--gpus {gpus} --nodes {nodes}"


Alternatives = list[Change]  # the values of one setting, from the mildest to the strongest


def remedies(job: Job) -> list[tuple[str, Job]]:
    """Return up to five alternative ways to make the job fit, each as (command-line arguments, the changed job).

    Settings that keep the update as it is come first, and one remedy with more GPUs comes last.
    Up to four change only settings, as few as possible. The last one adds GPUs. The list is empty if none is found.
    """
    clusters = [Change(hardware=size) for size in itertools.islice(_larger_clusters(job), MAX_GPU_DOUBLINGS)]
    found = _fewest_changes(job, [])[:MAX_REMEDIES] + _fewest_changes(job, [clusters])[:1]
    return [(" ".join(map(str, changes)), changed) for changes in found if (changed := _with_changes(job, changes))]


def _fewest_changes(job: Job, required: list[Alternatives]) -> list[list[Change]]:
    """Return the smallest combinations of changes that make the job fit, or [] if none is found.

    Every combination also takes one change from each list in `required`.
    """
    strongest = [alternatives[-1] for alternatives in required]
    settings = []
    for key, values in _memory_settings(job):
        offered = (Change(f"{key}={value}") for value in values)
        if allowed := [change for change in offered if _with_changes(job, [*strongest, change])]:
            settings.append(allowed)
    for count in range(MAX_CHANGES + 1):
        tried = (_mildest_changes(job, [*chosen, *required]) for chosen in itertools.combinations(settings, count))
        if found := list(filter(None, tried)):
            return found
    return []


def _mildest_changes(job: Job, settings: Sequence[Alternatives]) -> list[Change] | None:
    """Return the mildest change of each setting with which the job fits, or None if even the strongest do not."""
    changes = [alternatives[-1] for alternatives in settings]
    if not _fits(job, changes):
        return None
    for at, alternatives in reversed(list(enumerate(settings))):
        changes[at] = next(step for step in alternatives if _fits(job, [*changes[:at], step, *changes[at + 1 :]]))
    return changes


def _fits(job: Job, changes: list[Change]) -> bool:
    changed = _with_changes(job, changes)
    return changed is not None and fits(changed)


def _with_changes(job: Job, changes: list[Change]) -> Job | None:
    """Return the job with `changes` applied, or None if they make the recipe invalid."""
    gpus, nodes = next((change.hardware for change in changes if change.hardware), (job.gpus, job.nodes))
    try:
        recipe = load_recipe(settings_of(job.recipe), [change.override for change in changes if change.override])
        return replace(job, recipe=recipe, gpus=gpus, nodes=nodes)
    except InputError:
        return None


def _memory_settings(job: Job) -> Iterator[tuple[str, Sequence[object]]]:
    """Yield each recipe key that can save memory, with its candidate values from the mildest to the strongest."""
    recipe, train = job.recipe, job.recipe.train
    if train.activation_checkpointing is False:
        yield "train.activation_checkpointing", ["null"]
    if train.zero_stage != "auto" and train.zero_stage < 3:
        yield "train.zero_stage", range(train.zero_stage + 1, 4)
    smaller = (2**power for power in range(16, 0, -1) if MIN_MICRO_BATCH_TOKENS <= 2**power < job.micro_batch_tokens)
    yield "train.micro_batch_tokens", list(smaller)
    yield "train.sequence_parallel", [size for size in (2, 4, 8) if size > train.sequence_parallel]
    if isinstance(recipe, Recipe):
        yield from _generation_settings(job, recipe)
    yield "train.offload", {"none": ["optimizer", "all"], "optimizer": ["all"], "all": []}[train.offload]
    if recipe.model.dtype == "float32":
        yield "model.dtype", ["bfloat16"]
    if not recipe.model.lora:
        yield "model.lora.rank", [16]
    if isinstance(recipe, OfflineRecipe):
        yield "data.max_tokens", _halves(recipe.data.max_tokens or 0)
    else:
        key, tokens = recipe.largest_response_limit(recipe.data.train_keys)
        yield key, _halves(tokens)


def _generation_settings(job: Job, recipe: Recipe) -> Iterator[tuple[str, Sequence[object]]]:
    rollout = recipe.rollout
    if rollout.engine != "replay" and not rollout.urls:
        args = rollout.vllm.args
        for flag in (UTILIZATION, CACHE_BYTES, MAX_MODEL_LEN):
            args = extract_flag(args, flag)[1]
        if args != rollout.vllm.args:
            yield "rollout.vllm.args", [json.dumps(args)]
        if rollout.weight_sync == "stream":
            yield "rollout.weight_sync", ["auto"]
        heads = job.shape.backbone.config.num_attention_heads
        larger = (size for size in (2, 4, 8) if size > rollout.vllm.tensor_parallel and heads % size == 0)
        yield "rollout.vllm.tensor_parallel", list(larger)
        yield "rollout.engine", ["vllm" if rollout.engine == "local" else "local"]
    for index, reward in enumerate(recipe.rewards):
        if is_reward_model(reward) and "gpu" not in reward.options:
            yield f"rewards.{index}.options.device", ["cpu"]


def _halves(tokens: int) -> list[int]:
    return [tokens // parts for parts in (2, 4, 8) if tokens // parts >= MIN_MICRO_BATCH_TOKENS]


def _larger_clusters(job: Job) -> Iterator[tuple[int, int]]:
    """Yield ever larger (GPUs per node, nodes), doubling a node's GPUs first, unless vLLM has those, then the nodes."""
    gpus, nodes = job.gpus, job.nodes
    has_neighbours = isinstance(job.recipe, Recipe) and bool(job.recipe.rollout.vllm.gpus)
    while True:
        if 2 * gpus <= GPUS_PER_NODE and not has_neighbours:
            gpus *= 2
        else:
            nodes *= 2
        yield gpus, nodes
