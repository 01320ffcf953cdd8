"""The one validator: merged settings in, a resolved recipe or every mistake out."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rlhf.config.hints import hint, known_hint
from rlhf.config.offline import METHODS, AnyRecipe, OfflineRecipe, offline_refusals
from rlhf.config.recipe import Recipe
from rlhf.config.refusals import engine_refusals, refusals
from rlhf.config.registry import ALGORITHMS
from rlhf.runtime.errors import InputError
from rlhf.runtime.user_code import load_module

Kind = TypeVar("Kind", bound=BaseModel)


def validate(settings: dict[str, Any]) -> AnyRecipe:
    if is_offline(settings):
        return _validate_offline(settings)
    recipe = parse(settings)
    updates = recipe.train.updates_per_step * recipe.train.passes_per_step
    recipe.algorithm = recipe.algorithm.with_defaults(recipe.rollout.max_new_tokens, updates)
    _refuse(refusals(recipe))
    return recipe


def is_offline(settings: dict[str, Any]) -> bool:
    """A user's own algorithm may have the name of one of these methods."""
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, dict) or not isinstance(name := algorithm.get("name"), str):
        return False
    if name in METHODS and isinstance(plugin := algorithm.get("plugin"), str):
        load_module(plugin, "algorithm.plugin")
    return name in METHODS and name not in ALGORITHMS


def parse(settings: dict[str, Any]) -> Recipe:
    """Checks each key alone, and fills in none of the algorithm's defaults."""
    recipe = _typed(Recipe, settings)
    algorithm = recipe.algorithm
    if algorithm.plugin:
        load_module(algorithm.plugin, "algorithm.plugin")
    if algorithm.name not in ALGORITHMS:
        names = [*ALGORITHMS, *METHODS]
        nearest = get_close_matches(algorithm.name.lower(), names, 1)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise InputError(f"algorithm.name={algorithm.name} is unknown. {guess}Choose from {', '.join(names)}.")
    return recipe


def _validate_offline(settings: dict[str, Any]) -> OfflineRecipe:
    recipe = _typed(OfflineRecipe, settings)
    if "lr" not in recipe.optimizer.model_fields_set:
        recipe.optimizer.lr = recipe.algorithm.spec.lr
    _refuse([*offline_refusals(recipe), *engine_refusals(recipe)])
    return recipe


def _typed(kind: type[Kind], settings: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(
            {key: {} if _is_empty_section(key, value) else value for key, value in settings.items()}
        )
    except ValidationError as error:
        explained = (_explain(each, kind, settings) for each in error.errors())
        raise InputError("\n".join(dict.fromkeys(explained))) from None


def _refuse(messages: list[str]) -> None:
    if messages:
        raise InputError("\n".join(messages))


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field, each section before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in dict.fromkeys(_sections_in(field.annotation)):
            yield from recipe_keys(inner, f"{prefix}{name}.")


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _is_empty_section(key: str, value: Any) -> bool:
    """A heading whose lines are all commented out reads as null."""
    field = Recipe.model_fields.get(key)
    return value is None and field is not None and field.annotation in list(_sections_in(field.annotation))


def _explain(error: ErrorDetails, kind: type[BaseModel], settings: dict[str, Any]) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "extra_forbidden":
        if kind is OfflineRecipe and key in dict(recipe_keys()):
            return f"{key} has no effect with algorithm.name={settings['algorithm']['name']}. Remove the key."
        keys = [name for name, _ in recipe_keys(kind)]
        if kind is Recipe and key in dict(recipe_keys(OfflineRecipe)):
            known = known_hint(error["loc"], value, keys)
            return f"{key} is not a recipe key of RL. It goes with algorithm.name={', '.join(METHODS)}.{known}"
        return f"{key} is not a recipe key.{hint(error['loc'], value, keys)}"
    if error["type"] == "missing":
        return f"{'model.name' if key == 'model' else key} is missing."
    if error["type"] == "model_type":
        return f"{key}={value!r}: should be a section of keys and values."
    if error["type"] == "string_type" and isinstance(value, dict | list):
        return f"{key}={value!r}: should be text. Put text that holds a colon or a bracket in quotes."
    return f"{key}={'null' if value is None else value}: {reason.rstrip('.')}."
