"""The models of a recipe (policy, reference, critic and teachers): opening their small files, then their weights."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from rlhf.chat.template import ChatFormat
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.recipe import AnyRecipe, LoraConfig, OfflineRecipe
from rlhf.models.chat_templates import apply_chat_template
from rlhf.models.families import FAMILIES
from rlhf.models.networks import Network, language_model, reward_model, value_model
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained, as_classifier, open_companion, open_pretrained
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.client import Model
from rlhf.trainer.engine import ShardedModel
from rlhf.trainer.packing_check import check_on_loading
from rlhf.trainer.weights import PolicyWeights
from rlhf.types import Prompt


@dataclass(frozen=True)
class ModelSources:
    """The configs and tokenizers of a run's models, opened before any weights load."""

    policy: Pretrained
    reference: Pretrained | None
    critic: Pretrained | None
    teachers: dict[str, Pretrained]  # by model name, so aliases of one checkpoint share it


@dataclass(frozen=True)
class Models:
    """The loaded models of a run."""

    policy: Model
    reference: Model | None = None  # also None when it is the policy without its adapters
    critic: Model | None = None
    teachers: dict[str, Model] = field(default_factory=dict)

    @property
    def trained(self) -> dict[str, Model]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def policy_weights(self, lora: LoraConfig | None) -> PolicyWeights:
        """Create on every rank the view of the policy's weights that samplers and exports read."""
        others = [model.shard for model in (self.reference, self.critic, *self.teachers.values()) if model]
        return self.policy.ranks.create(PolicyWeights, self.policy.shard, lora, others)


def open_policy(recipe: AnyRecipe) -> Pretrained:
    """Open the config and tokenizer of `model.name`, and give it the recipe's chat template."""
    policy = open_pretrained(recipe.model.name, "model.name", recipe.model.unlisted)
    template = recipe.data.chat_template
    stops = apply_chat_template(policy, template)[1] if template else []
    if isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores:
        return as_classifier(policy)
    if isinstance(recipe, OfflineRecipe) and policy.is_classifier:
        raise InputError(
            f"model.name={policy.name} is a classifier, and {recipe.algorithm.name} needs a language model."
        )
    for token in stops:
        policy.stop_at(token)
    if template and policy.tokenizer.chat_template:
        policy.stop_at(ChatFormat(policy.tokenizer, recipe.data, stop_tokens=policy.stop_tokens).turns.end)
    return policy


def open_sources(recipe: AnyRecipe, ranks: Ranks | None = None) -> ModelSources:
    """Open the configs and tokenizers of the recipe's policy, reference, critic and teachers. No weights load.

    With `ranks` they open on every rank. Raise InputError if a model does not suit the policy or the algorithm.
    """
    create: Callable[..., Pretrained] = ranks.create if ranks else operator.call
    algorithm, policy = recipe.algorithm, create(open_policy, recipe)

    def companion(name: str | None, key: str) -> Pretrained:
        return create(open_companion, name or policy.name, f"algorithm.{key}", policy, recipe.model.unlisted)

    if algorithm.router_balance_coef and not (policy.family.router and ModelShape.of(policy.config).expert_width):
        raise InputError(
            f"algorithm.router_balance_coef={algorithm.router_balance_coef} has no effect, as model.name={policy.name} "
            "has no experts of a listed family. Remove the key."
        )
    reference = critic = None
    if algorithm.needs_reference and (algorithm.reference_model or not recipe.model.lora or recipe.model.lora.reuse):
        reference = companion(algorithm.reference_model, "reference_model")
    if not isinstance(algorithm, AlgorithmConfig):
        if reference and reference.is_classifier:
            raise InputError(f"algorithm.reference_model={reference.name} is a classifier. Name a language model.")
        return ModelSources(policy, reference, None, {})
    if algorithm.spec.needs_critic:
        critic = companion(algorithm.critic_model, "critic_model")
        if critic.config.model_type not in (*FAMILIES, policy.config.model_type):
            raise InputError(
                f"algorithm.critic_model={critic.name} is an unlisted {critic.config.model_type} model. A critic has "
                "no logprobs to compare, so choose a listed family or the policy's."
            )
    teachers = {name: companion(name, f"teachers.{alias}") for alias, name in algorithm.teachers.items()}
    return ModelSources(policy, reference, critic, teachers)


def shape_of(source: Pretrained) -> ModelShape:
    """Return a model's sizes, with the head that it really has."""
    shape = ModelShape.of(source.config)
    return shape.as_classifier() if source.is_classifier else shape


def load_models(ranks: Ranks, recipe: AnyRecipe, sources: ModelSources) -> Models:
    """Load the weights of a run's models on every rank."""
    policy = load_policy(ranks, recipe, sources.policy)
    reference = load_frozen(ranks, recipe, sources.reference) if sources.reference else None
    critic = _shard(ranks, recipe, _critic_network, sources.critic, is_trained=True) if sources.critic else None
    teachers = {name: load_frozen(ranks, recipe, source) for name, source in sources.teachers.items()}
    return Models(policy, reference, critic, teachers)


def load_policy(ranks: Ranks, recipe: AnyRecipe, source: Pretrained) -> Model:
    """Load the model that is trained, with the recipe's LoRA and optimizer."""
    policy = _shard(ranks, recipe, _policy_network, source, is_trained=True)
    check_on_loading(policy)
    return policy


def load_frozen(ranks: Ranks, recipe: AnyRecipe, source: Pretrained) -> Model:
    """Load a model that is only run forward."""
    model = _shard(ranks, recipe, _network, source, is_trained=False)
    check_on_loading(model)
    return model


def _shard(
    ranks: Ranks, recipe: AnyRecipe, build: Callable[..., Network], source: Pretrained, is_trained: bool
) -> Model:
    """Load the network that `build` makes on every rank, and partition it."""
    # Two commands, as one machine's download may take longer than the collectives of the second would wait.
    dtype = compute_dtype(recipe, ranks.topology.device)
    network = ranks.create(build, recipe, source, dtype)
    optimizer = recipe.optimizer if is_trained else None
    return Model(ranks, ranks.create(ShardedModel, network, ranks.topology, recipe.train, optimizer, dtype))


def _policy_network(recipe: AnyRecipe, source: Pretrained, dtype: torch.dtype) -> Network:
    lora = recipe.model.lora
    network = _network(recipe, replace(source, merges_adapter=not (lora and lora.reuse)), dtype)
    return _with_adapters(network, lora, recipe.seed)


def _critic_network(recipe: AnyRecipe, source: Pretrained, dtype: torch.dtype) -> Network:
    lora = recipe.model.lora and recipe.model.lora.model_copy(update={"train_tokens": None})
    return _with_adapters(value_model(source, loading_dtype(dtype)), lora, recipe.seed)


def _with_adapters(network: Network, lora: LoraConfig | None, seed: int) -> Network:
    if lora:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network.add_adapters(lora)
    return network


def _network(recipe: AnyRecipe, source: Pretrained, dtype: torch.dtype) -> Network:
    """Load `source` with the head that the method needs: a reward model's score, or else logprobs."""
    if not isinstance(recipe, OfflineRecipe):
        network = language_model(source, loading_dtype(dtype), recipe.rollout.temperature)
        is_served = recipe.rollout.engine == "vllm" and source.name == recipe.model.name
        if is_served and network.starting_adapter and network.starting_adapter.reshapes:
            raise InputError(
                f"the adapter in {source.name} resizes the vocabulary or unties the head, so its weights do not fit a "
                f"vLLM server of its base. Merge it with `rlhf export {source.name} FOLDER`, and set model.name=FOLDER."
            )
        return network
    if recipe.algorithm.spec.scores:
        return reward_model(source, loading_dtype(dtype))
    return language_model(source, loading_dtype(dtype))


def loading_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """Return the dtype in which to read the weights of a model that computes in `dtype`, or None to keep the files'.

    The cast down to bfloat16 waits until each layer is partitioned. A cast up cannot wait, or a file of mixed dtypes
    would lose bits.
    """
    return None if dtype == torch.bfloat16 else dtype


def teacher_of(prompt: Prompt, config: AlgorithmConfig) -> str:
    """Return the name of the model in `algorithm.teachers` that the prompt's metadata names under `teacher_key`.

    A missing or unknown alias gets `default_teacher`, or raises InputError if that is unset.
    """
    value = prompt.metadata.get(config.teacher_key)
    alias = str(value) if value is not None and str(value) in config.teachers else config.default_teacher
    if alias is None:
        raise InputError(
            f"{prompt.origin}: {config.teacher_key} is {value!r}, which is not among algorithm.teachers "
            f"({', '.join(config.teachers)}). Add it there, or set algorithm.default_teacher."
        )
    return config.teachers[alias]
