"""The recipe: its types, files and validation. Nothing here imports torch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from reward_server.secrets import remember
from rlhf.config.files import combine, leaves, place, read_layers, references_in, with_variables
from rlhf.config.recipe import AnyRecipe, LoraConfig
from rlhf.config.section import Origin
from rlhf.config.stored import as_written, dump_recipe, split_derived, value_at
from rlhf.config.validation import validate

__all__ = ["dump_recipe", "load_recipe", "settings_of"]


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Any:
    """Reads a YAML file, a shipped recipe or a mapping, applies `key=value` overrides, and validates the result.

    That is a `Recipe` or, as `algorithm.name` decides, an `OfflineRecipe`.
    """
    if isinstance(source, Mapping):
        layers = [split_derived(dict(source))]
    else:
        layers = [split_derived(settings, text) for settings, text in read_layers(os.fspath(source))]
    written = combine([layer.settings for layer in layers], overrides)
    settings = with_variables(written)
    remember(settings)
    unchecked = [key for layer in layers for key, value in layer.unchecked.items() if value_at(written, key) == value]
    recipe = validate(settings, may_go_unread=unchecked)
    references = references_in(written)
    values = leaves(recipe.model_dump(mode="json")) if references else ()
    recipe._origin = Origin(
        references=references,
        loaded={place(at): value for at, value in values if place(at) in references},
        derived={key: value for layer in layers for key, value in layer.derived.items()},
    )
    return recipe


def settings_of(recipe: AnyRecipe) -> dict[str, Any]:
    """Return settings that load as `recipe` again, with any fields that a program has set since it was loaded."""
    settings = as_written(recipe)
    if isinstance(lora := recipe.model.lora, LoraConfig):  # a continued adapter supplies the keys left out
        given = lora.model_dump(exclude_unset=True) | lora.model_dump(exclude_defaults=True)
        settings["model"]["lora"] = {key: settings["model"]["lora"][key] for key in given}
    return settings
