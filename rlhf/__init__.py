"""RLHF on DeepSpeed, vLLM and HTTP verifiers. The names in `__all__` are the Python API; the rest is private."""

from typing import TYPE_CHECKING, Any

from rlhf.api import evaluate, import_heavy, train
from rlhf.callbacks import Event
from rlhf.config import load_recipe
from rlhf.config.recipe import OfflineRecipe, Recipe
from rlhf.config.registry import AlgorithmSpec, register_algorithm
from rlhf.episodes.environment import Reply
from rlhf.runtime.errors import InputError, RunError

if TYPE_CHECKING:
    from rlhf.policy import Episode, Outputs, Policy, Sequence

__all__ = [
    "AlgorithmSpec",
    "Episode",
    "Event",
    "InputError",
    "OfflineRecipe",
    "Outputs",
    "Policy",
    "Recipe",
    "Reply",
    "RunError",
    "Sequence",
    "evaluate",
    "load_recipe",
    "register_algorithm",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the names that need PyTorch when they are first used, so that `import rlhf` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_heavy("rlhf.policy"), name)
