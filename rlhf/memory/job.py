"""A job's memory on given hardware: on a GPU during training, weight sync and generation, and on the host."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.memory.training import (
    CONTEXT_BYTES,
    GIB,
    SLEEPING_VLLM_BYTES,
    USABLE,
    TrainerMemory,
    auto_micro_batch_tokens,
    gradient_bucket_bytes,
    model_state_bytes,
    shares_gpus_with_vllm,
    zero_share,
)
from rlhf.memory.vllm_budget import (
    OWN_GPU_UTILIZATION,
    GpuMemory,
    bytes_in_transit,
    max_model_len_flag,
    shared_utilization,
    utilization_flag,
)
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import context_length
from rlhf.models.shape import ModelShape, read_shape
from rlhf.runtime.errors import InputError

GPUS_PER_NODE = 8

VLLM_WORKSPACE_BYTES = 2 * GIB  # an allowance for a batch's activations, the sampler's logits and CUDA graphs
LOCAL_BYTES_PER_LOGIT = 24  # the local engine samples from float32 logprobs and their float64 running sum
AUTO_LOCAL_BATCH_SIZES = (64, 128, 256, 512)

PROCESS_BYTES = 3 * GIB  # an allowance for Python with PyTorch and CUDA's libraries


@dataclass(frozen=True)
class Phase:
    """The estimated bytes on the fullest GPU in one phase of a step, by part."""

    name: str
    parts: dict[str, float]
    spare: float  # bytes left with the most recomputation and the smallest cache; negative if it does not fit
    note: str = ""


@dataclass(frozen=True)
class Job:
    """A recipe and its model's shape on a given number and size of GPUs, for estimating memory."""

    recipe: AnyRecipe
    shape: ModelShape
    gpus: int  # the trainer's, on each node
    nodes: int
    gpu_bytes: float
    device_type: str = "cuda"

    def __post_init__(self) -> None:
        if self.ranks % (group_size := self.recipe.train.sequence_parallel):
            raise InputError(f"--gpus {self.ranks} is not a multiple of train.sequence_parallel={group_size}")
        if self.gpus < (least := _gpus_per_shared_server(self.recipe)):
            raise InputError(f"--gpus {self.gpus} is too few for rollout.vllm.tensor_parallel={least}")

    @classmethod
    def of(cls, recipe: AnyRecipe, gpus: int | None, nodes: int | None, gpu_bytes: float) -> "Job":
        """Build a job by reading the config of the recipe's model.

        `gpus` defaults to the fewest that the recipe allows. Without `nodes`, a multiple of 8 GPUs is spread over nodes
        of 8.
        """
        gpus = gpus or math.lcm(recipe.train.sequence_parallel, _gpus_per_shared_server(recipe))
        if nodes is None and gpus % GPUS_PER_NODE == 0:
            gpus, nodes = GPUS_PER_NODE, gpus // GPUS_PER_NODE
        return cls(recipe, _read_shape(recipe), gpus, nodes or 1, gpu_bytes)

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes

    @property
    def itemsize(self) -> int:
        """The bytes of one weight in the compute dtype."""
        return compute_dtype(self.recipe, torch.device(self.device_type)).itemsize

    @property
    def shares_gpus(self) -> bool:
        """True if vLLM runs on the trainer's GPUs."""
        return shares_gpus_with_vllm(self.recipe, self.gpus)

    @cached_property
    def trainer(self) -> TrainerMemory:
        return TrainerMemory(self.recipe, self.shape, self.ranks, self.itemsize)

    @cached_property
    def micro_batch_tokens(self) -> int:
        """The recipe's `train.micro_batch_tokens`, with `auto` resolved for these GPUs."""
        if self.recipe.train.micro_batch_tokens != "auto":
            return self.recipe.train.micro_batch_tokens
        return auto_micro_batch_tokens(self.recipe, self.shape, self.ranks, self.itemsize, self.gpu_bytes)

    @property
    def longest_trained(self) -> int:
        """The tokens in the longest training sample or pair, which runs alone if it exceeds a micro-batch."""
        recipe = self.recipe
        if isinstance(recipe, OfflineRecipe):
            return (recipe.data.max_tokens or 0) * (2 if recipe.algorithm.spec.reads_pairs else 1)
        return self._sample_tokens(recipe, recipe.rollout.max_new_tokens)

    @property
    def longest_generated(self) -> int:
        """The tokens in the longest sequence that is generated for training or evaluation, including its prompt."""
        recipe = self.recipe
        assert isinstance(recipe, Recipe)
        held_out = recipe.eval.max_new_tokens if recipe.data.eval else None
        return self._sample_tokens(recipe, max(recipe.rollout.max_new_tokens, held_out or 0))

    def _sample_tokens(self, recipe: Recipe, new_tokens: int) -> int:
        tokens = (recipe.data.max_prompt_tokens or 0) + new_tokens
        if environment := recipe.rollout.environment:
            tokens += (environment.max_turns - 1) * environment.max_reply_tokens
        return min(tokens, context_length(self.shape.backbone.config))


def _gpus_per_shared_server(recipe: AnyRecipe) -> int:
    if isinstance(recipe, Recipe) and not recipe.rollout.vllm.gpus and shares_gpus_with_vllm(recipe, 1):
        return recipe.rollout.vllm.tensor_parallel
    return 1


def _read_shape(recipe: AnyRecipe) -> ModelShape:
    shape = read_shape(recipe.model.name, "model.name")
    return shape.as_classifier() if isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores else shape


def phases_of(job: Job) -> list[Phase]:
    """Estimate the GPU memory of each phase that the job has: training, weight sync and generation."""
    recipe, phases = job.recipe, [_training_phase(job)]
    if not isinstance(recipe, Recipe) or recipe.rollout.engine == "replay":
        return phases
    if recipe.rollout.engine == "local":
        return [*phases, _local_generation_phase(job, recipe)]
    if job.shares_gpus:
        phases.append(_weight_sync_phase(job, recipe))
    if not recipe.rollout.urls:
        phases.append(_vllm_generation_phase(job, recipe))
    return phases


def fits(job: Job) -> bool:
    """Return True if every phase of the job fits in GPU memory."""
    return all(phase.spare >= 0 for phase in phases_of(job))


def _training_phase(job: Job) -> Phase:
    """Estimate a GPU's memory during the largest forward and backward pass."""
    trainer, tokens = job.trainer, max(job.micro_batch_tokens, job.longest_trained)
    recomputed = trainer.recomputed(tokens, job.gpu_bytes)
    parts = trainer.fixed | {"activations": trainer.activations(tokens, recomputed)}
    note = f"A pass of {tokens:,} tokens recomputes {recomputed} of {job.shape.layers} layers."
    if recomputed < trainer.max_recomputed:
        least = sum(trainer.fixed.values()) + trainer.activations(tokens, trainer.max_recomputed)
        note += f" Recomputing all, the total is {least / GIB:.1f} GiB."
    return Phase("training", parts, job.gpu_bytes - trainer.needed(tokens, trainer.max_recomputed), note)


def _weight_sync_phase(job: Job, recipe: Recipe) -> Phase:
    """Estimate a shared GPU's memory while new weights are sent to vLLM.

    A stream needs the policy's weights on the GPU beside vLLM's. Going through a folder needs only vLLM's.
    """
    shape, size = job.shape, job.shape.parameters * job.itemsize
    tensor_parallel = recipe.rollout.vllm.tensor_parallel
    by_folder = job.trainer.overhead | {"vLLM's process": SLEEPING_VLLM_BYTES, "vLLM's weights": size / tensor_parallel}
    in_transit = bytes_in_transit(size, max(shape.head_parameters, shape.largest_layer) * job.itemsize)
    policy = 0 if recipe.train.offload == "all" else size * zero_share(recipe.train, job.ranks, from_stage=3)
    parts = {"the policy's weights": policy} | by_folder | {"weights in transit": in_transit}
    note = ""
    if recipe.rollout.weight_sync == "folder":
        parts = by_folder
    elif recipe.rollout.weight_sync == "auto" and sum(parts.values()) > job.gpu_bytes:
        parts = by_folder
        note = "The GPU cannot hold both sides' weights, so they go through a folder, which is slower."
    return Phase("weight sync", parts, job.gpu_bytes - sum(parts.values()), note)


def _vllm_generation_phase(job: Job, recipe: Recipe) -> Phase:
    """Estimate a GPU's memory while vLLM generates.

    vLLM fills its share of the GPU with its cache, which must hold one sequence of the longest length.
    """
    config, shape = recipe.rollout.vllm, job.shape
    parts = (job.trainer.overhead if job.shares_gpus else {}) | {"vLLM's process": CONTEXT_BYTES}
    default = OWN_GPU_UTILIZATION
    if job.shares_gpus:
        free = job.gpu_bytes - sum(job.trainer.overhead.values())
        default = shared_utilization(GpuMemory(int(free), int(job.gpu_bytes)))
    share = utilization_flag(config.args) or default
    own = {
        "vLLM's weights": shape.parameters * job.itemsize / config.tensor_parallel,
        "vLLM's workspace": VLLM_WORKSPACE_BYTES,
    }
    cache = share * job.gpu_bytes - sum(own.values())
    tokens = max_model_len_flag(config.args) or job.longest_generated
    # Workers beyond the number of key heads hold copies.
    keys = tokens * shape.kv_cache_width * job.itemsize / min(config.tensor_parallel, shape.key_heads)
    sequence = shape.layers * (keys + 4 * shape.recurrent_state / config.tensor_parallel)
    parts |= own | {"vLLM's cache": max(cache, sequence)}
    note = f"A server takes {share:.0%} of {config.tensor_parallel} GPU{'s' if config.tensor_parallel > 1 else ''}. "
    note += _describe_capacity(cache, sequence, tokens)
    spare = cache - sequence
    if (left := job.gpu_bytes - sum(parts.values())) < 0:
        spare = min(spare, left)
    return Phase("generation" if job.shares_gpus else "generation on vLLM's own GPUs", parts, spare, note)


def _local_generation_phase(job: Job, recipe: Recipe) -> Phase:
    """Estimate a GPU's memory while the local engine generates. Its cache must hold the longest sequence."""
    rows = (
        auto_local_batch_size(job, recipe) if recipe.rollout.local_batch_size == "auto" else recipe.rollout.local_rows
    )
    parts = _beside_local_cache(job, recipe, rows, trains=True)
    cache, sequence = local_cache_bytes(job, recipe, rows), _local_sequence_bytes(job)
    parts["the local engine's cache"] = max(sequence, min(cache, rows * sequence))
    return Phase("generation", parts, cache - sequence, _describe_capacity(cache, sequence, job.longest_generated))


def auto_local_batch_size(job: Job, recipe: Recipe, recorded: int | None = None) -> int:
    """Choose `rollout.local_batch_size` for a GPU: the most rows that fit at their full length, or else the fewest.

    A resumed run keeps the `recorded` number while it fits, since another would change how the logits round.
    """
    sequence = _local_sequence_bytes(job)
    fitting = [rows for rows in AUTO_LOCAL_BATCH_SIZES if rows * sequence <= local_cache_bytes(job, recipe, rows)]
    if recorded and recorded in (*fitting, AUTO_LOCAL_BATCH_SIZES[0]):
        return recorded
    return max(fitting, default=AUTO_LOCAL_BATCH_SIZES[0])


def _local_sequence_bytes(job: Job) -> float:
    """Return the bytes that the longest sequence takes in the local engine's cache."""
    shape = job.shape
    return shape.layers * (job.longest_generated * 2 * shape.key_width * job.itemsize + 4 * shape.recurrent_state)


def local_cache_bytes(job: Job, recipe: Recipe, rows: int, trains: bool = True) -> float:
    """Return the most bytes that the local engine's key-value cache may take with a batch of `rows`.

    `trains` is False for `rlhf eval`. The limit is estimated and not measured, so that a resumed run gets the same one.
    """
    return USABLE * (job.gpu_bytes - sum(_beside_local_cache(job, recipe, rows, trains).values()))


def _beside_local_cache(job: Job, recipe: Recipe, rows: int, trains: bool) -> dict[str, float]:
    """Return the GPU bytes, by part, of everything but the cache while the local engine generates."""
    trainer, shape, train = job.trainer, job.shape, recipe.train
    size = shape.parameters * job.itemsize
    parts = {"weights": 0.0 if train.offload == "all" else size * zero_share(train, job.ranks, from_stage=3)}
    if trains:
        parts = trainer.resident | {"communication buffers": gradient_bucket_bytes(train, job.ranks, trainer.trained)}
    # The engine uses the trainer's own tensors, unless they are partitioned, offloaded or merged with an adapter.
    is_partitioned = zero_share(train, job.ranks, from_stage=3) < 1
    copies = train.offload == "all" or is_partitioned or bool(trains and recipe.model.lora)
    prefill = trainer.activations(job.micro_batch_tokens * train.sequence_parallel, shape.layers)
    logits = rows * shape.head_parameters / shape.hidden * LOCAL_BYTES_PER_LOGIT
    own = {"the local engine's weights": size if copies else 0, "the local engine's workspace": prefill + logits}
    return parts | trainer.overhead | own


def _describe_capacity(cache: float, sequence: float, tokens: int) -> str:
    count = max(0, int(cache / sequence))
    return f"The cache has room for {count:,} sequence{'' if count == 1 else 's'} of {tokens:,} tokens."


def host_bytes(job: Job) -> dict[str, float]:
    """Estimate a node's peak host memory in bytes by part: while loading models or while running, whichever is more."""
    recipe, shape = job.recipe, job.shape
    state = model_state_bytes(recipe, shape, job.ranks, job.itemsize)
    offloaded = sum(state.values()) - sum(job.trainer.resident.values())
    if job.shares_gpus:  # gradients are dropped
        offloaded += job.trainer.resident["weights"] + job.trainer.resident["optimizer"]
    running = {"the trainer's offloaded state": job.gpus * offloaded, "processes": job.gpus * PROCESS_BYTES}
    if isinstance(recipe, Recipe) and recipe.rollout.engine in ("auto", "vllm") and not recipe.rollout.urls:
        config = recipe.rollout.vllm
        servers = config.servers or (len(config.gpus) if config.gpus else job.gpus) // config.tensor_parallel
        running["processes"] += servers * (config.tensor_parallel + 1) * PROCESS_BYTES
        if job.shares_gpus and recipe.model.lora:  # a server that takes adapters keeps its base while it sleeps
            running["vLLM's weights"] = servers * shape.parameters * job.itemsize
    # Files are mapped, and ranks share the pages. Each has its own copy only of what it converts.
    if job.itemsize == 4:
        loading = {"float32 copies while loading": job.gpus * shape.parameters * 4.0}
    else:
        loading = {"experts, if loading stacks them": job.gpus * shape.expert_parameters * 2.0}
    loading["processes"] = job.gpus * PROCESS_BYTES
    return max(running, loading, key=lambda parts: sum(parts.values()))
