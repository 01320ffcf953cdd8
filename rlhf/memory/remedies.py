"""Finds settings with which a job would fit, by estimating it again with each."""

import itertools
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlhf.config import load_recipe, settings_of
from rlhf.config.offline import OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.memory.job import GPUS_A_NODE, Job
from rlhf.memory.moments import fits
from rlhf.memory.vllm_flags import MAX_MODEL_LEN, UTILIZATION, split_off
from rlhf.rewards.gpus import is_reward_model
from rlhf.runtime.errors import InputError

MOST_CHANGES, MOST_REMEDIES = 4, 4
DOUBLINGS = 8  # of the GPUs
LEAST_MICRO_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Change:
    """An override of the recipe, or more GPUs."""

    override: str | None = None
    hardware: tuple[int, int] | None = None  # the GPUs of a node, and the nodes

    def __str__(self) -> str:
        if self.hardware is None:
            return shlex.quote(self.override or "")
        gpus, nodes = self.hardware
        return f"--gpus {gpus}" if nodes == 1 else f"--gpus {gpus} --nodes {nodes}"


Ladder = list[Change]  # the values of one setting, from the mildest to the strongest


def remedies(job: Job) -> list[tuple[str, Job]]:
    """Return the shortest sets of arguments with which the job fits, each with the job that they make.

    Settings that keep the update as it is come first, and one set with more GPUs comes last.
    """
    clusters = [Change(hardware=size) for size in itertools.islice(_larger_clusters(job), DOUBLINGS)]
    found = _shortest(job, [])[:MOST_REMEDIES] + _shortest(job, [clusters])[:1]
    return [(" ".join(map(str, changes)), changed) for changes in found if (changed := _changed(job, changes))]


def _shortest(job: Job, required: list[Ladder]) -> list[list[Change]]:
    """Search the smallest combinations of settings that fit, together with a step of each `required` ladder."""
    strongest = [ladder[-1] for ladder in required]
    offered = ([Change(f"{key}={value}") for value in values] for key, values in _settings(job))
    ladders = list(filter(None, ([step for step in steps if _changed(job, [*strongest, step])] for steps in offered)))
    for count in range(MOST_CHANGES + 1):
        tried = (_mildest(job, [*chosen, *required]) for chosen in itertools.combinations(ladders, count))
        if found := list(filter(None, tried)):
            return found
    return []


def _mildest(job: Job, ladders: Sequence[Ladder]) -> list[Change] | None:
    """If the job fits with the strongest step of each ladder, weaken each in turn as far as it still does."""
    changes = [ladder[-1] for ladder in ladders]
    if not _fits(job, changes):
        return None
    for at, ladder in reversed(list(enumerate(ladders))):
        changes[at] = next(step for step in ladder if _fits(job, [*changes[:at], step, *changes[at + 1 :]]))
    return changes


def _fits(job: Job, changes: list[Change]) -> bool:
    changed = _changed(job, changes)
    return changed is not None and fits(changed)


def _changed(job: Job, changes: list[Change]) -> Job | None:
    """Return None if the recipe's own rules refuse the changes."""
    gpus, nodes = next((change.hardware for change in changes if change.hardware), (job.gpus, job.nodes))
    try:
        recipe = load_recipe(settings_of(job.recipe), [change.override for change in changes if change.override])
        return replace(job, recipe=recipe, gpus=gpus, nodes=nodes)
    except InputError:
        return None


def _settings(job: Job) -> Iterator[tuple[str, Sequence[object]]]:
    recipe, train = job.recipe, job.recipe.train
    if train.activation_checkpointing is False:
        yield "train.activation_checkpointing", ["null"]
    if train.zero_stage < 3:
        yield "train.zero_stage", range(train.zero_stage + 1, 4)
    smaller = (2**power for power in range(16, 0, -1) if LEAST_MICRO_BATCH_TOKENS <= 2**power < job.micro_batch_tokens)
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
        yield "rollout.max_new_tokens", _halves(recipe.rollout.max_new_tokens)


def _generation_settings(job: Job, recipe: Recipe) -> Iterator[tuple[str, Sequence[object]]]:
    rollout = recipe.rollout
    if rollout.engine != "replay" and not rollout.urls:
        args = split_off(split_off(rollout.vllm.args, UTILIZATION)[1], MAX_MODEL_LEN)[1]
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
    return [tokens // parts for parts in (2, 4, 8) if tokens // parts >= LEAST_MICRO_BATCH_TOKENS]


def _larger_clusters(job: Job) -> Iterator[tuple[int, int]]:
    """Double the GPUs: first those of a node, unless vLLM has the others, and then the nodes."""
    gpus, nodes = job.gpus, job.nodes
    has_neighbours = isinstance(job.recipe, Recipe) and bool(job.recipe.rollout.vllm.gpus)
    while True:
        if 2 * gpus <= GPUS_A_NODE and not has_neighbours:
            gpus *= 2
        else:
            nodes *= 2
        yield gpus, nodes
