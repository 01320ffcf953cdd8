"""The one validator: merged settings in, a resolved recipe or every mistake out."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from reward_server.secrets import MASK, masked
from rlhf.config.algorithm import METHODS, AlgorithmConfig
from rlhf.config.files import leaves, map_leaves
from rlhf.config.hints import hint, known_hint
from rlhf.config.recipe import LORA_RATE_FACTOR, AnyRecipe, OfflineRecipe, OptimizerConfig, Recipe
from rlhf.config.refusals import engine_refusals, offline_refusals, refusals, unread_keys
from rlhf.config.registry import ALGORITHMS, load_plugin
from rlhf.runtime.errors import InputError

Kind = TypeVar("Kind", bound=BaseModel)


def validate(settings: dict[str, Any], may_go_unread: Collection[str] = ()) -> AnyRecipe:
    """Return the resolved recipe. A key in `may_go_unread` that nothing reads is set to its default, not refused."""
    _refuse(list(_masked_secrets(settings)))
    recipe = parse(settings)
    if "lr" not in recipe.optimizer.model_fields_set:
        rate = full_rate(recipe)
        recipe.optimizer.fill("lr", float(f"{rate * LORA_RATE_FACTOR:g}") if recipe.model.lora else rate)
    if isinstance(recipe, OfflineRecipe):
        _refuse([*offline_refusals(recipe), *engine_refusals(recipe)])
        return recipe
    updates = recipe.train.updates_per_step * recipe.train.passes_per_step
    recipe.algorithm = recipe.algorithm.with_defaults(recipe.rollout.max_new_tokens, updates)
    for key in unread_keys(recipe).keys() & may_go_unread:
        name = key.removeprefix("algorithm.")
        recipe.algorithm.fill(name, AlgorithmConfig.model_fields[name].default)
    _refuse(refusals(recipe))
    return recipe


def parse(settings: dict[str, Any]) -> AnyRecipe:
    """Check each key alone, and fill in no derived default."""
    optimizer = settings.get("optimizer")
    if isinstance(optimizer, dict) and optimizer.get("lr") is None:
        settings = settings | {"optimizer": {key: value for key, value in optimizer.items() if key != "lr"}}
    return _typed(OfflineRecipe, settings) if _is_offline(settings) else _typed(Recipe, settings)


def full_rate(recipe: AnyRecipe) -> float:
    """Return the default learning rate without LoRA."""
    return recipe.algorithm.spec.lr if isinstance(recipe, OfflineRecipe) else OptimizerConfig().lr


def _is_offline(settings: dict[str, Any]) -> bool:
    """The name decides which keys exist, so an unknown one is refused before them. A plug-in may take any name."""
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
    """Yield a message for each secret that a stored recipe holds only as its mask."""
    hidden = dict(leaves(masked(map_leaves(settings, lambda _, value: _unmasked(value)))))
    for location, value in leaves(settings):
        if isinstance(value, str) and MASK in value and hidden.get(location, value) == value:
            yield (
                f"{'.'.join(map(str, location))} holds a secret that was masked when the recipe was stored. "
                f"Write ${{env:NAME}} in place of {MASK}, and export that variable."
            )


def _unmasked(value: Any) -> Any:
    """Put a word in each mask's place. Masking brings a secret's mask back, but not stars that are only text."""
    return value.replace(f"://{MASK}@", "://x:x@").replace(MASK, "x") if isinstance(value, str) else value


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
    key = ".".join(map(str, error["loc"]))
    value = masked(error["input"], key.rpartition(".")[2])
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
