"""The recipe: its types, files and validation. Nothing here imports torch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from rlhf.config.files import apply_overrides, read_recipe
from rlhf.config.recipe import Recipe
from rlhf.config.validation import validate


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    """Reads a YAML file, a shipped recipe or a mapping, applies `key=value` overrides, and validates the result."""
    settings = dict(source) if isinstance(source, Mapping) else read_recipe(os.fspath(source))
    return validate(apply_overrides(settings, overrides))


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
