"""The kinds of environment that `rollout.environment` can name: tools, a Python class, or an OpenEnv server."""

from collections.abc import Callable

from rlhf.chat.rendering import Tools
from rlhf.config.recipe import Recipe
from rlhf.episodes.environment import Environment
from rlhf.episodes.environments.classes import open_factory
from rlhf.episodes.environments.openenv import OpenEnv
from rlhf.episodes.environments.toolbox import Toolbox
from rlhf.episodes.user_calls import UserCode
from rlhf.runtime.user_code import load_object

KEY = "rollout.environment"


def open_environment(recipe: Recipe, code: UserCode, players: int, can_call: Callable[[Tools], bool]) -> Environment:
    """Load or connect to the recipe's environment.

    `players` is the number of processes that play episodes, and so share an OpenEnv server's sessions. `can_call`
    returns whether the model can be offered the given tools.
    """
    config = recipe.rollout.environment
    assert config
    if config.openenv:
        return OpenEnv(recipe.rollout, players, can_call)
    if config.factory:
        return open_factory(load_object(config.factory, f"{KEY}.factory"), recipe, code)
    return Toolbox([load_object(address, f"{KEY}.tools") for address in config.tools], code, f"{KEY}.tools")
