"""A job's memory on given hardware: on a GPU during training, weight sync and generation, and on the host."""

import math
from collections.abc import Sequence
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
    has_critic,
    model_state_bytes,
    shares_gpus_with_vllm,
    zero_share,
)
from rlhf.memory.vllm_budget import (
    BOTH_MOVE,
    OWN_GPU_UTILIZATION,
    SLEEP_MODE,
    UNREAD_SIZE_FLAGS,
    GpuMemory,
    Sharing,
    bytes_in_transit,
    cache_bytes_flag,
    has_flag,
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
SATURATING_ROWS = 256  # with about this many sequences, decoding is bound by arithmetic and not by reading the weights
VLLM_MAX_ROWS = 1024  # its default --max-num-seqs on an H100
ASSUMED_PROMPT_TOKENS = 1024  # for a round's cache without `data.max_prompt_tokens`; longer prompts wait their turn
SHARING_MARGIN = 0.05  # of a GPU, which must be left over for the estimates' errors if nothing is to move
LOCAL_BYTES_PER_LOGIT = 24  # the local engine samples from float32 logprobs and their float64 running sum
AUTO_LOCAL_BATCH_SIZES = (64, 128, 256, 512)

PROCESS_BYTES = 3 * GIB  # an allowance for Python with PyTorch and CUDA's libraries


@dataclass(frozen=True)
class Phase:
    """The estimated memory of the fullest GPU in training, weight sync or generation. `parts` has bytes by use."""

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
        With `nodes`, `gpus` counts those of one node. `gpu_bytes` is the memory of one GPU.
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

    @cached_property
    def sharing(self) -> Sharing:
        """Whether vLLM sleeps and whether the trainer offloads. It means something only if `shares_gpus`."""
        if isinstance(self.recipe, Recipe) and self.shares_gpus:
            return choose_sharing(self, self.recipe)
        return BOTH_MOVE

    @property
    def longest_trained(self) -> int:
        """The most tokens in one training sample or pair, by the recipe's limits. A limit that is unset counts as 0."""
        recipe = self.recipe
        if isinstance(recipe, OfflineRecipe):
            return (recipe.data.max_tokens or 0) * (2 if recipe.algorithm.spec.reads_pairs else 1)
        return self._sample_tokens(recipe, recipe.training_keys)

    @property
    def longest_generated(self) -> int:
        """The most tokens in one sequence of an RL recipe's training or evaluation, at most the model's context.

        The prompt counts as `data.max_prompt_tokens`, or as 0 if that is unset.
        """
        recipe = self.recipe
        assert isinstance(recipe, Recipe)
        return max(self.longest_trained, self._sample_tokens(recipe, recipe.data.eval_keys or recipe.training_keys))

    def _sample_tokens(self, recipe: Recipe, source_keys: Sequence[str | None]) -> int:
        tokens = (recipe.data.max_prompt_tokens or 0) + _response_tokens(recipe, source_keys)
        return min(tokens, context_length(self.shape.backbone.config))


def _response_tokens(recipe: Recipe, source_keys: Sequence[str | None]) -> int:
    """Return the most tokens that follow a prompt of these sources: sampled ones, and any environment's replies."""

    def tokens_of(key: str | None) -> int:
        environment = recipe.environment_of(key)
        replies = (environment.max_turns - 1) * environment.max_reply_tokens if environment else 0
        return recipe.response_limit(key)[1] + replies

    return max(map(tokens_of, source_keys))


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
    """Return True if the job is estimated to fit its GPUs in training, weight sync and generation.

    That allows for the most recomputation and a cache of one sequence. Host memory is not checked.
    """
    return all(phase.spare >= 0 for phase in phases_of(job))


def _training_phase(job: Job) -> Phase:
    """Estimate a GPU's memory during the largest forward and backward pass."""
    trainer, tokens = job.trainer, max(job.micro_batch_tokens, job.longest_trained)
    recomputed = trainer.recomputed(tokens, job.gpu_bytes)
    parts = trainer.fixed | {"activations": trainer.activations(tokens, recomputed)}
    if not job.sharing.vllm_sleeps:
        parts |= {"vLLM, asleep": 0, "vLLM, awake": _awake_vllm_bytes(job)}
    note = f"A pass of {tokens:,} tokens recomputes {recomputed} of {job.shape.layers} layers."
    if recomputed < trainer.max_recomputed:
        least = sum(parts.values()) - parts["activations"] + trainer.activations(tokens, trainer.max_recomputed)
        note += f" Recomputing all, the total is {least / GIB:.1f} GiB."
    return Phase("training", parts, job.gpu_bytes - trainer.needed(tokens, trainer.max_recomputed), note)


def _weight_sync_phase(job: Job, recipe: Recipe) -> Phase:
    """Estimate a shared GPU's memory while new weights are sent to vLLM.

    A stream needs the policy's weights on the GPU beside vLLM's. Going through a folder needs only vLLM's.
    """
    size = job.shape.parameters * job.itemsize
    server = {"vLLM's process": SLEEPING_VLLM_BYTES, "vLLM's weights": size / recipe.rollout.vllm.tensor_parallel}
    if not job.sharing.vllm_sleeps:
        server = {"vLLM, awake": _awake_vllm_bytes(job)}
    by_folder = _beside_vllm(job, job.sharing.trainer_offloads) | server
    policy = 0.0
    if job.sharing.trainer_offloads and recipe.train.offload != "all":
        policy = size * zero_share(recipe.train, job.ranks, from_stage=3)
    parts = {"the policy's weights": policy} | by_folder | {"weights in transit": _transit_bytes(job)}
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
    config, own = recipe.rollout.vllm, _vllm_without_cache(job, recipe)
    trainer, default = {}, OWN_GPU_UTILIZATION * job.gpu_bytes
    if job.shares_gpus:
        trainer = _beside_vllm(job, job.sharing.trainer_offloads)
        default = job.sharing.server_bytes or _left_for_vllm(job, trainer)
    server = _server_bytes_given(job, recipe) or default
    share, cache = server / job.gpu_bytes, server - sum(own.values())
    tokens = max_model_len_flag(config.args) or job.longest_generated
    sequence = _vllm_cache_bytes(job, recipe, tokens, rows=1)
    parts = trainer | {"vLLM's process": CONTEXT_BYTES} | own | {"vLLM's cache": max(cache, sequence)}
    note = f"A server takes {share:.0%} of {config.tensor_parallel} GPU{'s' if config.tensor_parallel > 1 else ''}. "
    note += _describe_capacity(cache, sequence, tokens)
    spare = cache - sequence
    if (left := job.gpu_bytes - sum(parts.values())) < 0:
        spare = min(spare, left)
    return Phase("generation" if job.shares_gpus else "generation on vLLM's own GPUs", parts, spare, note)


def choose_sharing(job: Job, recipe: Recipe, taken: float = 0.0) -> Sharing:
    """Decide how the trainer and vLLM share GPUs: both stay resident, or vLLM sleeps, or the trainer offloads too.

    The trainer comes first: to keep vLLM awake, no micro-batch is made smaller and no further layer is recomputed.
    `taken` is the bytes of each GPU that the job cannot have, such as those of other processes.
    The first of the three plans that fits is chosen, where vLLM's cache must be large enough for full speed.
    """
    args = recipe.rollout.vllm.args
    if has_flag(args, *UNREAD_SIZE_FLAGS):
        return BOTH_MOVE
    given = _server_bytes_given(job, recipe)
    needed = given or sum(_vllm_without_cache(job, recipe).values()) + _useful_cache_bytes(job, recipe)
    spare = job.gpu_bytes - taken - _trainer_peak_bytes(job, recipe) - _transit_bytes(job) - CONTEXT_BYTES - needed
    if spare >= SHARING_MARGIN * job.gpu_bytes and not has_flag(args, SLEEP_MODE):
        # Either side may need more than its estimate, so each gets half of what is left.
        return Sharing(vllm_sleeps=False, trainer_offloads=False, server_bytes=given or needed + spare / 2)
    left = _left_for_vllm(job, _beside_vllm(job, offloaded=False) | {"other processes": taken})
    if needed + _transit_bytes(job) <= left:
        return Sharing(vllm_sleeps=True, trainer_offloads=False, server_bytes=given or left)
    return BOTH_MOVE


def _trainer_peak_bytes(job: Job, recipe: Recipe) -> float:
    """Return the GPU bytes that the trainer needs for its micro-batches, and for the longest sample that may come."""
    trainer, tokens = job.trainer, max(job.micro_batch_tokens, job.longest_trained)
    longest = job.longest_trained if recipe.data.max_prompt_tokens else _vllm_context(job, recipe)
    usual = trainer.needed(tokens, trainer.recomputed(tokens, job.gpu_bytes))
    return max(usual, trainer.needed(longest, trainer.max_recomputed)) - trainer.fixed["vLLM, asleep"]


def _useful_cache_bytes(job: Job, recipe: Recipe) -> float:
    """Return the KV cache bytes on each GPU for a server's share of one step's samples, or enough to keep it busy.

    It also holds one sequence of the whole context, since vLLM would shorten its context to fit a smaller cache.
    """
    rollout, context = recipe.rollout, _vllm_context(job, recipe)
    prompt = min(recipe.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS, context)
    groups_on_a_server = math.ceil(rollout.prompts_per_step / (job.nodes * _servers_per_node(job, recipe)))
    rounds: list[tuple[int, int, Sequence[str | None]]]
    rounds = [(groups_on_a_server * rollout.samples_per_prompt, rollout.samples_per_prompt, recipe.training_keys)]
    if recipe.data.eval:  # a held-out set is usually large enough to saturate
        rounds.append((SATURATING_ROWS, max(recipe.eval.samples_per_prompt, 1), recipe.data.eval_keys))
    sizes = [_vllm_cache_bytes(job, recipe, context, rows=1)]
    if recurrent := job.shape.recurrent_layers:
        # vLLM does not start without a block for each row that it may run. A block has the states of as many recurrent
        # layers as there are other layers.
        blocks_per_row = max(recurrent // max(job.shape.layers - recurrent, 1), 1)
        sizes.append(_vllm_cache_bytes(job, recipe, 0, math.ceil(VLLM_MAX_ROWS / blocks_per_row)))
    for samples, group_size, source_keys in rounds:
        rows, response = min(samples, SATURATING_ROWS), min(_response_tokens(recipe, source_keys), context)
        prompts = math.ceil(rows / group_size) * prompt  # a group shares its prompt's blocks
        sizes.append(_vllm_cache_bytes(job, recipe, prompts + rows * response, rows))
    return max(sizes)


def _vllm_context(job: Job, recipe: Recipe) -> int:
    return max_model_len_flag(recipe.rollout.vllm.args) or context_length(job.shape.backbone.config)


def _servers_per_node(job: Job, recipe: Recipe) -> int:
    config = recipe.rollout.vllm
    return config.servers or max((len(config.gpus) if config.gpus else job.gpus) // config.tensor_parallel, 1)


def _vllm_cache_bytes(job: Job, recipe: Recipe, tokens: int, rows: int) -> float:
    """Return the bytes on each of a server's GPUs that cache `tokens` in all, which belong to `rows` sequences."""
    shape, workers = job.shape, recipe.rollout.vllm.tensor_parallel
    # Workers beyond the number of key heads hold copies.
    keys = tokens * shape.kv_cache_width * job.itemsize / min(workers, shape.key_heads)
    return shape.layers * (keys + rows * 4 * shape.recurrent_state / workers)


def _vllm_without_cache(job: Job, recipe: Recipe) -> dict[str, float]:
    weights = job.shape.parameters * job.itemsize / recipe.rollout.vllm.tensor_parallel
    return {"vLLM's weights": weights, "vLLM's workspace": VLLM_WORKSPACE_BYTES}


def _server_bytes_given(job: Job, recipe: Recipe) -> float | None:
    """Return the bytes that `rollout.vllm.args` give a server on each GPU, or None if they leave that to the run."""
    share, cache = utilization_flag(recipe.rollout.vllm.args), cache_bytes_flag(recipe.rollout.vllm.args)
    if cache:  # vLLM then sizes nothing by the share
        return cache + sum(_vllm_without_cache(job, recipe).values())
    return share * job.gpu_bytes if share else None


def _awake_vllm_bytes(job: Job) -> float:
    assert job.sharing.server_bytes
    return CONTEXT_BYTES + job.sharing.server_bytes


def _beside_vllm(job: Job, offloaded: bool) -> dict[str, float]:
    """Return the GPU bytes, by use, that the trainer holds between updates. If `offloaded`, that is only overhead."""
    trainer = job.trainer
    if offloaded:
        return trainer.overhead
    buckets = (1 + has_critic(job.recipe)) * gradient_bucket_bytes(job.recipe.train, job.ranks, trainer.trained)
    return {"the trainer's state": sum(trainer.resident.values()) + buckets} | trainer.overhead


def _left_for_vllm(job: Job, held: dict[str, float]) -> float:
    """Return the bytes that a server which sleeps may take on a GPU, beside what is `held` there."""
    free = job.gpu_bytes - sum(held.values())
    return shared_utilization(GpuMemory(int(free), int(job.gpu_bytes))) * job.gpu_bytes


def _transit_bytes(job: Job) -> int:
    """Return the GPU bytes of the temporary copies that streaming the policy's weights to vLLM makes at one time."""
    shape = job.shape
    largest = max(shape.head_parameters, shape.largest_layer)
    return bytes_in_transit(shape.parameters * job.itemsize, largest * job.itemsize)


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
    It is negative if the rest of the job already overfills the GPU.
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
    """Estimate a node's peak host memory as {use: bytes}: while loading models or while running, whichever is more."""
    recipe, shape = job.recipe, job.shape
    state = model_state_bytes(recipe, shape, job.ranks, job.itemsize)
    offloaded = sum(state.values()) - sum(job.trainer.resident.values())
    if job.shares_gpus and job.sharing.trainer_offloads:  # gradients are dropped
        offloaded += job.trainer.resident["weights"] + job.trainer.resident["optimizer"]
    running = {"the trainer's offloaded state": job.gpus * offloaded, "processes": job.gpus * PROCESS_BYTES}
    if isinstance(recipe, Recipe) and recipe.rollout.engine in ("auto", "vllm") and not recipe.rollout.urls:
        config = recipe.rollout.vllm
        servers = _servers_per_node(job, recipe)
        running["processes"] += servers * (config.tensor_parallel + 1) * PROCESS_BYTES
        if job.shares_gpus and job.sharing.vllm_sleeps and recipe.model.lora:  # it keeps the adapters' base there
            running["vLLM's weights"] = servers * shape.parameters * job.itemsize
    # Files are mapped, and ranks share the pages. Each has its own copy only of what it converts.
    if job.itemsize == 4:
        loading = {"float32 copies while loading": job.gpus * shape.parameters * 4.0}
    else:
        loading = {"experts, if loading stacks them": job.gpus * shape.expert_parameters * 2.0}
    loading["processes"] = job.gpus * PROCESS_BYTES
    return max(running, loading, key=lambda parts: sum(parts.values()))
