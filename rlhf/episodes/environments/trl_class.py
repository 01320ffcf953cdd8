"""A class written for TRL's `environment_factory`: `reset(**row)`, methods that are tools, and perhaps `get_reward`."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from reward_server.signatures import signature
from rlhf.config.recipe import Recipe
from rlhf.data.layout import answer_keys
from rlhf.episodes.blame import describe
from rlhf.episodes.environment import AssistantTurn, Environment, Reply, Session, Unsupported
from rlhf.episodes.environments.lease import Lease
from rlhf.episodes.environments.seeding import seeded
from rlhf.episodes.environments.toolbox import Toolbox
from rlhf.episodes.user_calls import UserCode
from rlhf.runtime.errors import InputError
from rlhf.types import Message, Prompt

KEY = "rollout.environment.factory"
Factory = Callable[[], Any]


def is_trl_style(kind: Any) -> bool:
    """Of a class or an instance. One of TRL's may well have a tool that is called `step`."""
    if not hasattr(kind, "step"):
        return True
    try:
        get_json_schema(kind.step)
        mentioned = f"{kind.step.__annotations__} {kind.step.__code__.co_names}"
        return _takes_any_keyword(kind.reset) and "Reply" not in mentioned
    except Exception:  # it is no tool
        return False


@dataclass(frozen=True)
class _Made:
    instance: Any
    toolbox: Toolbox


class _Pool:
    """Instances are reset and used again, as in TRL: many connect to something when they are made, and never let go."""

    def __init__(self, factory: Factory, code: UserCode, first: Any = None) -> None:
        self._factory, self._code = factory, code
        try:
            self.idle = deque([self._with_tools(factory() if first is None else first)])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{KEY}: making an instance failed with {describe(error)}") from None

    async def take(self) -> _Made:
        return self.idle.pop() if self.idle else await self._code.call(lambda: self._with_tools(self._factory()))

    def _with_tools(self, instance: Any) -> _Made:
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"{KEY}: {type(instance).__name__} has no method `reset`")
        tools = [getattr(instance, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
        key = f"{KEY} is read as a class for TRL, whose public methods are tools"
        return _Made(instance, Toolbox(tools, self._code, key))


class TrlClass(Environment):
    def __init__(self, factory: Factory | Mapping[str, Factory], recipe: Recipe, code: UserCode, first: Any = None):
        """`first` is an instance that the factory has already made."""
        self.code, self.has_other_rewards = code, bool(recipe.rewards)
        self.lends = any(entry.function for entry in recipe.rewards)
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
        settings = filter(None, [data.answer_key, *(source.answer_key for source in sources)])
        self._answers = [key.split(".")[-1] for setting in settings for key in answer_keys(setting)]
        self._prompts = list(filter(None, ["prompt", data.prompt_key, *(source.prompt_key for source in sources)]))

    def open(self) -> Session:
        return _Episode(self)

    def row(self, prompt: Prompt) -> dict[str, Any]:
        """With the two columns that were taken out of it."""
        answers = {} if prompt.reference is None else dict.fromkeys(self._answers, prompt.reference)
        return dict.fromkeys(self._prompts, prompt.content) | answers | prompt.metadata


class _Episode(Session):
    def __init__(self, owner: TrlClass) -> None:
        self._owner, self._is_reusable = owner, True
        self.lease = Lease() if owner.lends else None

    async def reset(self, prompt: Prompt, seed: int) -> str | list[Message] | None:
        row, pools = self._owner.row(prompt.copy()), self._owner.pools
        name = None if None in pools else str(row.pop("environment", None))
        if name not in pools:
            raise Unsupported(f"{prompt.origin}: its `environment` is {name!r}, and {KEY} has only {list(pools)}")
        self._pool = pools[name]
        self._made = await self._pool.take()
        self.tools, reset = self._made.toolbox.tools or None, self._made.instance.reset
        if not _takes_any_keyword(reset):
            row = {key: value for key, value in row.items() if key in signature(reset).parameters}
        with seeded(seed):
            observation = await self._owner.code.call(reset, **row)
        if observation is None:
            return None
        if isinstance(prompt.content, str):
            return prompt.content + _text(observation)
        prompt.content[-1]["content"] += _text(observation)
        return prompt.content

    async def step(self, turn: AssistantTurn) -> Reply:
        if not self.tools:
            return Reply(done=True)
        reply = await self._made.toolbox.step(turn)
        replies = reply.content if isinstance(reply.content, list) else []
        # A call that was given up may still be at work on the instance.
        self._is_reusable &= not any(each["content"].startswith("Error: TimeoutError") for each in replies)
        return reply

    async def final_reward(self) -> float | None:
        instance, reward = self._made.instance, 0.0
        if hasattr(instance, "get_reward"):
            reward = await self._owner.code.call(instance.get_reward)
        if self.lease:
            self.lease.instance = instance
        if self._is_reusable and self.lease:
            weakref.finalize(self.lease, self._pool.idle.append, self._made)
        elif self._is_reusable:
            self._pool.idle.append(self._made)
        if reward is None:  # TRL leaves it out of the sum
            return 0.0 if self._owner.has_other_rewards else None
        return float(reward)


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature(function).parameters.values())


def _text(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    if isinstance(observation, list) and all(isinstance(part, dict) and "text" in part for part in observation):
        return "".join(part["text"] for part in observation)
    raise Unsupported(
        f"{KEY}: reset returned {observation!r:.60}. In a class for TRL it returns None, text, or blocks of text."
    )
