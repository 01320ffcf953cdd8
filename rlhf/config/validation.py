"""Turns merged settings into a recipe with its derived defaults, or raises an InputError that lists the mistakes."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from reward_server.secrets import MASK, masked
from rlhf.config.algorithm import METHODS, AlgorithmConfig
from rlhf.config.files import leaves, map_leaves
from rlhf.config.hints import foreign_key_hint, hint
from rlhf.config.recipe import LORA_RATE_FACTOR, AnyRecipe, OfflineRecipe, OptimizerConfig, Recipe
from rlhf.config.refusals import offline_refusals, rl_refusals, unread_keys
from rlhf.config.registry import ALGORITHMS, load_plugin
from rlhf.runtime.errors import InputError

Kind = TypeVar("Kind", bound=BaseModel)


def validate(settings: dict[str, Any], tolerated: Collection[str] = ()) -> AnyRecipe:
    """Check the settings, fill in the derived defaults, and return the recipe.

    A key that has no effect is refused, unless it is in `tolerated`: then it is reset to its default.
    """
    _raise_if_any(list(_masked_secrets(settings)))
    recipe = parse(settings)
    if "lr" not in recipe.optimizer.model_fields_set:
        rate = default_lr(recipe)
        recipe.optimizer.set_default("lr", float(f"{rate * LORA_RATE_FACTOR:g}") if recipe.model.lora else rate)
    if isinstance(recipe, OfflineRecipe):
        if "beta" not in recipe.algorithm.model_fields_set:
            recipe.algorithm.set_default("beta", recipe.algorithm.default_beta)
        _raise_if_any(offline_refusals(recipe))
        return recipe
    updates = recipe.train.updates_per_step * recipe.train.passes_per_step
    recipe.algorithm = recipe.algorithm.with_defaults(recipe.response_limits, updates)
    for key in unread_keys(recipe).keys() & tolerated:
        name = key.removeprefix("algorithm.")
        recipe.algorithm.set_default(name, AlgorithmConfig.model_fields[name].default)
    _raise_if_any(rl_refusals(recipe))
    return recipe


def parse(settings: dict[str, Any]) -> AnyRecipe:
    """Build the recipe and check each key's own value. It fills in no derived default, and checks no combination."""
    for name, derived in (("optimizer", "lr"), ("algorithm", "beta")):  # null asks for the default
        if isinstance(section := settings.get(name), dict) and section.get(derived) is None:
            settings = settings | {name: {key: value for key, value in section.items() if key != derived}}
    return _validate_as(OfflineRecipe, settings) if _is_offline(settings) else _validate_as(Recipe, settings)


def default_lr(recipe: AnyRecipe) -> float:
    """Return the default learning rate of the recipe's method, without LoRA."""
    return recipe.algorithm.spec.lr if isinstance(recipe, OfflineRecipe) else OptimizerConfig().lr


def _is_offline(settings: dict[str, Any]) -> bool:
    """Return whether `algorithm.name` is an offline method. It loads the plug-in first, which may take any name.

    The name decides which other keys exist, so an unknown one is refused here, before they are checked.
    """
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, dict):
        return False
    if isinstance(plugin := algorithm.get("plugin"), str) and plugin:
        load_plugin(plugin, "algorithm.plugin")
    if not isinstance(name := algorithm.get("name"), str) or name in ALGORITHMS:
        return False
    if name not in METHODS:
        names = [*ALGORITHMS, *METHODS]
        nearest = get_close_matches(name.lower(), names, 1, cutoff=0.7)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise InputError(f"algorithm.name={name} is unknown. {guess}Choose from {', '.join(names)}.")
    return True


def _masked_secrets(settings: dict[str, Any]) -> Iterator[str]:
    """Yield an error message for each setting that holds `***` where a secret was masked as the recipe was stored."""
    hidden = dict(leaves(masked(map_leaves(settings, lambda _, value: _unmasked(value)))))
    for location, value in leaves(settings):
        if isinstance(value, str) and MASK in value and hidden.get(location, value) == value:
            yield (
                f"{'.'.join(map(str, location))} holds a secret that was masked when the recipe was stored. "
                f"Write ${{env:NAME}} in place of {MASK}, and export that variable."
            )


def _unmasked(value: Any) -> Any:
    """Replace each `***` in a string with a dummy value. Return anything else unchanged.

    The caller masks the result again: if the stars come back, they hid a secret and were not ordinary text.
    """
    return value.replace(f"://{MASK}@", "://x:x@").replace(MASK, "x") if isinstance(value, str) else value


def _validate_as(kind: type[Kind], settings: dict[str, Any]) -> Kind:
    """Validate the settings with pydantic, and raise its errors as one InputError in a recipe's terms."""
    try:
        return kind.model_validate(
            {key: {} if _is_empty_section(key, value) else value for key, value in settings.items()}
        )
    except ValidationError as error:
        explained = (_explain(each, kind, settings) for each in error.errors())
        raise InputError("\n".join(dict.fromkeys(explained))) from None


def _raise_if_any(messages: list[str]) -> None:
    if messages:
        raise InputError("\n".join(messages))


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key with its pydantic field, each section before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in dict.fromkeys(_sections_in(field.annotation)):
            yield from recipe_keys(inner, f"{prefix}{name}.")


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the section classes in a type annotation, such as `LoraConfig` in `LoraConfig | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _is_empty_section(key: str, value: Any) -> bool:
    """Return whether `value` is the null that YAML reads for a section whose lines are all commented out."""
    field = Recipe.model_fields.get(key)
    return value is None and field is not None and field.annotation in list(_sections_in(field.annotation))


def _explain(error: ErrorDetails, kind: type[BaseModel], settings: dict[str, Any]) -> str:
    """Return a message for one of pydantic's errors that names the key and its value, with any secret masked."""
    key = ".".join(map(str, error["loc"]))
    value = masked(error["input"], key.rpartition(".")[2])
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "extra_forbidden":
        if kind is OfflineRecipe and key in dict(recipe_keys()):
            return f"{key} has no effect with algorithm.name={settings['algorithm']['name']}. Remove the key."
        keys = [name for name, _ in recipe_keys(kind)]
        if kind is Recipe and key in dict(recipe_keys(OfflineRecipe)):
            known = foreign_key_hint(error["loc"], value, keys)
            return f"{key} is not a recipe key of RL. It goes with algorithm.name={', '.join(METHODS)}.{known}"
        return f"{key} is not a recipe key.{hint(error['loc'], value, keys)}"
    if error["type"] == "missing":
        return f"{'model.name' if key == 'model' else key} is missing."
    if error["type"] == "model_type":
        return f"{key}={value!r}: should be a section of keys and values."
    if error["type"] == "string_type" and isinstance(value, dict | list):
        return f"{key}={value!r}: should be text. Put text that holds a colon or a bracket in quotes."
    return f"{key}={'null' if value is None else value}: {reason.rstrip('.')}."
