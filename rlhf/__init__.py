"""RLHF on DeepSpeed, vLLM and HTTP verifiers. The names in `__all__` are the Python API; the rest is private."""

from rlhf.api import evaluate, train
from rlhf.callbacks import Event
from rlhf.config import load_recipe
from rlhf.config.offline import OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.registry import AlgorithmSpec, register_algorithm
from rlhf.episodes.environment import Reply
from rlhf.runtime.errors import InputError, RunError

__all__ = [
    "AlgorithmSpec",
    "Event",
    "InputError",
    "OfflineRecipe",
    "Recipe",
    "Reply",
    "RunError",
    "evaluate",
    "load_recipe",
    "register_algorithm",
    "train",
]
