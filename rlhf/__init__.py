"""RLHF on DeepSpeed, vLLM and HTTP verifiers. The names in `__all__` are the Python API; the rest is private."""

from typing import TYPE_CHECKING, Any

from rlhf.api import evaluate, import_heavy, train
from rlhf.callbacks import Event
from rlhf.config import load_recipe
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.recipe import OfflineRecipe, Recipe
from rlhf.config.registry import AlgorithmSpec, register_algorithm
from rlhf.episodes.environment import Reply
from rlhf.runtime.errors import InputError, RunError
from rlhf.types import Prompt

if TYPE_CHECKING:
    from rlhf.algorithms.losses import Tokens
    from rlhf.algorithms.trajectory import Trajectory
    from rlhf.policy import Episode, Outputs, Policy, Sequence

__all__ = [
    "AlgorithmConfig",
    "AlgorithmSpec",
    "Episode",
    "Event",
    "InputError",
    "OfflineRecipe",
    "Outputs",
    "Policy",
    "Prompt",
    "Recipe",
    "Reply",
    "RunError",
    "Sequence",
    "Tokens",
    "Trajectory",
    "evaluate",
    "load_recipe",
    "register_algorithm",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the names that need PyTorch when they are first used, so that `import rlhf` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    modules = {"Tokens": "rlhf.algorithms.losses", "Trajectory": "rlhf.algorithms.trajectory"}
    return getattr(import_heavy(modules.get(name, "rlhf.policy")), name)
