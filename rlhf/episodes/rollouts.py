"""Turns tasks into samples from the policy, on whichever engine the recipe names.

`Rollouts.start` hands the tasks to an `EpisodeRunner`, which makes a coroutine of each. The engine runs those, and
answers the requests for tokens that their `Dialogue`s await.
"""

import asyncio
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext

import psutil

from rlhf.chat.codec import ChatCodec
from rlhf.chat.rendering import Tools
from rlhf.chat.template import ChatFormat
from rlhf.config import with_values
from rlhf.config.data import DataConfig, naming_own_keys
from rlhf.config.environment import EnvironmentConfig
from rlhf.config.recipe import Recipe
from rlhf.data.prompts import PromptFormat
from rlhf.episodes.agent import Agent
from rlhf.episodes.dialogue import Dialogue, EpisodeSettings
from rlhf.episodes.environment import Environment
from rlhf.episodes.environment_loop import EnvironmentLoop
from rlhf.episodes.environments import open_environment
from rlhf.episodes.patches import patched_process
from rlhf.episodes.user_calls import UserCode
from rlhf.memory.job import Job, local_cache_bytes
from rlhf.memory.training import GIB, resident_bytes
from rlhf.memory.vllm_budget import BOTH_MOVE, Sharing
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.interrupts import interruptibly, raise_if_interrupted
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology, gpu_memory
from rlhf.samplers import vllm
from rlhf.samplers.interface import Engine, Sampler, Weights
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.client import Model
from rlhf.trainer.engine import ShardedModel
from rlhf.types import Sample, Task

OnFinished = Callable[[Sample], None]
PendingSamples = Callable[[], list[Sample]]  # waits for them, and returns them in the order of their tasks

MIN_CACHE_SHARE = 0.05  # of a rank's memory, so that too high an estimate does not leave a batch of one
# Threads for users' code. Each rank of the local engine has its own; with servers, rank 0 has them all.
LOCAL_THREADS, SERVER_THREADS = 32, 256


class Rollouts:
    """Turns tasks into unscored samples from the policy, on the local engine or on vLLM.

    With vLLM, rank 0 plays every episode. The local engine decodes on all ranks, and each plays its own share of the
    episodes, so that no token waits for a message between ranks.
    It is made before any weights load, so a mistake in the recipe shows early. Call `start_engine` and `sync` first.
    """

    _engine: Engine

    def __init__(self, ranks: Ranks, recipe: Recipe, policy: Pretrained) -> None:
        self._ranks, self._recipe, self._policy = ranks, recipe, policy
        self._is_local = recipe.rollout.engine == "local"
        if self._is_local:  # every rank gets its own runner, and later its own engine
            self._runner = ranks.create(EpisodeRunner, recipe, policy, len(ranks))
        else:
            self._runner = ranks.cleanup.enter_context(closing(EpisodeRunner(recipe, policy)))
        self.chat, self.chat_of = self._runner.chat, self._runner.chat_of
        self._synced_version: int | None = None  # None once the engine may have dropped its weights

    def check_engine(self) -> None:
        """Raise InputError if the engine could not start, as far as that shows without any weights."""
        if self._is_local:
            self._require_memory_for_a_copy()
        else:
            vllm.preflight(self._recipe)

    def start_engine(self, model: Model, weights: Weights, trains: bool = True, sharing: Sharing = BOTH_MOVE) -> None:
        """Create the local engine on every rank, or start or connect to vLLM servers. Call `sync` before sampling.

        `trains` says that an optimizer is in memory too. `sharing` says whether vLLM sleeps and the trainer offloads.
        """
        if self._is_local:
            arguments = self._recipe, self._policy, self._runner.max_episodes, trains, model.shard
            self._engine = self._ranks.create(_local_engine, *arguments, weights)
        else:
            recipe = vllm.recipe_for_servers(self._recipe, self._policy)
            self._engine = vllm.VllmEngine(recipe, self._ranks, weights, model.predict, sharing)

    def use_served_weights(self, budget_key: str, budget: int) -> vllm.ServedEngine:
        """Connect to `rollout.urls`, in place of `start_engine`, so that later samples come from the weights they hold.

        Their context must exceed `budget`, a response's most tokens. `budget_key` names that setting in the InputError.
        """
        self._engine = engine = vllm.ServedEngine(self._recipe)
        engine.connect(budget_key, budget, self._policy.tokenizer, self._ranks.cleanup)
        return engine

    def format_of(self, source_key: str | None) -> PromptFormat:
        """`open` a source, and return how its prompts become tokens."""
        key, new_tokens = self._recipe.response_limit(source_key)
        return PromptFormat(self.open(source_key), self.prompt_budget(key, new_tokens), key)

    def open(self, source_key: str | None) -> ChatFormat:
        """Open a source's environment wherever episodes are played, and return the source's chat format.

        Call it for each source before `start_engine`.
        """
        if self._is_local:
            self._ranks.run(self._runner.open, source_key)
        else:
            self._runner.open(source_key)
        return self.chat_of(source_key)

    def prompt_budget(self, key: str, new_tokens: int) -> int:
        """Return the most tokens that a prompt may have: the model's context less `new_tokens`.

        If that leaves none, raise an InputError that names `key`, the setting that `new_tokens` came from.
        """
        context = self._policy.context
        if new_tokens >= context:
            raise InputError(
                f"{key}={new_tokens} leaves no room for a prompt in the model's {context} tokens. Lower it."
            )
        return context - new_tokens

    def sync(self, version: int) -> None:
        """Give the engine the policy's current weights, which `version` labels with the steps trained.

        It does nothing if the engine got this version and has not been released since.
        """
        if version == self._synced_version:
            return
        self._synced_version = None
        if self._is_local:
            self._ranks.run(self._engine.load, version)
        else:
            try:
                self._engine.load(version)
            except RunError:
                raise_if_interrupted()  # a launcher's SIGTERM also ends the run's own servers
                raise
        self._synced_version = version

    def start(self, tasks: Sequence[Task], on_finished: OnFinished) -> PendingSamples:
        """Start an episode for each task, and return a function that waits for the samples, in the order of `tasks`.

        `on_finished` is called, on another thread, with each sample that rank 0 plays as soon as it ends.
        vLLM begins at once. The local engine decodes only inside the returned function.
        """
        if self._is_local:
            return functools.partial(self._play_on_every_rank, tasks, on_finished)
        return functools.partial(interruptibly, self._runner.play(self._engine, tasks, on_finished))

    def release(self) -> None:
        """Free memory for the trainer: drop the local engine's weights, or put vLLM to sleep if `sharing` said so.

        Call `sync` before sampling again.
        """
        self._synced_version = None
        if self._is_local:
            self._ranks.run(self._engine.release)
        else:
            self._engine.release()

    def _play_on_every_rank(self, tasks: Sequence[Task], on_finished: OnFinished) -> list[Sample]:
        """Split `tasks` evenly among the ranks' local engines, and return all the samples in order."""
        cuts = [len(tasks) * share // len(self._ranks) for share in range(len(self._ranks) + 1)]
        own, *others = (tasks[start:end] for start, end in itertools.pairwise(cuts))
        play = functools.partial(_play_share, self._runner, self._engine)
        calls = [functools.partial(play, own, on_finished), *(functools.partial(play, share) for share in others)]
        return [sample for samples in self._ranks.run_each(calls, independent=True) for sample in samples]

    def _require_memory_for_a_copy(self) -> None:
        """Raise InputError if a rank cannot hold the whole copy of the weights that the local engine decodes from."""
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


class _Driver:
    """An open environment or outside agent, or neither. Sources that name the same one share it, and its limits."""

    def __init__(self, agent: Agent | None = None, environment: Environment | None = None) -> None:
        self.agent, self.environment = agent, environment
        limited = agent or environment
        self.max_episodes = limited.max_episodes if limited else None  # the most that may run at once
        self.slots = asyncio.Semaphore(self.max_episodes) if self.max_episodes else nullcontext()


class _Player:
    """Plays episodes under one system prompt, one set of template arguments, and one environment or none."""

    def __init__(
        self, recipe: Recipe, policy: Pretrained, data: DataConfig, config: EnvironmentConfig | None, driver: _Driver
    ) -> None:
        self._driver = driver
        tools = driver.environment.tools if driver.environment else None
        self.chat = ChatFormat(policy.tokenizer, data, tools, policy.vocabulary, policy.stop_tokens)
        if missing := self.chat.missing_stop_token:
            policy.stop_at(missing)
        self._settings = EpisodeSettings(
            codec=ChatCodec(self.chat),
            seed=recipe.seed,
            context_length=policy.context,
            stop=tuple(recipe.rollout.stop),
            max_turns=config.max_turns if config else None,
        )
        self._environment_loop = None
        if config and driver.environment:
            self._environment_loop = EnvironmentLoop(driver.environment, config, self._settings, policy.name)
        if driver.agent:
            self.chat.require_template("rollout.environment.agent")

    async def play(self, task: Task, on_finished: OnFinished, sampler: Sampler) -> Sample:
        """Play one task to its end, and return its unscored sample. The engine supplies `sampler`, for each turn."""
        async with self._driver.slots:
            dialogue = Dialogue(task, self._settings, sampler)
            if self._driver.agent:
                await self._driver.agent.play(dialogue, self._settings.codec)
            elif self._environment_loop:
                await self._environment_loop.play(dialogue)
            else:  # a single turn: one request, from the prompt to the response
                await dialogue.sample_turn(dialogue.first_query(task.prompt.tools))
        sample = dialogue.finish()
        on_finished(sample)
        return sample


class EpisodeRunner:
    """Plays the episodes of one process: single answers, or dialogues with each source's environment or agent.

    `ranks` is the number of processes that play episodes, and so share an environment server. A source's own
    environment waits for `open`, so that an evaluation starts none that only training uses.
    """

    def __init__(self, recipe: Recipe, policy: Pretrained, ranks: int = 1) -> None:
        self._recipe, self._policy, self._ranks = recipe, policy, ranks
        self._drivers: dict[str, _Driver] = {}  # by their settings
        self._players: dict[str, _Player] = {}  # by their settings
        self._player_of: dict[str | None, _Player] = {}  # by source key
        with ExitStack() as stack:
            self._cleanup = stack
            for config in recipe.environments.values():
                stack.enter_context(patched_process(config))
            self.open(None)
            self._cleanup = stack.pop_all()
        self.chat = self.chat_of(None)  # of prompts that come from no source

    @property
    def max_episodes(self) -> int | None:
        """The most episodes that may run at once whichever the source, or None if no environment limits them."""
        return min(filter(None, (driver.max_episodes for driver in self._drivers.values())), default=None)

    def open(self, source_key: str | None) -> None:
        """Prepare to play a source's prompts, which loads or connects to its environment."""
        data, config = self._recipe.data, self._recipe.environment_of(source_key)
        source = data.sources[source_key] if source_key else None
        data = data.for_source(source) if source else data
        settings = json.dumps([data.system_prompt, data.chat_template_kwargs, config], default=repr)
        if settings not in self._players:
            with naming_own_keys(source_key, source):
                self._players[settings] = _Player(self._recipe, self._policy, data, config, self._driver(config, data))
        self._player_of[source_key] = self._players[settings]

    def chat_of(self, source_key: str | None) -> ChatFormat:
        """Return the chat format of an open source, with its system prompt, template arguments and tools."""
        return self._player_of[source_key].chat

    def play(self, engine: Engine, tasks: Sequence[Task], on_finished: OnFinished) -> PendingSamples:
        """Start an episode for each task on `engine`. Return a function that waits for the samples, in tasks' order."""
        # Longest first, so that prompts of like length share a local batch, whose cache is as long as its longest.
        order = sorted(range(len(tasks)), key=lambda index: -len(tasks[index].prompt.token_ids))
        players = [self._player_of[task.prompt.source_key] for task in tasks]
        wait = engine.play([functools.partial(players[index].play, tasks[index], on_finished) for index in order])
        return lambda: [sample for _, sample in sorted(zip(order, wait(), strict=True))]

    def close(self) -> None:
        self._cleanup.close()

    def _driver(self, config: EnvironmentConfig | None, data: DataConfig) -> _Driver:
        """Return the environment or agent that `config` names, and open it unless another source has."""
        if not config:
            return _Driver()
        settings = config.model_dump_json(exclude={"max_turns", "max_reply_tokens"})
        if settings not in self._drivers:
            if config.agent:
                self._drivers[settings] = _Driver(agent=Agent(config))
            else:
                self._drivers[settings] = _Driver(environment=self._open_environment(config, data))
        return self._drivers[settings]

    def _open_environment(self, config: EnvironmentConfig, data: DataConfig) -> Environment:
        """Load or connect to an environment, whose threads end as the runner closes."""
        policy, is_local = self._policy, self._recipe.rollout.engine == "local"

        def can_call(tools: Tools) -> bool:
            chat = ChatFormat(policy.tokenizer, data, stop_tokens=policy.stop_tokens)
            return chat.shows_tools(tools or []) and chat.call_format is not None

        threads = config.concurrency or (LOCAL_THREADS if is_local else SERVER_THREADS)
        code = UserCode(threads, config.timeout, bounds_async_calls=bool(config.concurrency))
        self._cleanup.callback(code.close)
        recipe = with_values(self._recipe, {"rollout.environment": config})
        return open_environment(recipe, code, self._ranks if is_local else 1, can_call)


def _play_share(
    runner: EpisodeRunner, engine: Engine, tasks: Sequence[Task], on_finished: OnFinished = lambda _: None
) -> list[Sample]:
    """Play one rank's share of a round on its local engine, and return the samples."""
    return runner.play(engine, tasks, on_finished)()


def _local_engine(
    recipe: Recipe, policy: Pretrained, max_episodes: int | None, trains: bool, shard: ShardedModel, weights: Weights
) -> LocalEngine:
    """Build one rank's local engine, whose key-value cache may take the memory that the job leaves free."""
    topology = shard.topology
    memory = _memory_of_a_rank(topology)
    job = Job(recipe, ModelShape.of(policy.config), topology.world_size, 1, memory, topology.device.type)
    cache_bytes = max(local_cache_bytes(job, recipe, recipe.rollout.local_rows, trains), MIN_CACHE_SHARE * memory)
    return LocalEngine(
        recipe, policy.config, weights, topology.device, max_episodes, cache_bytes, compile=shard.compiled
    )


def _memory_of_a_rank(topology: Topology) -> float:
    """Return the bytes of a rank's GPU, or without one its share of the host's memory."""
    return gpu_memory(topology.device) or psutil.virtual_memory().total / topology.local_size
