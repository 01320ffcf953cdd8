"""The text of `rlhf check --memory`."""

from collections.abc import Iterator

from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.memory.host import host_bytes
from rlhf.memory.job import Job, Moment
from rlhf.memory.moments import moments_of
from rlhf.memory.remedies import remedies
from rlhf.memory.training import GIB
from rlhf.rewards.gpus import reward_models_on_gpus

USUAL_GPU_GIB = 80


def describe_memory(
    recipe: AnyRecipe, gpus: int | None = None, nodes: int | None = None, gpu_gib: float | None = None
) -> tuple[list[str], bool]:
    """Return the report's lines, and False if the job does not fit GPUs of `gpu_gib`."""
    job = Job.of(recipe, gpus, nodes, (gpu_gib or USUAL_GPU_GIB) * GIB)
    moments = moments_of(job)
    where = f"each of {job.ranks} GPUs" if job.ranks > 1 else "one GPU"
    lines = [
        f"An estimate, not a measurement, of the memory on {where} "
        f"of {job.gpu_bytes / GIB:g} GiB ({job.shape.parameters / 1e9:.2f}B parameters)."
    ]
    for moment in moments:
        lines += _table(f"During {moment.name}", moment.parts)
        if moment.note:
            lines.append(f"  {moment.note}")
    lines += _table("Host memory on each node, which is no part of the verdict", host_bytes(job))
    lines += _remarks(job)
    if gpu_gib is None:
        return [*lines, "Give your GPUs' size with --gpu-memory GIB for a verdict."], True
    tightest = min(moments, key=lambda moment: moment.spare)
    return [*lines, *_verdict(job, tightest)], tightest.spare >= 0


def _table(heading: str, parts: dict[str, float]) -> list[str]:
    rows = {name: size for name, size in parts.items() if size} | {"total": sum(parts.values())}
    return [f"{heading}:", *(f"  {name:32}{size / GIB:8.1f} GiB" for name, size in rows.items())]


def _remarks(job: Job) -> Iterator[str]:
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
    if recipe.rollout.urls:
        size = job.shape.parameters * job.width / GIB
        yield f"The verdict leaves out the servers of rollout.urls. Each needs {size:.1f} GiB for weights, and a cache."
    for model in reward_models_on_gpus(recipe.rewards):
        counted = "The totals include it." if model.shares(job.ranks) else "The verdict leaves it out."
        yield f"The reward model {model.name} needs {model.size / GIB:.1f} GiB, on {model.place}. {counted}"


def _verdict(job: Job, tightest: Moment) -> Iterator[str]:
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
