"""Environments that are Python classes, named by `rollout.environment.factory`: our own protocol, and TRL's."""

import inspect
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from reward_server.signatures import signature
from rlhf.config.recipe import Recipe
from rlhf.episodes.environment import AssistantTurn, Environment, Reply, Session, Unsupported, describe
from rlhf.episodes.environments.toolbox import Toolbox
from rlhf.episodes.patches import seeded
from rlhf.episodes.user_calls import UserCode
from rlhf.rewards.functions import answer_columns
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Message, Prompt

KEY = "rollout.environment.factory"
Factory = Callable[[], Any]


def open_factory(factory: Any, recipe: Recipe, code: UserCode) -> Environment:
    """Detect which protocol a user's factory follows, and return the environment that wraps it."""
    if isinstance(factory, Mapping):
        return TrlEnvironment(factory, recipe, code)
    if inspect.isclass(factory) and hasattr(factory, "step"):
        return TrlEnvironment(factory, recipe, code) if is_trl_style(factory) else StepEnvironment(factory, code)
    try:
        first = factory()  # only an instance shows the protocol
    except Exception:  # each kind of environment reports this in its own way
        return TrlEnvironment(factory, recipe, code) if inspect.isclass(factory) else StepEnvironment(factory, code)
    if is_trl_style(first):
        return TrlEnvironment(factory, recipe, code, first)
    if hasattr(first, "close"):
        with suppress(Exception), closing(EventLoop("environment")) as loop:  # it may fail, as it was never reset
            loop.call(first.close)
    return StepEnvironment(factory, code)


def is_trl_style(kind: Any) -> bool:
    """Return whether a class or an instance follows TRL's environment protocol, and not our `reset` and `step`.

    A TRL class may have a tool that is named `step`. That is told apart by its tool docstring, by `reset(**kwargs)`,
    and by never mentioning `Reply`.
    """
    if not hasattr(kind, "step"):
        return True
    try:
        get_json_schema(kind.step)
        mentioned = f"{kind.step.__annotations__} {kind.step.__code__.co_names}"
        return _takes_any_keyword(kind.reset) and "Reply" not in mentioned
    except Exception:  # `step` is not documented as a tool
        return False


class StepEnvironment(Environment):
    """A user's class with `reset`, `step` and optionally `close`. Each episode gets a new instance."""

    def __init__(self, factory: Callable[[], Any], code: UserCode) -> None:
        self._factory, self._code = factory, code

    def open(self) -> Session:
        return _StepSession(self._factory, self._code)


class _StepSession(Session):
    def __init__(self, factory: Callable[[], Any], code: UserCode) -> None:
        self._factory, self._code = factory, code
        # The only reference to the instance. It is made and dropped on a worker thread, as its finalizer may block.
        self._instance: Any = None

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        prompt = prompt.copy()
        with seeded(seed):
            await self._code.call(self._create_instance)
            if "seed" in signature(self._instance.reset).parameters:
                return await self._call("reset", prompt, seed=seed)
            return await self._call("reset", prompt)

    async def step(self, turn: AssistantTurn) -> Reply:
        reply = await self._call("step", turn.text)
        if not isinstance(reply, Reply):
            raise TypeError(f"step returned {type(reply).__name__}, not rlhf.Reply")
        return reply

    async def close(self) -> None:
        try:
            if hasattr(self._instance, "close"):
                await self._call("close")
        finally:
            await self._code.call(self._drop_instance)

    def _create_instance(self) -> None:
        self._instance = self._factory()

    def _drop_instance(self) -> None:
        self._instance = None

    async def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the instance, without leaving a second reference to it on the episodes' thread."""
        if inspect.iscoroutinefunction(getattr(self._instance, method)):
            return await self._code.call(getattr(self._instance, method), *arguments, **keywords)

        def call() -> Any:
            return getattr(self._instance, method)(*arguments, **keywords)

        call.__name__ = method
        return await self._code.call(call)


@dataclass(frozen=True)
class _Pooled:
    """An instance of a TRL class, with its public methods as tools."""

    instance: Any
    toolbox: Toolbox


class _Pool:
    """The idle instances of one TRL class. As in TRL they are reused, since many never close their connections."""

    def __init__(self, factory: Factory, code: UserCode, first: Any = None) -> None:
        self._factory, self._code = factory, code
        try:
            self.idle = deque([self._with_tools(factory() if first is None else first)])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{KEY}: making an instance failed with {describe(error)}") from None

    async def take(self) -> _Pooled:
        """Return an idle instance, or make a new one if none is idle."""
        if self.idle:
            return self.idle.pop()
        return await self._code.call(lambda: self._with_tools(self._factory()))

    def _with_tools(self, instance: Any) -> _Pooled:
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"{KEY}: {type(instance).__name__} has no method `reset`")
        tools = [getattr(instance, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
        key = f"{KEY} is read as a class for TRL, whose public methods are tools"
        return _Pooled(instance, Toolbox(tools, self._code, key))


class TrlEnvironment(Environment):
    """A class written for TRL's `environment_factory`: `reset(**row)`, methods as tools, and optionally `get_reward`.

    With a mapping of factories, a row's `environment` column chooses one. `first` is an instance that the factory has
    already made.
    """

    def __init__(self, factory: Factory | Mapping[str, Factory], recipe: Recipe, code: UserCode, first: Any = None):
        self.code, self.has_other_rewards = code, bool(recipe.rewards)
        self.has_reward_functions = any(entry.function for entry in recipe.rewards)
        self.pools: dict[str | None, _Pool]
        if isinstance(factory, Mapping):
            self.pools = {name: _Pool(each, code) for name, each in factory.items()}
        else:
            self.pools = {None: _Pool(factory, code, first)}
            self.tools = self.pools[None].idle[0].toolbox.tools or None
        gives_rewards = any(hasattr(pool.idle[0].instance, "get_reward") for pool in self.pools.values())
        if not (gives_rewards or recipe.rewards or recipe.algorithm.spec.needs_teacher):
            raise InputError(f"{KEY} has neither `step` nor `get_reward`, and `rewards` is empty. Add one of them.")
        data, sources = recipe.data, (*recipe.data.train, *recipe.data.eval.values())
        self._answer_columns = answer_columns(recipe)
        self._prompt_columns = list(
            filter(None, ["prompt", data.prompt_key, *(source.prompt_key for source in sources)])
        )

    def open(self) -> Session:
        return _TrlSession(self)

    def row(self, prompt: Prompt) -> dict[str, Any]:
        """Rebuild a prompt's data row for `reset(**row)`, including its prompt and answer columns."""
        answers = {} if prompt.reference is None else dict.fromkeys(self._answer_columns, prompt.reference)
        return dict.fromkeys(self._prompt_columns, prompt.content) | answers | prompt.metadata


class _TrlSession(Session):
    """One episode on a pooled instance, which returns to the pool once reward functions no longer need it."""

    def __init__(self, owner: TrlEnvironment) -> None:
        self._owner, self._is_reusable = owner, True
        self.lease = Lease() if owner.has_reward_functions else None

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        row, pools = self._owner.row(prompt.copy()), self._owner.pools
        name = None if None in pools else str(row.pop("environment", None))
        if name not in pools:
            raise Unsupported(f"{prompt.origin}: its `environment` is {name!r}, and {KEY} has only {list(pools)}")
        self._pool = pools[name]
        self._pooled = await self._pool.take()
        self.tools, reset = self._pooled.toolbox.tools or None, self._pooled.instance.reset
        if not _takes_any_keyword(reset):
            row = {key: value for key, value in row.items() if key in signature(reset).parameters}
        with seeded(seed):
            observation = await self._owner.code.call(reset, **row)
        if observation is None:
            return None
        if isinstance(prompt.content, str):
            return prompt.content + _observation_text(observation)
        *earlier, last = prompt.content
        return [*earlier, last | {"content": last["content"] + _observation_text(observation)}]

    async def step(self, turn: AssistantTurn) -> Reply:
        if not self.tools:
            return Reply(done=True)
        reply = await self._pooled.toolbox.step(turn)
        replies = reply.content if isinstance(reply.content, list) else []
        # A call that timed out may still be running on the instance.
        self._is_reusable &= not any(each["content"].startswith("Error: TimeoutError") for each in replies)
        return reply

    async def final_reward(self) -> float | None:
        instance, reward = self._pooled.instance, 0.0
        if hasattr(instance, "get_reward"):
            reward = await self._owner.code.call(instance.get_reward)
        if self.lease:
            self.lease.instance = instance
        if self._is_reusable and self.lease:
            weakref.finalize(self.lease, self._pool.idle.append, self._pooled)
        elif self._is_reusable:
            self._pool.idle.append(self._pooled)
        if reward is None:  # TRL leaves it out of the sum
            return 0.0 if self._owner.has_other_rewards else None
        return float(reward)


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature(function).parameters.values())


def _observation_text(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    if isinstance(observation, list) and all(isinstance(part, dict) and "text" in part for part in observation):
        return "".join(part["text"] for part in observation)
    raise Unsupported(
        f"{KEY}: reset returned {observation!r:.60}. In a class for TRL it returns None, text, or blocks of text."
    )


class Lease:
    """A reservation of an environment instance for reward functions. No other episode gets it while the lease exists.

    Pickling a lease, to send it to another process, copies those attributes of the instance that can be pickled.
    """

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance  # None if its episode failed

    def __reduce__(self) -> tuple[Any, ...]:
        if self.instance is None:
            return Lease, ()
        state: Any = object.__getstate__(self.instance)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        pickled = {name: _try_pickle(value) for name, value in ((attributes or {}) | slots).items()}
        return _unpickle_lease, (_try_pickle(type(self.instance)), pickled)


def _try_pickle(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # a client, a lock or a process, which most reward functions do not read
        return None


def _unpickle_lease(pickled_kind: bytes | None, attributes: dict[str, bytes | None]) -> Lease:
    """Rebuild a lease on a copy of the instance. Reading an attribute that could not be pickled raises RunError."""
    kind = pickle.loads(pickled_kind) if pickled_kind else object

    def missing(_: Any, name: str) -> Any:
        if name not in attributes and (pickled_kind or name.startswith("__")):
            raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
        raise RunError(
            f"A reward function reads `{name}` of an environment, which cannot be pickled, and so cannot come from "
            "the rank that played the episode. Keep the result in a plain attribute, or return it from get_reward."
        )

    # A copy must not free what the instance itself still uses.
    members = {"__getattr__": missing, "__del__": lambda _: None}
    is_whole = pickled_kind and None not in attributes.values() and not hasattr(kind, "__del__")
    instance: Any = object.__new__(kind if is_whole else type(kind.__name__, (kind,), members))
    for name, value in attributes.items():
        if value is not None:
            object.__setattr__(instance, name, pickle.loads(value))
    return Lease(instance)
