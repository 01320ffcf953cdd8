"""Training and evaluation for Python programs. PyTorch is imported only when one of them is called."""

import gc
import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from rlhf.callbacks import Callbacks
from rlhf.config import load_recipe, settings_of
from rlhf.config.recipe import AnyRecipe
from rlhf.runtime.errors import InputError
from rlhf.runtime.user_code import PASSED, passing

RecipeLike = AnyRecipe | Mapping[str, Any] | str | os.PathLike[str]
Rewards = Iterable[Callable[..., Any] | BaseModel | dict[str, Any]]
Passed = dict[str, Any]  # by the address that stands for each in the recipe


def train(
    recipe: RecipeLike,
    rewards: Rewards | None = None,
    *,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Any] = (),
) -> Path:
    """Train or resume, and return the run folder. `recipe` is a loaded one, or whatever `load_recipe` takes.

    `rewards` replaces the recipe's list. Each is a function with TRL's or verl's signature, or an entry as a
    recipe has it, such as `{"function": brevity, "weight": 0.1}`.
    `data` and `eval_data` replace `data.train` and `data.eval`. Each is a `datasets.Dataset` or a list of rows, and
    `eval_data` may be a dict of those by name.
    A callback is a function of an `Event`, which stops the run by returning True, or a `TrainerCallback`.
    """
    recipe, passed = complete_recipe(recipe, rewards, data, eval_data)
    listeners = Callbacks(callbacks, recipe)
    from rlhf.jobs import run_training

    with passing(passed):
        return run_training(recipe, listeners)


def evaluate(
    recipe: RecipeLike,
    rewards: Rewards | None = None,
    *,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, dict[str, Any]]:
    """Score `model.name` on `eval_data`, else on `data`, else on `data.eval`, and return the figures of each set.

    The arguments are those of `train`.
    """
    recipe, passed = complete_recipe(recipe, rewards, None, data if eval_data is None else eval_data)
    listeners = Callbacks(callbacks, recipe)
    from rlhf.jobs import run_evaluation

    with passing(passed):
        return run_evaluation(recipe, listeners)


def import_heavy(module: str) -> ModuleType:
    """Import a module that brings in PyTorch, with the garbage collector paused: it would spend seconds in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        if was_enabled:
            gc.enable()


def complete_recipe(
    recipe: RecipeLike, rewards: Any = None, data: Any = None, eval_data: Any = None, overrides: Sequence[str] = ()
) -> tuple[AnyRecipe, Passed]:
    """Put the arguments into a copy of the recipe, and validate that again, as the caller may have set fields."""
    passed: Passed = {}
    sources: dict[str, Any] = {} if data is None else {"train": _source(data, "data", passed)}
    if isinstance(eval_data, Mapping):
        sources["eval"] = {name: _source(rows, f"eval_data[{name!r}]", passed) for name, rows in eval_data.items()}
    elif eval_data is not None:
        sources["eval"] = _source(eval_data, "eval_data", passed)
    if isinstance(recipe, Mapping):
        rewards = recipe.get("rewards") if rewards is None else rewards
        recipe = _paths_as_text({key: value for key, value in recipe.items() if key != "rewards"})
    entries = {} if rewards is None else {"rewards": _entries(rewards, passed)}
    if isinstance(recipe, Mapping):
        recipe = {**recipe, **entries}
    if isinstance(recipe, Mapping | str | os.PathLike):
        recipe, overrides = load_recipe(recipe, overrides), ()
    if not isinstance(recipe, AnyRecipe):
        raise InputError(f"expected a recipe, a dict of its keys or its file's name, not {type(recipe).__name__}")
    settings: dict[str, Any] = settings_of(recipe) | entries
    settings["data"] |= sources
    return load_recipe(settings, overrides), passed


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _entries(rewards: Any, passed: Passed) -> list[Any]:
    entries, functions = [], 0
    is_one = callable(rewards) or isinstance(rewards, str | Mapping | BaseModel) or not isinstance(rewards, Iterable)
    for reward in [rewards] if is_one else rewards:
        entry = {"function": reward} if callable(reward) else reward
        entry = entry.model_dump(mode="json") if isinstance(entry, BaseModel) else entry
        if isinstance(entry, Mapping) and callable(function := entry.get("function")):
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip("<>")
            functions += 1
            address = f"{PASSED}:{name}" + (f"_{functions}" if f"{PASSED}:{name}" in passed else "")
            passed[address], entry = function, {**entry, "function": address}
        entries.append(entry)
    return entries


def _source(rows: Any, argument: str, passed: Passed) -> str:
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    passed[address := f"{PASSED}:{argument}"] = rows
    return address
