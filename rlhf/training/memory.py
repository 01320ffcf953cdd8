"""Estimates a run's memory from the model's config alone."""

import math

from transformers import AutoConfig

from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import EngineConfig, Recipe
from rlhf.models.hub import described_in
from rlhf.models.pretrained import locate_weights
from rlhf.models.shape import ModelShape
from rlhf.rewards.gpus import reward_models_on_gpus
from rlhf.runtime.errors import InputError, first_line

GIB = 2**30
LOGITS_AT_A_TIME = 2**28
GATHERED_PARAMETERS, BUCKET_PARAMETERS = 1e9, 5e8  # DeepSpeed's defaults
USABLE = 0.85  # of the room for activations; the rest is lost between the allocator's blocks


def resident_bytes(recipe: AnyRecipe, shape: ModelShape, ranks: int, width: int) -> dict[str, float]:
    """What stays on a device between steps, at `width` bytes a weight. All models count as the policy's size."""
    train, algorithm, lora = recipe.train, recipe.algorithm, recipe.model.lora
    trained_models, frozen_models = 1, int(algorithm.needs_reference and not (lora and not algorithm.reference_model))
    if isinstance(recipe, Recipe):
        trained_models += recipe.algorithm.spec.needs_critic
        frozen_models += len(set(recipe.algorithm.teachers.values()))
    trained = trained_models * (shape.adapter_parameters(lora) if lora else shape.parameters)
    optimizer_width = (4 if width < 4 else 0) + (8 if recipe.optimizer.name == "adamw" else 0)

    def share(from_stage: int) -> float:
        return 1 / ranks if train.zero_stage >= from_stage else 1.0

    return {
        "weights": (train.offload != "all") * (trained_models + frozen_models) * shape.parameters * width * share(3),
        "gradients": (train.offload == "none") * trained * 4 * share(2),
        "optimizer": (train.offload == "none") * trained * optimizer_width * share(1),
    }


def kept_by_a_layer(shape: ModelShape, train: EngineConfig) -> float:
    """The numbers that a layer keeps for each token, unless it is recomputed."""
    # Ulysses keeps the output in both layouts, and may repeat key heads.
    return shape.kept + (train.sequence_parallel > 1) * (3 * shape.query_width - 2 * shape.key_width)


def activation_bytes(shape: ModelShape, train: EngineConfig, tokens: float, recomputed: int, width: int) -> float:
    """At the peak of a pass, when one layer's temporaries and gradients exist too."""
    kept = kept_by_a_layer(shape, train)
    return tokens * width * ((shape.layers - recomputed + 2) * kept + (recomputed + 4) * shape.hidden + shape.routed)


def layers_to_recompute(shape: ModelShape, train: EngineConfig, tokens: int, room: float, width: int) -> int:
    excess = activation_bytes(shape, train, tokens, 0, width) - room * USABLE
    saving = tokens * width * (kept_by_a_layer(shape, train) - shape.hidden)
    return min(shape.layers, max(0, math.ceil(excess / saving)))


def pass_bytes(shape: ModelShape, train: EngineConfig, width: int) -> dict[str, float]:
    """What a pass needs, whatever its number of tokens."""
    # A layer is gathered whole, with all its experts, while the next one arrives. Its gradient is whole too.
    gathered = min(shape.parameters, max(GATHERED_PARAMETERS, 2 * shape.largest_layer)) * (train.zero_stage == 3)
    reduced = max(BUCKET_PARAMETERS, shape.largest_layer)
    logits = LOGITS_AT_A_TIME * (width + 8) * (shape.head_parameters > shape.hidden)
    return {
        "logits and the head's gradient": logits + shape.head_parameters * (2 * width + 4),
        "communication buffers": gathered * width + reduced * (width + 4),
    }


def describe_memory(recipe: AnyRecipe, gpus: int) -> str:
    if gpus % recipe.train.sequence_parallel:
        raise InputError(f"--gpus {gpus} is not a multiple of train.sequence_parallel={recipe.train.sequence_parallel}")
    shape, train = _read_shape(recipe.model.name), recipe.train
    if isinstance(recipe, OfflineRecipe):
        rollout, rewards, spec = None, [], recipe.algorithm.spec
        longest = (recipe.data.max_tokens or 0) * (1 + spec.reads_pairs)  # a pair is never split
        shape = shape.as_classifier() if spec.scores else shape
    else:
        rollout, rewards, longest = recipe.rollout, recipe.rewards, recipe.rollout.max_new_tokens
    width = 4 if recipe.model.dtype == "float32" else 2
    tokens = max(train.micro_batch_tokens, longest) / train.sequence_parallel
    recomputed = 0 if train.activation_checkpointing is False else shape.layers
    parts = resident_bytes(recipe, shape, gpus, width)
    parts["activations"] = activation_bytes(shape, train, tokens, recomputed, width)
    parts |= pass_bytes(shape, train, width)
    if rollout and rollout.engine == "local":
        a_layer = rollout.max_new_tokens * 2 * shape.key_width * width + shape.state * 4
        parts["the local engine"] = shape.parameters * width + rollout.local_batch_size * shape.layers * a_layer
    lines = [f"  {name:32}{size / GIB:8.1f} GiB" for name, size in (parts | {"total": sum(parts.values())}).items()]
    heading = f"An estimate, not a measurement, of the trainer's memory on each of {gpus} GPU{'s' * (gpus > 1)}"
    for name, gpu, size in reward_models_on_gpus(rewards):
        lines.append(f"The reward model {name} needs {size / GIB:.1f} GiB more, on {gpu}.")
    if rollout and rollout.engine == "vllm":
        lines.append(f"vLLM needs {shape.parameters * width / GIB:.1f} GiB a server for weights, and its cache.")
    if not longest:
        lines.append(
            f"A row of over {train.micro_batch_tokens} tokens needs more. Set data.max_tokens to count that in."
        )
    return "\n".join([f"{heading} ({shape.parameters / 1e9:.2f}B parameters):", *lines])


def _read_shape(name: str) -> ModelShape:
    try:
        return ModelShape.of(AutoConfig.from_pretrained(locate_weights(described_in(name)), trust_remote_code=False))
    except Exception as error:
        raise InputError(f"model.name={name}: its config.json cannot be read: {first_line(error)}") from None
