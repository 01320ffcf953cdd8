"""Estimates of the trainer's memory on one GPU, and the micro-batch size and activation checkpointing that fit it.

`ranks` is the number of trainer processes, and `itemsize` the bytes of one weight in the compute dtype.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from rlhf.config.recipe import AnyRecipe, EngineConfig, Recipe
from rlhf.models.heads import CHUNK_LOGITS
from rlhf.models.shape import ModelShape, read_shape
from rlhf.rewards.embedded import reward_models_on_gpus
from rlhf.runtime.errors import InputError

GIB = 2**30
GPU_BUCKET, CPU_BUCKET = 500_000_000, 2**22  # gradient elements reduced at once; the first is DeepSpeed's default
GATHERED_PARAMETERS = 1e9  # the most that ZeRO-3 holds gathered at once, by DeepSpeed's default
USABLE = 0.85  # the share of free memory that activations can use; the rest is lost to fragmentation
# Allowances for what PyTorch's allocator does not count.
CONTEXT_BYTES = 0.75 * GIB  # a process's CUDA context, with its kernels
NCCL_BYTES = 1.25 * GIB
SLEEPING_VLLM_BYTES = 1.5 * GIB  # its context and its CUDA graphs
AUTO_MICRO_BATCH_TOKENS = range(4096, 32_768 + 1, 4096)
_OFFLOADED = {"none": (), "optimizer": ("gradients", "optimizer"), "all": ("weights", "gradients", "optimizer")}


def auto_micro_batch_tokens(recipe: AnyRecipe, shape: ModelShape, ranks: int, itemsize: int, gpu_bytes: float) -> int:
    """Choose `train.micro_batch_tokens` for a GPU: the most that fit with no layer recomputed, or else the fewest.

    With `train.activation_checkpointing=true` every layer is recomputed anyway, so more tokens fit.
    """
    memory = TrainerMemory(recipe, shape, ranks, itemsize)
    recomputed = shape.layers if recipe.train.activation_checkpointing else 0
    fitting = (tokens for tokens in AUTO_MICRO_BATCH_TOKENS if memory.needed(tokens, recomputed) <= gpu_bytes)
    return max(fitting, default=AUTO_MICRO_BATCH_TOKENS[0])


def micro_batch_fits(
    recipe: AnyRecipe, shape: ModelShape, ranks: int, itemsize: int, gpu_bytes: float, tokens: int
) -> bool:
    """Return True if a micro-batch of `tokens` fits the GPU with as many layers recomputed as the recipe allows."""
    memory = TrainerMemory(recipe, shape, ranks, itemsize)
    return memory.needed(tokens, memory.max_recomputed) <= gpu_bytes


@dataclass(frozen=True)
class TrainerMemory:
    """An estimate of the bytes on the trainer's fullest GPU during an update.

    `tokens` is the size of a micro-batch before sequence parallelism splits it, and `recomputed` the number of layers
    under activation checkpointing.
    """

    recipe: AnyRecipe
    shape: ModelShape
    ranks: int
    itemsize: int  # bytes of a weight

    @cached_property
    def trained(self) -> int:
        """The number of trained parameters in one model."""
        return trained_parameters(self.recipe, self.shape)

    @cached_property
    def resident(self) -> dict[str, float]:
        """The bytes of the weights, gradients and optimizer state that stay on the GPU."""
        return resident_bytes(self.recipe, self.shape, self.ranks, self.itemsize)

    @cached_property
    def overhead(self) -> dict[str, float]:
        """The bytes of CUDA, NCCL and reward models, which stay on the GPU even while the trainer is offloaded."""
        rewards = self.recipe.rewards if isinstance(self.recipe, Recipe) else []
        reward_bytes = 0.0
        for model in reward_models_on_gpus(rewards):
            with suppress(InputError):  # whether a reward model loads is for its verifier to say, on rank 0
                reward_bytes += model.size + CONTEXT_BYTES if model.shares(self.ranks) else 0
        return {"CUDA and NCCL": CONTEXT_BYTES + (NCCL_BYTES if self.ranks > 1 else 0), "reward models": reward_bytes}

    @cached_property
    def fixed(self) -> dict[str, float]:
        """The GPU bytes that do not depend on the micro-batch's size, as {use: bytes}: all but the activations."""
        train = self.recipe.train
        parts = pass_bytes(self.shape, train, self.itemsize, self.ranks, self.trained, train.compile is not False)
        if has_critic(self.recipe):  # it has a bucket of its own
            parts["communication buffers"] += gradient_bucket_bytes(train, self.ranks, self.trained)
        sleeping = SLEEPING_VLLM_BYTES if shares_gpus_with_vllm(self.recipe, self.ranks) else 0
        return self.resident | parts | self.overhead | {"vLLM, asleep": sleeping}

    @property
    def max_recomputed(self) -> int:
        """The number of layers that the recipe allows to be recomputed: all, or none."""
        return 0 if self.recipe.train.activation_checkpointing is False else self.shape.layers

    def activations(self, tokens: int, recomputed: int) -> float:
        """Return a rank's peak activation bytes for a micro-batch of `tokens`, with `recomputed` layers recomputed."""
        return activation_bytes(self.shape, self.recipe.train, self._tokens_per_rank(tokens), recomputed, self.itemsize)

    def needed(self, tokens: int, recomputed: int) -> float:
        """Return the GPU bytes needed to train on a micro-batch of `tokens`, allowing for fragmentation."""
        return sum(self.fixed.values()) + self.activations(tokens, recomputed) / USABLE

    def recomputed(self, tokens: int, gpu_bytes: float) -> int:
        """Return how many layers a run recomputes for a micro-batch of `tokens` on a GPU of `gpu_bytes`."""
        train, free = self.recipe.train, gpu_bytes - sum(self.fixed.values())
        if train.activation_checkpointing is not None:
            return self.max_recomputed
        return layers_to_recompute(self.shape, train, self._tokens_per_rank(tokens), free, self.itemsize)

    def _tokens_per_rank(self, tokens: int) -> int:
        return math.ceil(tokens / self.recipe.train.sequence_parallel)


def shares_gpus_with_vllm(recipe: AnyRecipe, ranks: int) -> bool:
    """Return True if the run starts vLLM on the trainer's GPUs. An unresolved `rollout.engine=auto` counts as vLLM."""
    if not isinstance(recipe, Recipe) or recipe.rollout.engine in ("local", "replay") or recipe.rollout.urls:
        return False
    gpus = recipe.rollout.vllm.gpus
    return not gpus or (max(gpus) < ranks and not recipe.rollout.max_staleness)


def has_critic(recipe: AnyRecipe) -> bool:
    """Return True if the recipe's algorithm trains a value model."""
    return isinstance(recipe, Recipe) and recipe.algorithm.spec.needs_critic


def trained_parameters(recipe: AnyRecipe, shape: ModelShape) -> int:
    """Count the parameters that are trained in one model: the adapter's with LoRA, and otherwise all."""
    return shape.adapter_parameters(recipe.model.lora) if recipe.model.lora else shape.parameters


def model_state_bytes(recipe: AnyRecipe, shape: ModelShape, ranks: int, itemsize: int) -> dict[str, float]:
    """Return one rank's bytes of weights, gradients and optimizer state, whether on its GPU or offloaded.

    They cover the policy and any reference, critic and teachers.
    """
    algorithm, lora = recipe.algorithm, recipe.model.lora

    def companion(name: str | None, key: str) -> ModelShape:
        return _companion_shape(name, f"algorithm.{key}") if name and name != recipe.model.name else shape

    trained_models, frozen_models = [shape], []
    if algorithm.needs_reference and (algorithm.reference_model or not lora or lora.reuse):
        frozen_models.append(companion(algorithm.reference_model, "reference_model"))
    if isinstance(recipe, Recipe):
        frozen_models += [companion(name, "teachers") for name in set(recipe.algorithm.teachers.values())]
        if has_critic(recipe):
            trained_models.append(companion(recipe.algorithm.critic_model, "critic_model"))
    parameters = sum(model.parameters for model in trained_models + frozen_models)
    trained = sum(trained_parameters(recipe, model) for model in trained_models)
    optimizer_itemsize = (4 if itemsize < 4 else 0) + (8 if recipe.optimizer.name == "adamw" else 0)
    return {
        "weights": parameters * itemsize * zero_share(recipe.train, ranks, from_stage=3),
        "gradients": trained * 4 * zero_share(recipe.train, ranks, from_stage=2),
        "optimizer": trained * optimizer_itemsize * zero_share(recipe.train, ranks, from_stage=1),
    }


_companion_shape = cache(read_shape)  # a search for settings that fit asks many times


def resident_bytes(recipe: AnyRecipe, shape: ModelShape, ranks: int, itemsize: int) -> dict[str, float]:
    """Return one rank's bytes of weights, gradients and optimizer state that `train.offload` leaves on the GPU."""
    offloaded = _OFFLOADED[recipe.train.offload]
    state = model_state_bytes(recipe, shape, ranks, itemsize)
    return {name: 0.0 if name in offloaded else size for name, size in state.items()}


def zero_share(train: EngineConfig, ranks: int, from_stage: int) -> float:
    """Return the fraction that one rank holds of a state that ZeRO partitions at stage `from_stage` and above."""
    return 1 / ranks if train.zero_stage_on(ranks) >= from_stage else 1.0


def saved_per_layer(shape: ModelShape, train: EngineConfig, itemsize: int) -> float:
    """Return the activations per token that one layer saves for backward, in elements of `itemsize` bytes."""
    saved = shape.saved_width + shape.saved_float32_width * 4 / itemsize
    if train.sequence_parallel > 1:  # Ulysses keeps the output in both layouts, and may repeat key heads
        saved += 3 * shape.query_width - 2 * shape.key_width
    return saved


def activation_bytes(shape: ModelShape, train: EngineConfig, tokens: float, recomputed: int, itemsize: int) -> float:
    """Return the peak activation bytes of a pass over `tokens` on one rank, with `recomputed` layers recomputed.

    The peak includes one layer's temporaries and gradients.
    """
    saved = saved_per_layer(shape, train, itemsize)
    return (
        tokens
        * itemsize
        * ((shape.layers - recomputed + 2) * saved + (recomputed + 4) * shape.hidden + shape.expert_width)
    )


def layers_to_recompute(shape: ModelShape, train: EngineConfig, tokens: int, free_bytes: float, itemsize: int) -> int:
    """Return the fewest layers to recompute so that the activations of `tokens` fit in `free_bytes`, or else all."""
    excess = activation_bytes(shape, train, tokens, 0, itemsize) - free_bytes * USABLE
    saving = tokens * itemsize * (saved_per_layer(shape, train, itemsize) - shape.hidden)
    return min(shape.layers, max(0, math.ceil(excess / saving)))


def gradient_bucket_bytes(train: EngineConfig, ranks: int, trained: int) -> int:
    """Return the size of the float32 buffer in which DeepSpeed reduces the gradients of `trained` parameters."""
    return 4 * min(trained, GPU_BUCKET) if train.zero_stage_on(ranks) else 0


def pass_bytes(
    shape: ModelShape, train: EngineConfig, itemsize: int, ranks: int, trained: int, compiled: bool
) -> dict[str, float]:
    """Return the GPU memory of a forward and backward pass that does not depend on its tokens, as {use: bytes}.

    That is a chunk of logits, the head's gradient and ZeRO's buffers, for a model with `trained` trained parameters.
    """
    # The compiled head holds a chunk's logits and their gradient. The eager one holds float32 copies too.
    logits = CHUNK_LOGITS["cuda"] * (2 * itemsize if compiled else itemsize + 12) if shape.has_logits else 0
    trains_head = trained >= shape.parameters
    gathered = 0.0
    stage = train.zero_stage_on(ranks)
    if stage == 3 and (ranks > 1 or train.offload == "all"):  # a lone rank uses its partition in place
        # A layer is gathered whole, with all its experts, while the next one arrives.
        gathered = min(shape.parameters, max(GATHERED_PARAMETERS, 2 * shape.largest_layer))
    # A layer's gradient is whole until it is reduced, in float32. At stage 1 so is the model's.
    unreduced = min(trained, shape.largest_layer) * (itemsize + 4)
    if stage == 1 and itemsize < 4:
        unreduced += trained * itemsize
    return {
        "logits and the head's gradient": logits + (shape.head_parameters * (itemsize + 4) if trains_head else 0),
        "communication buffers": gathered * itemsize + unreduced + gradient_bucket_bytes(train, ranks, trained),
    }
