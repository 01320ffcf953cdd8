"""The models that a recipe needs: which they are, and loading them."""

from dataclasses import dataclass, replace

import torch

from rlhf.chat.template import ChatFormat, read_chat_template
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import LoraConfig
from rlhf.models.families import FAMILIES
from rlhf.models.networks import Network, language_model, reward_model, value_model
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained, as_classifier, open_companion, open_pretrained
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError
from rlhf.runtime.topology import Topology
from rlhf.trainer.engine import ShardedModel
from rlhf.trainer.unlisted import check_on_loading
from rlhf.types import Prompt


@dataclass(frozen=True)
class ModelSources:
    policy: Pretrained
    reference: Pretrained | None
    critic: Pretrained | None
    teachers: dict[str, Pretrained]  # by model name, so aliases of one checkpoint share it


@dataclass(frozen=True)
class Models:
    policy: ShardedModel
    reference: ShardedModel | None  # None also when it is the policy without its adapters
    critic: ShardedModel | None
    teachers: dict[str, ShardedModel]

    @property
    def trained(self) -> dict[str, ShardedModel]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    @property
    def others(self) -> list[ShardedModel]:
        return [model for model in (self.reference, self.critic, *self.teachers.values()) if model]


def open_policy(recipe: AnyRecipe) -> Pretrained:
    """The model that is trained, with the recipe's chat template."""
    policy = open_pretrained(recipe.model.name, "model.name", recipe.model.unlisted)
    if template := recipe.data.chat_template:
        policy.use_chat_template(read_chat_template(template))
    if isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores:
        return as_classifier(policy)
    if isinstance(recipe, OfflineRecipe) and policy.is_classifier:
        raise InputError(
            f"model.name={policy.name} is a classifier, and {recipe.algorithm.name} needs a language model."
        )
    if template and policy.tokenizer.chat_template:
        policy.stop_at(ChatFormat(policy.tokenizer, recipe.data, stop_tokens=policy.stop_tokens).turns.end)
    return policy


def open_sources(recipe: AnyRecipe) -> ModelSources:
    algorithm, policy = recipe.algorithm, open_policy(recipe)

    def companion(name: str | None, key: str) -> Pretrained:
        return open_companion(name or policy.name, f"algorithm.{key}", policy, recipe.model.unlisted)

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
    shape = ModelShape.of(source.config)
    return shape.as_classifier() if source.is_classifier else shape


def load_models(recipe: AnyRecipe, sources: ModelSources, topology: Topology) -> Models:
    dtype = compute_dtype(recipe, topology.device)

    def trained(network: Network, lora: LoraConfig | None) -> ShardedModel:
        if lora:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(recipe.seed)
                network.add_adapters(lora)
        topology.barrier()  # one machine's download may take longer than NCCL would wait
        return ShardedModel(network, topology, recipe.train, recipe.optimizer, dtype)

    lora = recipe.model.lora
    critics_lora = lora and lora.model_copy(update={"train_tokens": None})
    policy = replace(sources.policy, merges_adapter=not (lora and lora.reuse))
    return Models(
        policy=check_on_loading(trained(_network(recipe, policy, dtype, is_trained=True), lora)),
        reference=load_frozen(recipe, sources.reference, topology) if sources.reference else None,
        critic=trained(value_model(sources.critic, loading_dtype(dtype)), critics_lora) if sources.critic else None,
        teachers={name: load_frozen(recipe, source, topology) for name, source in sources.teachers.items()},
    )


def load_frozen(recipe: AnyRecipe, source: Pretrained, topology: Topology) -> ShardedModel:
    dtype = compute_dtype(recipe, topology.device)
    network = _network(recipe, source, dtype, is_trained=False)
    topology.barrier()
    return check_on_loading(ShardedModel(network, topology, recipe.train, dtype=dtype))


def _network(recipe: AnyRecipe, source: Pretrained, dtype: torch.dtype, is_trained: bool) -> Network:
    if not isinstance(recipe, OfflineRecipe):
        entropy_gradient = is_trained and recipe.algorithm.entropy_coef > 0
        network = language_model(source, loading_dtype(dtype), recipe.rollout.temperature, entropy_gradient)
        is_served = recipe.rollout.engine == "vllm" and source.name == recipe.model.name
        if is_served and network.starting_adapter and network.starting_adapter.reshapes:
            raise InputError(
                f"the adapter in {source.name} resizes the vocabulary or unties the head, so its weights do not fit a "
                f"vLLM server of its base. Merge it with `rlhf export {source.name} FOLDER`, and set model.name=FOLDER."
            )
        return network
    if recipe.algorithm.spec.scores:
        return reward_model(source, loading_dtype(dtype))
    network = language_model(source, loading_dtype(dtype))
    network.lm_head.marks_likeliest = True  # type: ignore[assignment]
    return network


def loading_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """Narrowing waits until each layer is partitioned. Widening cannot: a file of mixed dtypes would lose bits."""
    return None if dtype == torch.bfloat16 else dtype


def teacher_of(prompt: Prompt, config: AlgorithmConfig) -> str:
    """The name of the model that teaches this row."""
    value = prompt.metadata.get(config.teacher_key)
    alias = str(value) if value is not None and str(value) in config.teachers else config.default_teacher
    if alias is None:
        raise InputError(
            f"{prompt.origin}: {config.teacher_key} is {value!r}, which is not among algorithm.teachers "
            f"({', '.join(config.teachers)}). Add it there, or set algorithm.default_teacher."
        )
    return config.teachers[alias]
