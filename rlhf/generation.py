"""Opens what sampling needs, for training and for `rlhf eval`."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch

from rlhf.config.recipe import Recipe
from rlhf.data import PromptStream, eval_sets
from rlhf.episodes.runner import EpisodeRunner
from rlhf.episodes.worker import BackgroundWorker, RolloutWorker
from rlhf.evaluation.evaluator import EvalSet, EvalSets, Evaluator
from rlhf.memory.job import Job, local_cache_bytes
from rlhf.memory.training import GIB, resident_bytes
from rlhf.models.backbones import is_multimodal
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained
from rlhf.models.shape import ModelShape
from rlhf.plan import choose_micro_batch, gpu_memory
from rlhf.reporting.console import Console
from rlhf.rewards.scorer import Scorer, needs_reference, require_known_constraints
from rlhf.runs.starts import for_scoring
from rlhf.runtime.errors import InputError
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology
from rlhf.runtime.urls import is_http
from rlhf.samplers import openai as endpoint
from rlhf.samplers import vllm
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.model_set import load_frozen, open_policy
from rlhf.trainer.weights import PolicyWeights

LEAST_CACHE_SHARE = 0.05  # of a rank's memory, so that an estimate that errs large does not leave one row at a time


class Generation:
    """What sampling needs, opened and checked before there are weights to sample from."""

    def __init__(
        self, recipe: Recipe, policy: Pretrained, topology: Topology, stack: ExitStack, as_served: bool = False
    ) -> None:
        """`as_served`: the samples will come from the weights that `rollout.urls` already have."""
        self._recipe, self._policy, self._topology, self._stack = recipe, policy, topology, stack
        self._runner = stack.enter_context(closing(EpisodeRunner(recipe, policy, topology.world_size)))
        self._needs_reference = needs_reference(recipe.rewards)
        if as_served:
            self._served = vllm.ServedEngine(recipe)
            topology.from_lead(lambda: self._served.connect(*_eval_budget(recipe), policy.tokenizer, stack))
        elif recipe.rollout.engine == "vllm":
            topology.from_lead(lambda: vllm.preflight(recipe))
        else:
            _require_room_for_a_copy(recipe, policy, topology)
        self.eval_sets: EvalSets = {}  # on rank 0
        topology.from_lead(lambda: self.eval_sets.update(self._open_eval_sets()))
        self._scorer = stack.enter_context(Scorer(recipe)) if topology.is_lead else None

    def open_stream(self) -> PromptStream:
        recipe = self._recipe
        room = self._prompt_room("rollout.max_new_tokens", recipe.rollout.max_new_tokens)
        stream = PromptStream(recipe.data, self._runner.chat, recipe.seed, room, self._needs_reference)
        stream.check_held_out({name: one.table for name, one in self.eval_sets.items()})
        return stream

    def check_constraints(self, stream: PromptStream) -> None:
        assert self._scorer
        require_known_constraints(self._scorer, stream.rows(), *(one.prompts for one in self.eval_sets.values()))

    def expect_steps(self, last_step: int) -> None:
        assert self._scorer
        self._scorer.last_step = last_step

    def start(self, weights: PolicyWeights, supervisor: Supervisor, trains: bool = True) -> RolloutWorker:
        """`trains`: an optimizer and the recipe's other models are in memory beside the policy."""
        recipe, topology = self._recipe, self._topology
        if recipe.rollout.engine == "vllm":
            servers = self._stack.enter_context(vllm.VllmEngine(self._for_servers(), topology, weights))
            logs_tokens = recipe.log.rollouts == "all"
            return BackgroundWorker(servers, self._runner, self._scorer, topology, supervisor, logs_tokens)
        config, cache_bytes = self._policy.config, self._local_cache_bytes(trains)
        engine = LocalEngine(recipe, config, weights, topology.device, self._runner.max_episodes, cache_bytes)
        self._stack.callback(engine.close)
        return RolloutWorker(engine, self._runner, self._scorer, topology, supervisor)

    def start_as_served(self, supervisor: Supervisor) -> RolloutWorker:
        Console().say(self._served.describe())
        return BackgroundWorker(self._served, self._runner, self._scorer, self._topology, supervisor)

    def served_model(self) -> str:
        return self._topology.from_lead(self._served.model)

    def _local_cache_bytes(self, trains: bool) -> float:
        recipe, topology, shape = self._recipe, self._topology, ModelShape.of(self._policy.config)
        memory = _memory_of_a_rank(topology.device)
        job = Job(recipe, shape, topology.world_size, 1, memory, topology.device.type)
        return max(local_cache_bytes(job, recipe, trains), LEAST_CACHE_SHARE * memory)

    def _for_servers(self) -> Recipe:
        """The recipe with the model that vLLM starts from. Without `model.lora`, servers get merged weights."""
        recipe, policy = self._recipe.model_copy(deep=True), self._policy
        recipe.model.name = policy.weights
        trains_tokens = recipe.model.lora and recipe.model.lora.train_tokens  # vLLM's LoRA has no such rows
        if policy.has_adapter or trains_tokens or not policy.family.vllm_adapters:
            recipe.model.lora = None
        if is_multimodal(policy.config):  # the tower is never sent, and a sleeping server forgets it
            recipe.rollout.vllm.args.insert(0, "--language-model-only")
        return recipe

    def _open_eval_sets(self) -> EvalSets:
        recipe = self._recipe
        if not recipe.data.eval:
            return {}
        room = self._prompt_room(*_eval_budget(recipe))
        sets = eval_sets(recipe.data, self._runner.chat, room, self._needs_reference)
        return {
            name: EvalSet(kept.table, kept, sorted(set(range(len(kept.table))) - set(kept.rows)))
            for name, (kept, _) in sets.items()
        }

    def _prompt_room(self, key: str, new_tokens: int) -> int:
        context = self._policy.context
        if new_tokens >= context:
            raise InputError(
                f"{key}={new_tokens} leaves no room for a prompt in the model's {context} tokens. Lower it."
            )
        return context - new_tokens


@dataclass(frozen=True)
class ScoredModel:
    """The model that `rlhf eval` scores."""

    name: str  # of the weights that answer, which on a server need not be `model.name`
    evaluator: Evaluator
    settings: dict[str, Any] = field(default_factory=dict)  # those that are not as the recipe has them


def servers_scored(recipe: Recipe) -> list[str]:
    """The hosts whose own weights `rlhf eval` scores, in place of those in `model.name`."""
    leaves_weights = recipe.rollout.engine == "vllm" and not recipe.eval.load_weights
    urls = [recipe.eval.endpoint] if recipe.eval.endpoint else recipe.rollout.urls * leaves_weights
    # Without any password. A malformed URL is refused when it is connected.
    return [urlsplit(url).netloc.rpartition("@")[2] if is_http(url) else "" for url in urls]


def open_scored_model(recipe: Recipe, topology: Topology, supervisor: Supervisor, stack: ExitStack) -> ScoredModel:
    """Open an endpoint's model, the one that `rollout.urls` serve, or `model.name`."""
    if recipe.eval.endpoint is not None:
        return _open_endpoint(recipe, topology, supervisor, stack)
    as_served = bool(servers_scored(recipe))
    loaded = recipe if as_served else for_scoring(recipe, topology, stack)
    policy = open_policy(loaded)
    choose_micro_batch(loaded, ModelShape.of(policy.config), topology)
    generation = Generation(loaded, policy, topology, stack, as_served)
    if as_served:
        name, worker = generation.served_model(), generation.start_as_served(supervisor)
    else:
        weights = PolicyWeights(load_frozen(loaded, policy, topology), None)
        name, worker = recipe.model.name, generation.start(weights, supervisor, trains=False)
    return ScoredModel(name, Evaluator(loaded, generation.eval_sets, worker))


def _open_endpoint(recipe: Recipe, topology: Topology, supervisor: Supervisor, stack: ExitStack) -> ScoredModel:
    sets: EvalSets = {}
    topology.from_lead(lambda: sets.update(endpoint.open_sets(recipe)))
    scorer = stack.enter_context(Scorer(recipe)) if topology.is_lead else None
    engine = endpoint.EndpointEngine(recipe)
    topology.from_lead(lambda: engine.connect(stack))
    Console().say(engine.describe())
    worker = endpoint.EndpointWorker(engine, scorer, topology, supervisor)
    refused = topology.from_lead(engine.modes_without_temperature)
    evaluator = Evaluator(recipe, sets, worker, can_be_greedy="greedy" not in refused)
    return ScoredModel(recipe.model.name, evaluator, {"eval.temperature": None} if "sampled" in refused else {})


def _eval_budget(recipe: Recipe) -> tuple[str, int]:
    """The key that limits a held-out response, and its value."""
    own = recipe.eval.max_new_tokens
    return ("eval.max_new_tokens", own) if own else ("rollout.max_new_tokens", recipe.rollout.max_new_tokens)


def _memory_of_a_rank(device: torch.device) -> float:
    return gpu_memory(device) or psutil.virtual_memory().total / int(os.environ.get("LOCAL_SIZE", "1"))


def _require_room_for_a_copy(recipe: Recipe, policy: Pretrained, topology: Topology) -> None:
    shape, width = ModelShape.of(policy.config), compute_dtype(recipe, topology.device).itemsize
    memory = _memory_of_a_rank(topology.device)
    copy = shape.parameters * width
    # A lone rank generates from the weights that it already holds.
    needed = copy + (
        resident_bytes(recipe, shape, topology.world_size, width)["weights"] if topology.world_size > 1 else 0
    )
    if needed > memory:
        raise InputError(
            f"model.name={policy.name} is too large for rollout.engine=local, which gathers all {copy / GIB:.0f} GiB "
            f"of its weights on each rank; a rank has {memory / GIB:.0f} GiB in all. Use rollout.engine=vllm."
        )
