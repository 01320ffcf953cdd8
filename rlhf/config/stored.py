"""A recipe as a run stores it, and as a resume compares it. Nothing that leaves here holds a secret."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import yaml

from reward_server.secrets import MASK, REFERENCE, is_secret, masked
from rlhf.config.bounded_yaml import read_yaml
from rlhf.config.derived import DERIVED, LR, Settings, derived_values, value_at
from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.refusals import unread_keys
from rlhf.config.validation import full_rate
from rlhf.config.variables import Location, leaves, map_leaves, place
from rlhf.runtime.errors import InputError

CONFIG, VARIABLES = "config.yaml", "variables.json"
_DERIVED_NOTE = "# Defaults that were filled in above. Each follows the keys that it came from, unless it is changed.\n"
_FREE_FORM = {"options", "args"}  # the run cannot tell what a variable means there, so it keeps only a digest


def as_written(recipe: AnyRecipe) -> Settings:
    """Dump the recipe with `${env:NAME}` wherever that was written. It still holds any secret that was typed out."""
    references = _references(recipe)
    settings: Settings = map_leaves(recipe.model_dump(mode="json"), lambda at, value: references.get(at, value))
    return settings | {DERIVED: derived_values(recipe)}


def dump_recipe(recipe: AnyRecipe) -> str:
    settings = as_written(recipe)
    derived = {DERIVED: settings.pop(DERIVED)}
    return _as_yaml(masked(settings)) + _DERIVED_NOTE + _as_yaml(derived)


def recipe_files(recipe: AnyRecipe) -> dict[str, str]:
    """Return the text of each file that records the recipe, by its name."""
    references = _references(recipe)
    values = {place(at): value for at, value in leaves(recorded_settings(recipe)) if at in references}
    files = {VARIABLES: json.dumps(values, indent=1)} if values else {}
    return files | {CONFIG: dump_recipe(recipe)}


def recorded_settings(recipe: AnyRecipe) -> Settings:
    """Dump the values that are in effect, without the secrets."""
    references = _references(recipe)

    def recorded(location: Location, value: Any) -> Any:
        if location not in references or value == MASK or not _FREE_FORM & set(location):
            return value
        return _digest(value)

    return map_leaves(_without_secrets(recipe), recorded)


def read_stored(path: Path) -> Any:
    """Read a run's or a checkpoint's `config.yaml`, with the values that its variables had. It is not validated."""
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        return settings
    settings.pop(DERIVED, None)
    if not path.with_name(VARIABLES).exists():
        return settings
    try:
        values = dict(json.loads(path.with_name(VARIABLES).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path.with_name(VARIABLES)} is not readable as JSON: {error}") from None
    return map_leaves(
        settings, lambda at, value: values.get(place(at), value) if REFERENCE.search(str(value)) else value
    )


def settings_to_compare(saved: Settings, recipe: AnyRecipe) -> tuple[Settings, Settings]:
    """Return a stored run's settings and the recipe's. They differ in no secret, and in no key that goes unread."""
    now = recorded_settings(recipe)
    shown = {place(at): value for at, value in leaves(now)}
    plain = {place(at): value for at, value in leaves(_without_secrets(recipe))}
    unread = unread_keys(recipe) if isinstance(recipe, Recipe) else {}

    def aligned(location: Location, value: Any) -> Any:
        key = place(location)
        if key not in plain:
            return value
        is_same = value == _digest(plain[key]) or _without_user(value) == _without_user(plain[key])
        return shown[key] if is_same or key in unread else value

    return map_leaves(masked(saved), aligned), now


def keep_derived(recipe: AnyRecipe, saved: Settings) -> None:
    """Give a resuming recipe, in place, the derived defaults that its run began with, so that the update holds.

    That holds for those which the recipe spelled out, as the run's own `config.yaml` does, and for LoRA's rate in a
    run from before it had its own.
    """
    derived, spelled_out = derived_values(recipe), recipe._origin.derived
    if recipe.model.lora and LR in derived and value_at(saved, LR) == full_rate(recipe):
        recipe.optimizer.lr = full_rate(recipe)
    if not isinstance(recipe, Recipe):
        return
    for name, most in (("token_budget", math.inf), ("overlong_buffer", recipe.rollout.max_new_tokens)):
        key, value = f"algorithm.{name}", value_at(saved, f"algorithm.{name}")
        if key in derived and isinstance(value, int) and str(spelled_out.get(key)) == str(value) and value <= most:
            recipe.algorithm.fill(name, value)


def _references(recipe: AnyRecipe) -> dict[Location, str]:
    """Return how each value that came from a variable was written, unless a program has set another since."""
    references, loaded = recipe._origin.references, recipe._origin.loaded
    values = ((at, place(at), value) for at, value in leaves(recipe.model_dump(mode="json")))
    return {at: references[key] for at, key, value in values if key in loaded and loaded[key] == value}


def _without_secrets(recipe: AnyRecipe) -> Settings:
    """A variable that is named like a secret is one wherever it stands, such as in the path of a URL."""
    references = _references(recipe)

    def hidden(location: Location, value: Any) -> Any:
        for name in REFERENCE.findall(references.get(location, "")) if isinstance(value, str) else ():
            if is_secret(name, os.environ.get(name)):
                value = value.replace(os.environ[name], MASK)
        return value

    return masked(map_leaves(recipe.model_dump(mode="json"), hidden))


def _digest(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(_without_user(value)).encode()).hexdigest()[:16]


def _without_user(value: Any) -> Any:
    return value.replace(f"://{MASK}@", "://") if isinstance(value, str) else value


def _as_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
