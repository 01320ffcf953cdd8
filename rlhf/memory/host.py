"""The host memory that a job needs on each node."""

from rlhf.config.recipe import Recipe
from rlhf.memory.job import Job
from rlhf.memory.training import GIB, model_state_bytes

PROCESS_BYTES = 3 * GIB  # an allowance for Python with PyTorch and CUDA's libraries


def host_bytes(job: Job) -> dict[str, float]:
    """Return the parts of the fuller of two phases: loading the models, and running."""
    recipe, shape = job.recipe, job.shape
    state = model_state_bytes(recipe, shape, job.ranks, job.width)
    offloaded = sum(state.values()) - sum(job.trainer.resident.values())
    if job.shares_gpus:  # gradients are dropped
        offloaded += job.trainer.resident["weights"] + job.trainer.resident["optimizer"]
    running = {"the trainer's offloaded state": job.gpus * offloaded, "processes": job.gpus * PROCESS_BYTES}
    if isinstance(recipe, Recipe) and recipe.rollout.engine in ("auto", "vllm") and not recipe.rollout.urls:
        config = recipe.rollout.vllm
        servers = config.servers or (len(config.gpus) if config.gpus else job.gpus) // config.tensor_parallel
        running["processes"] += servers * (config.tensor_parallel + 1) * PROCESS_BYTES
        if job.shares_gpus and recipe.model.lora:  # a server that takes adapters keeps its base while it sleeps
            running["vLLM's weights"] = servers * shape.parameters * job.width
    # Files are mapped, and ranks share the pages. Each has its own copy only of what it converts.
    if job.width == 4:
        loading = {"float32 copies while loading": job.gpus * shape.parameters * 4.0}
    else:
        loading = {"experts, if loading stacks them": job.gpus * shape.expert_parameters * 2.0}
    loading["processes"] = job.gpus * PROCESS_BYTES
    return max(running, loading, key=lambda parts: sum(parts.values()))
