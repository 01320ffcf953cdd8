"""A GPU's memory in each phase of a step: training, generation, and the weight sync between them."""

from rlhf.config.recipe import Recipe
from rlhf.memory.job import Job, Moment
from rlhf.memory.training import CONTEXT_BYTES, GIB, SLEEPING_VLLM_BYTES, USABLE, bucket_bytes, zero_share
from rlhf.memory.vllm_flags import max_model_len, utilization
from rlhf.samplers.vllm import gpu_memory
from rlhf.samplers.vllm.engine import BUCKET_BYTES

VLLM_WORKSPACE_BYTES = 2 * GIB  # an allowance for a batch's activations, the sampler's logits and CUDA graphs
LOCAL_BYTES_A_LOGIT = 24  # the local engine samples from float32 logprobs and their float64 running sum


def moments_of(job: Job) -> list[Moment]:
    recipe, moments = job.recipe, [training(job)]
    if not isinstance(recipe, Recipe) or recipe.rollout.engine == "replay":
        return moments
    if recipe.rollout.engine == "local":
        return [*moments, local_generation(job, recipe)]
    if job.shares_gpus:
        moments.append(shared_sync(job, recipe))
    if not recipe.rollout.urls:
        moments.append(vllm_generation(job, recipe))
    return moments


def fits(job: Job) -> bool:
    return all(moment.spare >= 0 for moment in moments_of(job))


def training(job: Job) -> Moment:
    trainer, tokens = job.trainer, max(job.micro_batch_tokens, job.longest_trained)
    recomputed = trainer.recomputed(tokens, job.gpu_bytes)
    parts = trainer.fixed | {"activations": trainer.activations(tokens, recomputed)}
    note = f"A pass of {tokens:,} tokens recomputes {recomputed} of {job.shape.layers} layers."
    if recomputed < trainer.most_recomputed:
        least = sum(trainer.fixed.values()) + trainer.activations(tokens, trainer.most_recomputed)
        note += f" Recomputing all, the total is {least / GIB:.1f} GiB."
    return Moment("training", parts, job.gpu_bytes - trainer.needed(tokens, trainer.most_recomputed), note)


def shared_sync(job: Job, recipe: Recipe) -> Moment:
    """vLLM's weights wake beside the policy's, or beside nothing if they are read from a folder."""
    shape, size = job.shape, job.shape.parameters * job.width
    tensor_parallel = recipe.rollout.vllm.tensor_parallel
    by_folder = job.trainer.overhead | {"vLLM's process": SLEEPING_VLLM_BYTES, "vLLM's weights": size / tensor_parallel}
    largest = min(size, max(shape.head_parameters, shape.largest_layer) * job.width)
    in_transit = gpu_memory.BUCKET_COPIES * min(size, BUCKET_BYTES + largest)
    policy = 0 if recipe.train.offload == "all" else size * zero_share(recipe.train, job.ranks, from_stage=3)
    parts, note = {"the policy's weights": policy} | by_folder | {"weights in transit": in_transit}, ""
    if recipe.rollout.weight_sync == "folder":
        parts = by_folder
    elif recipe.rollout.weight_sync == "auto" and sum(parts.values()) > job.gpu_bytes:
        parts, note = (
            by_folder,
            "The GPU cannot hold both sides' weights, so they go through a folder, which is slower.",
        )
    return Moment("weight sync", parts, job.gpu_bytes - sum(parts.values()), note)


def vllm_generation(job: Job, recipe: Recipe) -> Moment:
    """vLLM fills its share of the GPU with its cache, which must hold one sequence of the longest length."""
    config, shape = recipe.rollout.vllm, job.shape
    parts = (job.trainer.overhead if job.shares_gpus else {}) | {"vLLM's process": CONTEXT_BYTES}
    default = gpu_memory.OWN_GPU_UTILIZATION
    if job.shares_gpus:
        free = job.gpu_bytes - sum(job.trainer.overhead.values())
        default = gpu_memory.shared_utilization(gpu_memory.GpuMemory(int(free), int(job.gpu_bytes)))
    share = utilization(config.args) or default
    own = {
        "vLLM's weights": shape.parameters * job.width / config.tensor_parallel,
        "vLLM's workspace": VLLM_WORKSPACE_BYTES,
    }
    cache = share * job.gpu_bytes - sum(own.values())
    tokens = max_model_len(config.args) or job.longest_generated
    # Workers beyond the number of key heads hold copies.
    keys = tokens * shape.cached * job.width / min(config.tensor_parallel, shape.key_heads)
    sequence = shape.layers * (keys + 4 * shape.state / config.tensor_parallel)
    parts |= own | {"vLLM's cache": max(cache, sequence)}
    note = f"A server takes {share:.0%} of {config.tensor_parallel} GPU{'s' if config.tensor_parallel > 1 else ''}. "
    note += _capacity(cache, sequence, tokens)
    spare = cache - sequence
    if (left := job.gpu_bytes - sum(parts.values())) < 0:
        spare = min(spare, left)
    return Moment("generation" if job.shares_gpus else "generation on vLLM's own GPUs", parts, spare, note)


def local_generation(job: Job, recipe: Recipe) -> Moment:
    shape, tokens = job.shape, job.longest_generated
    parts = _beside_local_cache(job, recipe, trains=True)
    cache = local_cache_bytes(job, recipe, trains=True)
    sequence = shape.layers * (tokens * 2 * shape.key_width * job.width + 4 * shape.state)
    parts["the local engine's cache"] = max(sequence, min(cache, recipe.rollout.local_batch_size * sequence))
    return Moment("generation", parts, cache - sequence, _capacity(cache, sequence, tokens))


def local_cache_bytes(job: Job, recipe: Recipe, trains: bool) -> float:
    """The bound of the local engine's cache. It is no measurement, so a resumed run gets the same one."""
    return USABLE * (job.gpu_bytes - sum(_beside_local_cache(job, recipe, trains).values()))


def _beside_local_cache(job: Job, recipe: Recipe, trains: bool) -> dict[str, float]:
    """What a GPU holds besides the cache while the local engine generates. `rlhf eval` loads only the policy."""
    trainer, shape, train = job.trainer, job.shape, recipe.train
    size = shape.parameters * job.width
    parts = {"weights": 0.0 if train.offload == "all" else size * zero_share(train, job.ranks, from_stage=3)}
    if trains:
        parts = trainer.resident | {"communication buffers": bucket_bytes(trainer.trained)}
    # The engine uses the trainer's own tensors, unless they are partitioned, offloaded or merged with an adapter.
    copies = train.offload == "all" or (train.zero_stage == 3 and job.ranks > 1) or bool(trains and recipe.model.lora)
    prefill = trainer.activations(job.micro_batch_tokens * train.sequence_parallel, shape.layers)
    logits = recipe.rollout.local_batch_size * shape.head_parameters / shape.hidden * LOCAL_BYTES_A_LOGIT
    own = {"the local engine's weights": size if copies else 0, "the local engine's workspace": prefill + logits}
    return parts | trainer.overhead | own


def _capacity(cache: float, sequence: float, tokens: int) -> str:
    count = max(0, int(cache / sequence))
    return f"The cache has room for {count:,} sequence{'' if count == 1 else 's'} of {tokens:,} tokens."
