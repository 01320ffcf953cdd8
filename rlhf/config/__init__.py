"""The recipe: its types, files and validation. Nothing here imports torch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from reward_server.secrets import remember
from rlhf.config.files import expand_variables, flat_key, leaves, merge_layers, read_layers, variable_references
from rlhf.config.recipe import AnyRecipe, LoraConfig, Origin
from rlhf.config.section import frozen, with_values
from rlhf.config.stored import as_written, dump_recipe, split_derived, value_at
from rlhf.config.validation import validate

__all__ = ["dump_recipe", "frozen", "load_recipe", "settings_of", "with_values"]


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Any:
    """Read a YAML file, a shipped recipe or a mapping, apply `key=value` overrides, and validate the result.

    Returns a `Recipe`, or an `OfflineRecipe` if `algorithm.name` is SFT, a reward model or DPO. Raises InputError
    with every mistake that it finds.
    """
    if isinstance(source, Mapping):
        layers = [split_derived(dict(source))]
    else:
        layers = [split_derived(settings, text) for settings, text in read_layers(os.fspath(source))]
    written = merge_layers([layer.settings for layer in layers], overrides)
    settings = expand_variables(written)
    remember(settings)
    unchecked = [key for layer in layers for key, value in layer.unchecked.items() if value_at(written, key) == value]
    recipe = validate(settings, tolerated=unchecked)
    references = variable_references(written)
    values = leaves(recipe.model_dump(mode="json")) if references else ()
    recipe._origin = Origin(
        references=references,
        loaded={flat_key(at): value for at, value in values if flat_key(at) in references},
        derived={key: value for layer in layers for key, value in layer.derived.items()},
    )
    return recipe


def settings_of(recipe: AnyRecipe) -> dict[str, Any]:
    """Return `recipe` as a nested dict that `load_recipe` turns back into it, with any fields set since loading."""
    settings = as_written(recipe)
    if isinstance(lora := recipe.model.lora, LoraConfig):  # a continued adapter supplies the keys left out
        given = lora.model_dump(exclude_unset=True) | lora.model_dump(exclude_defaults=True)
        settings["model"]["lora"] = {key: settings["model"]["lora"][key] for key in given}
    return settings
