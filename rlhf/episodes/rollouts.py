"""Turns tasks into samples from the policy, on whichever engine the recipe names."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

import psutil

from rlhf.config.recipe import Recipe
from rlhf.episodes.runner import EpisodeRunner
from rlhf.memory.job import Job, local_cache_bytes
from rlhf.memory.training import GIB, resident_bytes
from rlhf.models.backbones import is_multimodal
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.interrupts import interruptibly, raise_if_interrupted
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology, gpu_memory
from rlhf.samplers import vllm
from rlhf.samplers.interface import Engine, Weights
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.client import Model
from rlhf.types import Sample, Task

OnFinished = Callable[[Sample], None]
PendingSamples = Callable[[], list[Sample]]  # waits for them, and returns them in the order of their tasks

LEAST_CACHE_SHARE = 0.05  # of a rank's memory, so that an estimate that errs large does not leave one row at a time


class Rollouts:
    """The sampling service of a job. It is made before any weights load, so that a mistake in the recipe shows early.

    With vLLM, rank 0 plays every episode. The local engine decodes on all ranks, and each plays its own share of the
    episodes, so that no token waits for a message between ranks.
    """

    _engine: Engine

    def __init__(self, ranks: Ranks, recipe: Recipe, policy: Pretrained) -> None:
        self._ranks, self._recipe, self._policy = ranks, recipe, policy
        self._is_local = recipe.rollout.engine == "local"
        if self._is_local:
            self._runner = ranks.create(EpisodeRunner, recipe, policy, len(ranks))
        else:
            self._runner = ranks.cleanup.enter_context(closing(EpisodeRunner(recipe, policy)))
        self.chat = self._runner.chat

    def check_engine(self) -> None:
        """Raise InputError if the engine could not start, as far as that shows without any weights."""
        if self._is_local:
            self._require_memory_for_a_copy()
        else:
            vllm.preflight(self._recipe)

    def start_engine(self, model: Model, weights: Weights, trains: bool = True) -> None:
        """Start the engine on the policy's weights. `trains` says that an optimizer is in memory beside them."""
        if self._is_local:
            arguments = self._recipe, self._policy, self._runner.max_episodes, trains
            self._engine = self._ranks.create(_local_engine, *arguments, weights, self._ranks.topology)
        else:
            self._engine = vllm.VllmEngine(self._recipe_for_servers(), self._ranks, weights, model.predict)

    def use_served_weights(self, budget_key: str, budget: int) -> vllm.ServedEngine:
        """Sample from the weights that `rollout.urls` already hold, in place of `start_engine`."""
        self._engine = engine = vllm.ServedEngine(self._recipe)
        engine.connect(budget_key, budget, self._policy.tokenizer, self._ranks.cleanup)
        return engine

    def prompt_budget(self, key: str, new_tokens: int) -> int:
        """Return the most tokens that a prompt may have beside a response of `new_tokens`, the value of `key`."""
        context = self._policy.context
        if new_tokens >= context:
            raise InputError(
                f"{key}={new_tokens} leaves no room for a prompt in the model's {context} tokens. Lower it."
            )
        return context - new_tokens

    def sync(self, version: int) -> None:
        """Give the engine the policy's current weights, which `version` steps have made."""
        if self._is_local:
            self._ranks.run(self._engine.load, version)
            return
        try:
            self._engine.load(version)
        except RunError:
            raise_if_interrupted()  # a launcher's SIGTERM also ends the run's own servers
            raise

    def start(self, tasks: Sequence[Task], on_finished: OnFinished) -> PendingSamples:
        """Start a round of episodes. Servers begin at once, and the local engine when the result is waited for.

        `on_finished` is called, on another thread, with each sample that rank 0 plays as soon as it ends.
        """
        if self._is_local:
            return functools.partial(self._play_on_every_rank, tasks, on_finished)
        return functools.partial(interruptibly, self._runner.play(self._engine, tasks, on_finished))

    def release(self) -> None:
        """Give back the memory that the engine shares with the trainer."""
        if self._is_local:
            self._ranks.run(self._engine.release)
        else:
            self._engine.release()

    def _play_on_every_rank(self, tasks: Sequence[Task], on_finished: OnFinished) -> list[Sample]:
        cuts = [len(tasks) * share // len(self._ranks) for share in range(len(self._ranks) + 1)]
        own, *others = (tasks[start:end] for start, end in itertools.pairwise(cuts))
        play = functools.partial(_play, self._runner, self._engine)
        calls = [functools.partial(play, own, on_finished), *(functools.partial(play, share) for share in others)]
        return [sample for samples in self._ranks.run_each(calls, independent=True) for sample in samples]

    def _recipe_for_servers(self) -> Recipe:
        """Return the recipe with the model that vLLM starts from. Without `model.lora`, servers get merged weights."""
        recipe, policy = self._recipe.model_copy(deep=True), self._policy
        recipe.model.name = policy.weights
        trains_tokens = recipe.model.lora and recipe.model.lora.train_tokens  # vLLM's LoRA has no such rows
        if policy.has_adapter or trains_tokens or not policy.family.vllm_adapters:
            recipe.model.lora = None
        if is_multimodal(policy.config):  # the vision tower is never sent, and a sleeping server forgets it
            recipe.rollout.vllm.args.insert(0, "--language-model-only")
        return recipe

    def _require_memory_for_a_copy(self) -> None:
        topology, shape = self._ranks.topology, ModelShape.of(self._policy.config)
        width, memory = compute_dtype(self._recipe, topology.device).itemsize, _memory_of_a_rank(topology)
        needed = copy = float(shape.parameters * width)
        if topology.world_size > 1:  # a lone rank generates from the weights that it already holds
            needed += resident_bytes(self._recipe, shape, topology.world_size, width)["weights"]
        if needed > memory:
            raise InputError(
                f"model.name={self._policy.name} is too large for rollout.engine=local, which gathers all "
                f"{copy / GIB:.0f} GiB of its weights on each rank; a rank has {memory / GIB:.0f} GiB in all. "
                "Use rollout.engine=vllm."
            )


def _play(
    runner: EpisodeRunner, engine: Engine, tasks: Sequence[Task], on_finished: OnFinished = lambda _: None
) -> list[Sample]:
    return runner.play(engine, tasks, on_finished)()


def _local_engine(
    recipe: Recipe, policy: Pretrained, max_episodes: int | None, trains: bool, weights: Weights, topology: Topology
) -> LocalEngine:
    memory = _memory_of_a_rank(topology)
    job = Job(recipe, ModelShape.of(policy.config), topology.world_size, 1, memory, topology.device.type)
    cache_bytes = max(local_cache_bytes(job, recipe, trains), LEAST_CACHE_SHARE * memory)
    return LocalEngine(recipe, policy.config, weights, topology.device, max_episodes, cache_bytes)


def _memory_of_a_rank(topology: Topology) -> float:
    return gpu_memory(topology.device) or psutil.virtual_memory().total / topology.local_size
