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
Passed = dict[str, Any]  # a program's functions and rows, by the placeholder that names each in the recipe


def train(
    recipe: RecipeLike,
    rewards: Rewards | None = None,
    *,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Any] = (),
) -> Path:
    """Train or resume, and return the run folder. `recipe` is a loaded one, or whatever `load_recipe` takes.

    `rewards` replaces the recipe's list. Each is a function with TRL's or verl's signature, or a dict with the
    keys of a recipe's entry, such as `{"function": brevity, "weight": 0.1}`.
    `data` and `eval_data` replace `data.train` and `data.eval`. Each is a `datasets.Dataset` or a list of rows, and
    `eval_data` may be a dict of those by name.
    A callback is a function of an `Event`, which stops the run by returning True, or a `TrainerCallback`.
    """
    recipe, passed = complete_recipe(recipe, rewards, data, eval_data)
    checked_callbacks = Callbacks(callbacks, recipe)
    with passing(passed):
        return import_heavy("rlhf.jobs").run_training(recipe, checked_callbacks)


def evaluate(
    recipe: RecipeLike,
    rewards: Rewards | None = None,
    *,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, dict[str, Any]]:
    """Score `model.name` on `eval_data`, else `data`, else the recipe's `data.eval`, and return each set's figures.

    The result maps a set's name to its counts and figures, which in RL are under "greedy" and "sampled". They are also
    written to `eval.json` in `output_dir`. The arguments are those of `train`.
    """
    recipe, passed = complete_recipe(recipe, rewards, None, data if eval_data is None else eval_data)
    checked_callbacks = Callbacks(callbacks, recipe)
    with passing(passed):
        return import_heavy("rlhf.jobs").run_evaluation(recipe, checked_callbacks)


def import_heavy(module: str) -> ModuleType:
    """Import a module that imports PyTorch, with the garbage collector paused, which saves seconds."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors; PyTorch reads it once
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
    """Return a validated copy of the recipe with the arguments of `train` in it, and the objects that it names.

    Functions and rows cannot be part of a recipe, so it holds a placeholder for each. Use the recipe inside
    `passing(objects)`, where those placeholders resolve.
    """
    passed: Passed = {}
    sources: dict[str, Any] = {} if data is None else {"train": _data_source(data, "data", passed)}
    if isinstance(eval_data, Mapping):
        sources["eval"] = {name: _data_source(rows, f"eval_data[{name!r}]", passed) for name, rows in eval_data.items()}
    elif eval_data is not None:
        sources["eval"] = _data_source(eval_data, "eval_data", passed)
    if isinstance(recipe, Mapping):
        rewards = recipe.get("rewards") if rewards is None else rewards
        recipe = _paths_as_text({key: value for key, value in recipe.items() if key != "rewards"})
    entries = {} if rewards is None else {"rewards": _reward_entries(rewards, passed)}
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
    """Replace every `Path` in nested settings by its string."""
    if isinstance(value, Mapping):
        return {key: _paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _reward_entries(rewards: Any, passed: Passed) -> list[Any]:
    """Turn one reward, or a collection of them, into a recipe's entries. Functions are added to `passed`."""
    if callable(rewards) or isinstance(rewards, str | Mapping | BaseModel) or not isinstance(rewards, Iterable):
        rewards = [rewards]
    entries, function_count = [], 0
    for entry in rewards:
        if callable(entry):
            entry = {"function": entry}
        elif isinstance(entry, BaseModel):
            entry = entry.model_dump(mode="json")
        if isinstance(entry, Mapping) and callable(function := entry.get("function")):
            function_count += 1
            placeholder = f"{PASSED}:{_function_name(function)}"
            if placeholder in passed:
                placeholder += f"_{function_count}"
            passed[placeholder] = function
            entry = {**entry, "function": placeholder}
        entries.append(entry)
    return entries


def _function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, of the one inside a partial, or of a callable object's class."""
    inner = getattr(function, "func", function)
    return getattr(inner, "__name__", type(function).__name__).strip("<>")


def _data_source(rows: Any, argument: str, passed: Passed) -> str:
    """Return a recipe's source for `rows`: their path, or a placeholder under which they are added to `passed`."""
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    placeholder = f"{PASSED}:{argument}"
    passed[placeholder] = rows
    return placeholder
