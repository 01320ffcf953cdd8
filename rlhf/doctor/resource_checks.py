"""Checks that the system has the disk space and the file descriptors that a recipe needs."""

import fcntl
import os
import resource
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from rlhf.config.recipe import Recipe
from rlhf.doctor.monitor import nearest_existing
from rlhf.doctor.parts import Finding, PartContext, Status
from rlhf.evaluation.evaluator import MAX_GROUPS_IN_FLIGHT
from rlhf.models.hub import local_folder
from rlhf.models.precision import compute_dtype
from rlhf.plan import prefers_vllm
from rlhf.runs import disk_space
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import base_names
from rlhf.runtime.accelerator import ON_GPU
from rlhf.samplers.vllm.router import max_requests
from rlhf.trainer.recipe_models import open_sources

_BASE_DESCRIPTORS = 256  # libraries, devices, logs and data files
_DESCRIPTORS_PER_RANK = 8  # rank 0 has a socket to each other rank in every process group


def check_disk(context: PartContext) -> Finding:
    """Check that `output_dir` can be written and locked, and has space for the run's checkpoints and model.

    Too little space raises an error, and is not returned as a finding.
    """
    recipe = context.recipe
    assert recipe
    if os.environ.get("RANK", "0") != "0":
        return Finding(Status.SKIPPED, "rank 0 measures it")
    folder = RunFolder(recipe.output_dir)
    try:
        _try_writing(folder.path)
    except OSError as error:
        return Finding(Status.FAILED, f"output_dir={folder.path} cannot be written and locked: {error.strerror}")
    for name in base_names(recipe.model_dump(mode="json")).values():
        if warning := warn_if_not_downloaded(name):
            return warning
    sources = open_sources(recipe)
    width = compute_dtype(recipe, torch.device("cuda" if ON_GPU else "cpu")).itemsize
    disk_space.require_disk_space(recipe, sources, width)
    free, needed = disk_space.free_bytes(folder), disk_space.needed_bytes(recipe, sources, width)
    each = disk_space.checkpoint_bytes(recipe, sources)
    total, checkpoint = disk_space.format_bytes(needed), disk_space.format_bytes(each)
    need = f"the run needs {total}, with checkpoints of {checkpoint}"
    if free is None:
        return Finding(Status.WARNING, f"{folder.path} does not report its free space; {need}", "Check its quota.")
    return Finding(Status.OK, f"{folder.path} has {disk_space.format_bytes(free)} free; {need}")


def warn_if_not_downloaded(name: str) -> Finding | None:
    """Return a warning if the model `name` is neither a folder nor in the Hugging Face cache."""
    try:
        with suppress(ValueError):  # a name that no hub model can have is left for the trainer to refuse
            local_folder(name)
    except FileNotFoundError:
        text = f"{name} is not a folder or in the Hugging Face cache, and the doctor downloads nothing"
        return Finding(Status.WARNING, text, f"Run `hf download {name}`, and then the doctor again.")
    return None


def check_descriptors(context: PartContext) -> Finding:
    """Compare `ulimit -n` with an estimate of the files and connections that the run holds open at once."""
    if not isinstance(context.recipe, Recipe):
        return Finding(Status.SKIPPED, "this method samples nothing")
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    requests, others = _requests_to_vllm(context.recipe), _other_descriptors(context.recipe)
    needed = others + min(requests, max_requests())
    text = f"the run may hold about {needed:,} open at once, and the limit is {limit:,}"
    can_raise = max(needed, limit + 1) <= hard_limit
    more = f"Run `ulimit -n {hard_limit}` first" if can_raise else f"Have the hard limit, {hard_limit:,}, raised"
    if needed > limit:
        return Finding(Status.FAILED, text, f"{more}, or lower the rewards' concurrency.")
    if requests > max_requests():
        text += f", which lets {max_requests():,} of its {requests:,} requests be with vLLM at once"
        return Finding(Status.WARNING, text, f"{more}, if the servers have room for more.")
    return Finding(Status.OK, text)


def _requests_to_vllm(recipe: Recipe) -> int:
    """Count the most requests that the recipe would have in flight to vLLM, if nothing limited them."""
    rollout = recipe.rollout
    if rollout.engine != "vllm" and not (rollout.engine == "auto" and prefers_vllm(recipe, ON_GPU)):
        return 0
    rounds = recipe.algorithm.dynamic_sampling_max_rounds if recipe.algorithm.dynamic_sampling else 1
    step, evaluation = rounds * rollout.prompts_per_step, MAX_GROUPS_IN_FLIGHT if recipe.data.eval else 0
    if recipe.environments:  # a group is one request, until its samples' later turns set them apart
        step *= rollout.samples_per_prompt
        evaluation *= max(1, recipe.eval.samples_per_prompt)
    # The rounds that were started for later steps go on during an evaluation.
    return rollout.max_staleness * step + max(step, evaluation)


def _other_descriptors(recipe: Recipe) -> int:
    """Estimate rank 0's descriptors other than those to vLLM. Each request to a verifier has its own connection."""
    requests = sum(reward.concurrency * max(1, len(reward.url)) for reward in recipe.rewards if reward.verifier)
    return _BASE_DESCRIPTORS + _DESCRIPTORS_PER_RANK * int(os.environ.get("WORLD_SIZE", "1")) + requests


def _try_writing(folder: Path) -> None:
    """Write and lock a temporary file on the disk that `folder` will be on, without creating `folder`."""
    with tempfile.TemporaryFile(dir=nearest_existing(folder)) as file:
        file.write(bytes(2**20))
        file.flush()
        os.fsync(file.fileno())
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
