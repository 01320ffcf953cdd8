"""The kinds of environment that `rollout.environment` can name."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from rlhf.chat.rendering import Tools
from rlhf.config.recipe import Recipe
from rlhf.episodes.environment import Environment
from rlhf.episodes.environments.openenv import OpenEnv
from rlhf.episodes.environments.own_class import OwnClass
from rlhf.episodes.environments.seeding import prepare_seeding
from rlhf.episodes.environments.toolbox import Toolbox
from rlhf.episodes.environments.trl_class import TrlClass, is_trl_style
from rlhf.episodes.user_calls import UserCode
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.user_code import load_object

KEY = "rollout.environment"


def open_environment(recipe: Recipe, code: UserCode, players: int, can_call: Callable[[Tools], bool]) -> Environment:
    """Every rank calls it. `players` ranks play episodes, and `can_call` says if the model can use some tools."""
    config = recipe.rollout.environment
    assert config
    if config.openenv:
        return OpenEnv(recipe.rollout, players, can_call)
    if config.factory:
        prepare_seeding()
        return _of_factory(load_object(config.factory, f"{KEY}.factory"), recipe, code)
    return Toolbox([load_object(address, f"{KEY}.tools") for address in config.tools], code, f"{KEY}.tools")


def _of_factory(factory: Any, recipe: Recipe, code: UserCode) -> Environment:
    if isinstance(factory, Mapping):
        return TrlClass(factory, recipe, code)
    if inspect.isclass(factory) and hasattr(factory, "step"):
        return TrlClass(factory, recipe, code) if is_trl_style(factory) else OwnClass(factory, code)
    try:
        first = factory()  # only an instance shows which kind it is
    except Exception:  # either kind reports that in its own way
        return TrlClass(factory, recipe, code) if inspect.isclass(factory) else OwnClass(factory, code)
    if is_trl_style(first):
        return TrlClass(factory, recipe, code, first)
    if hasattr(first, "close"):
        with suppress(Exception), closing(EventLoop("environment")) as loop:  # it was never reset
            loop.call(first.close)
    return OwnClass(factory, code)
