"""Estimates the trainer's memory on one GPU from the model's shape, and sizes micro-batches to it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import EngineConfig, Recipe
from rlhf.models.heads import CHUNK_LOGITS
from rlhf.models.shape import ModelShape, read_shape
from rlhf.rewards.gpus import reward_models_on_gpus
from rlhf.runtime.errors import InputError
from rlhf.trainer.settings import GPU_BUCKET

GIB = 2**30
GATHERED_PARAMETERS = 1e9  # DeepSpeed's default
USABLE = 0.85  # of the memory left for activations; the rest is lost between the allocator's blocks
# Allowances for what PyTorch's allocator does not count.
CONTEXT_BYTES = 0.75 * GIB  # a process's CUDA context, with its kernels
NCCL_BYTES = 1.25 * GIB
SLEEPING_VLLM_BYTES = 1.5 * GIB  # its context and its CUDA graphs
AUTO_MICRO_BATCH_TOKENS = range(4096, 32_768 + 1, 4096)
_OFFLOADED = {"none": (), "optimizer": ("gradients", "optimizer"), "all": ("weights", "gradients", "optimizer")}


def auto_micro_batch_tokens(recipe: AnyRecipe, shape: ModelShape, ranks: int, width: int, gpu_bytes: float) -> int:
    """Choose `train.micro_batch_tokens` for a GPU: the most that fit with no layer recomputed, or else the fewest.

    With `train.activation_checkpointing=true` every layer is recomputed anyway, so more tokens fit.
    """
    memory = TrainerMemory(recipe, shape, ranks, width)
    recomputed = shape.layers if recipe.train.activation_checkpointing else 0
    fitting = (tokens for tokens in AUTO_MICRO_BATCH_TOKENS if memory.needed(tokens, recomputed) <= gpu_bytes)
    return max(fitting, default=AUTO_MICRO_BATCH_TOKENS[0])


def micro_batch_fits(
    recipe: AnyRecipe, shape: ModelShape, ranks: int, width: int, gpu_bytes: float, tokens: int
) -> bool:
    """True if a micro-batch of `tokens` fits with as many layers recomputed as the recipe allows."""
    memory = TrainerMemory(recipe, shape, ranks, width)
    return memory.needed(tokens, memory.most_recomputed) <= gpu_bytes


@dataclass(frozen=True)
class TrainerMemory:
    """The bytes on the trainer's fullest GPU during an update. `tokens` are those of a sequence-parallel group."""

    recipe: AnyRecipe
    shape: ModelShape
    ranks: int
    width: int  # bytes of a weight

    @cached_property
    def trained(self) -> int:
        """The trained parameters of one model."""
        return trained_parameters(self.recipe, self.shape)

    @cached_property
    def resident(self) -> dict[str, float]:
        return resident_bytes(self.recipe, self.shape, self.ranks, self.width)

    @cached_property
    def overhead(self) -> dict[str, float]:
        """What stays on the GPU even while the trainer's models are in host memory."""
        rewards = self.recipe.rewards if isinstance(self.recipe, Recipe) else []
        beside = 0.0
        for model in reward_models_on_gpus(rewards):
            with suppress(InputError):  # whether a reward model loads is for its verifier to say, on rank 0
                beside += model.size + CONTEXT_BYTES if model.shares(self.ranks) else 0
        return {"CUDA and NCCL": CONTEXT_BYTES + (NCCL_BYTES if self.ranks > 1 else 0), "reward models": beside}

    @cached_property
    def fixed(self) -> dict[str, float]:
        """Everything but the activations."""
        train = self.recipe.train
        parts = pass_bytes(self.shape, train, self.width, self.ranks, self.trained, train.compile is not False)
        if has_critic(self.recipe):  # it has a bucket of its own
            parts["communication buffers"] += bucket_bytes(self.trained)
        sleeping = SLEEPING_VLLM_BYTES if shares_gpus_with_vllm(self.recipe, self.ranks) else 0
        return self.resident | parts | self.overhead | {"vLLM, asleep": sleeping}

    @property
    def most_recomputed(self) -> int:
        return 0 if self.recipe.train.activation_checkpointing is False else self.shape.layers

    def activations(self, tokens: int, recomputed: int) -> float:
        return activation_bytes(self.shape, self.recipe.train, self._on_a_rank(tokens), recomputed, self.width)

    def needed(self, tokens: int, recomputed: int) -> float:
        """The smallest GPU that holds such a pass, with what the allocator loses."""
        return sum(self.fixed.values()) + self.activations(tokens, recomputed) / USABLE

    def recomputed(self, tokens: int, gpu_bytes: float) -> int:
        """The layers that a run recomputes on such a GPU."""
        train, free = self.recipe.train, gpu_bytes - sum(self.fixed.values())
        if train.activation_checkpointing is not None:
            return self.most_recomputed
        return layers_to_recompute(self.shape, train, self._on_a_rank(tokens), free, self.width)

    def _on_a_rank(self, tokens: int) -> int:
        return math.ceil(tokens / self.recipe.train.sequence_parallel)


def shares_gpus_with_vllm(recipe: AnyRecipe, ranks: int) -> bool:
    """True if the run starts vLLM on the trainer's GPUs. An unresolved `rollout.engine=auto` counts as vLLM."""
    if not isinstance(recipe, Recipe) or recipe.rollout.engine in ("local", "replay") or recipe.rollout.urls:
        return False
    gpus = recipe.rollout.vllm.gpus
    return not gpus or (max(gpus) < ranks and not recipe.rollout.max_staleness)


def has_critic(recipe: AnyRecipe) -> bool:
    return isinstance(recipe, Recipe) and recipe.algorithm.spec.needs_critic


def trained_parameters(recipe: AnyRecipe, shape: ModelShape) -> int:
    return shape.adapter_parameters(recipe.model.lora) if recipe.model.lora else shape.parameters


def model_state_bytes(recipe: AnyRecipe, shape: ModelShape, ranks: int, width: int) -> dict[str, float]:
    """A rank's share of the policy, and of any reference, critic and teachers, on its GPU or offloaded."""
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
    optimizer_width = (4 if width < 4 else 0) + (8 if recipe.optimizer.name == "adamw" else 0)
    return {
        "weights": parameters * width * zero_share(recipe.train, ranks, from_stage=3),
        "gradients": trained * 4 * zero_share(recipe.train, ranks, from_stage=2),
        "optimizer": trained * optimizer_width * zero_share(recipe.train, ranks, from_stage=1),
    }


_companion_shape = cache(read_shape)  # a search for settings that fit asks many times


def resident_bytes(recipe: AnyRecipe, shape: ModelShape, ranks: int, width: int) -> dict[str, float]:
    """The part of `model_state_bytes` that `train.offload` leaves on the GPU."""
    offloaded = _OFFLOADED[recipe.train.offload]
    state = model_state_bytes(recipe, shape, ranks, width)
    return {name: 0.0 if name in offloaded else size for name, size in state.items()}


def zero_share(train: EngineConfig, ranks: int, from_stage: int) -> float:
    """The share that one rank holds of what ZeRO partitions from that stage on."""
    return 1 / ranks if train.zero_stage >= from_stage else 1.0


def kept_by_a_layer(shape: ModelShape, train: EngineConfig, width: int) -> float:
    """What a layer keeps for each token unless it is recomputed, in numbers of `width` bytes."""
    kept = shape.kept + shape.kept_float32 * 4 / width
    if train.sequence_parallel > 1:  # Ulysses keeps the output in both layouts, and may repeat key heads
        kept += 3 * shape.query_width - 2 * shape.key_width
    return kept


def activation_bytes(shape: ModelShape, train: EngineConfig, tokens: float, recomputed: int, width: int) -> float:
    """At the peak of a pass, when one layer's temporaries and gradients exist too."""
    kept = kept_by_a_layer(shape, train, width)
    return tokens * width * ((shape.layers - recomputed + 2) * kept + (recomputed + 4) * shape.hidden + shape.routed)


def layers_to_recompute(shape: ModelShape, train: EngineConfig, tokens: int, room: float, width: int) -> int:
    excess = activation_bytes(shape, train, tokens, 0, width) - room * USABLE
    saving = tokens * width * (kept_by_a_layer(shape, train, width) - shape.hidden)
    return min(shape.layers, max(0, math.ceil(excess / saving)))


def bucket_bytes(trained: int) -> int:
    """The buffer in which DeepSpeed reduces gradients."""
    return 4 * min(trained, GPU_BUCKET)


def pass_bytes(
    shape: ModelShape, train: EngineConfig, width: int, ranks: int, trained: int, compiled: bool
) -> dict[str, float]:
    """What a pass needs whatever its number of tokens, for a model with `trained` parameters."""
    # The compiled head holds a chunk's logits and their gradient. The eager one holds float32 copies too.
    logits = CHUNK_LOGITS["cuda"] * (2 * width if compiled else width + 12) if shape.has_logits else 0
    trains_head = trained >= shape.parameters
    gathered = 0.0
    if train.zero_stage == 3 and (ranks > 1 or train.offload == "all"):  # a lone rank uses its partition in place
        # A layer is gathered whole, with all its experts, while the next one arrives.
        gathered = min(shape.parameters, max(GATHERED_PARAMETERS, 2 * shape.largest_layer))
    # A layer's gradient is whole until it is reduced, in float32. Below stage 2 so is the model's.
    unreduced = min(trained, shape.largest_layer) * (width + 4)
    if train.zero_stage < 2 and width < 4:
        unreduced += trained * width
    return {
        "logits and the head's gradient": logits + (shape.head_parameters * (width + 4) if trains_head else 0),
        "communication buffers": gathered * width + unreduced + bucket_bytes(trained),
    }
