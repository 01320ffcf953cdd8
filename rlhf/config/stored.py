"""Writes a recipe into a run folder, reads it back, and compares it for a resume. No secret is written."""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from reward_server.secrets import MASK, REFERENCE, is_secret, masked
from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.files import Location, Settings, leaves, map_leaves, place, read_yaml
from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.config.refusals import unread_keys
from rlhf.config.registry import ALGORITHMS
from rlhf.config.validation import full_rate, parse
from rlhf.runtime.errors import InputError

CONFIG, VARIABLES = "config.yaml", "variables.json"
_DERIVED_NOTE = "# Defaults that were filled in above. Each follows the keys that it came from, unless it is changed.\n"
_FREE_FORM = {"options", "args"}  # the run cannot tell what a variable means there, so it keeps only a digest
DERIVED = "derived"  # in a stored recipe: the defaults that were filled in, by key
LR = "optimizer.lr"

# Files without `derived` are known by these keys. Their comment names the algorithm, in case `name` was edited.
_FILLED_IN_RL = {
    *("norm_mean", "norm_std", "whiten_advantages", "reduction"),
    *("kl_in_reward", "force_on_policy_ratio", "overlong_buffer", "dynamic_sampling"),
}
_FILLED_OFFLINE = {"train_on", "loss", "beta", "label_smoothing", "sft_coef", "center_coef"}
_COMMENT = re.compile(rb"^# The defaults of (\S+) are filled in here\.", re.MULTILINE)
_NULLABLE = [key for key, field in AlgorithmConfig.model_fields.items() if field.default is None]
# Those files may also give these keys where nothing reads them, which their releases did not refuse.
_ONCE_UNCHECKED = ("algorithm.kl_estimator", "algorithm.sampler_clip_low", "algorithm.sampler_clip_high")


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


class Layer(NamedTuple):
    """One file or mapping of a recipe."""

    settings: Settings  # with null for each default that was filled in
    derived: Settings  # those defaults, by key
    unchecked: Settings  # values that an earlier release stored, and that need not be read


def derived_values(recipe: AnyRecipe) -> Settings:
    """Return the defaults that validation filled in, and that no program has set since, by key."""
    algorithm, optimizer = recipe.algorithm, recipe.optimizer
    unset = [key for key in _NULLABLE if key not in algorithm.model_fields_set] if isinstance(recipe, Recipe) else []
    values = {f"algorithm.{key}": getattr(algorithm, key) for key in unset if getattr(algorithm, key) is not None}
    return values if "lr" in optimizer.model_fields_set else values | {LR: optimizer.lr}


def split_derived(settings: Settings, text: bytes = b"") -> Layer:
    """Take the defaults that were filled in out of `settings`. `text` is their file."""
    settings = dict(settings)
    is_released = text and DERIVED not in settings and _has_keys(settings, _FILLED_IN_RL)
    unchecked = {key: value_at(settings, key) for key in _ONCE_UNCHECKED} if is_released else {}
    recorded = settings.pop(DERIVED) if DERIVED in settings else _inferred(settings, text)
    if not isinstance(recorded, dict | None):
        raise InputError(f"{DERIVED} should list the defaults that a run filled in, by key. Remove it.")
    derived = {key: value for key, value in (recorded or {}).items() if _is_same(value_at(settings, str(key)), value)}
    for key in derived:
        section, name = key.split(".", 1)
        settings[section] = settings[section] | {name: None}
    return Layer(settings, derived, unchecked)


def value_at(settings: Settings, key: str) -> Any:
    section, _, name = key.partition(".")
    return settings[section].get(name) if isinstance(settings.get(section), dict) else None


def _has_keys(settings: Settings, keys: set[str]) -> bool:
    return isinstance(settings.get("algorithm"), dict) and settings["algorithm"].keys() >= keys


def _is_same(first: Any, second: Any) -> bool:
    """Compare two scalars, either of which may still be text as it was typed."""
    if first is None:
        return False
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return str(first).lower() == str(second).lower()


def _inferred(settings: Settings, text: bytes) -> Settings:
    """For a full dump that does not list its defaults: each value that is what the dump's other keys would give."""
    if not _has_keys(settings, _FILLED_IN_RL) and not _has_keys(settings, _FILLED_OFFLINE):
        return {}
    section, comment = settings["algorithm"], _COMMENT.search(text)
    name = comment[1].decode(errors="replace") if comment else section.get("name", AlgorithmConfig().name)
    section = section | {"name": name}
    if isinstance(name, str) and name in ALGORITHMS and "plugin" in section:
        section["plugin"] = None
    sizes = {key: settings.get(key) for key in ("rollout", "train")} if section.keys() >= _FILLED_IN_RL else {}
    try:
        old = parse({"model": {"name": "-"}, "algorithm": section, **sizes})
    except InputError:  # validation reports it, unless a later layer mends it
        return {}
    # Before LoRA had a rate of its own, its runs had the full one. Repeating such a run must not change that.
    defaults: Settings = {} if value_at(settings, "model.lora") is not None else {LR: full_rate(old)}
    if isinstance(old, Recipe):
        updates = old.train.updates_per_step * old.train.passes_per_step
        for key in _NULLABLE:
            filled = old.algorithm.model_copy(update={key: None}).with_defaults(old.rollout.max_new_tokens, updates)
            defaults[f"algorithm.{key}"] = getattr(filled, key)
    return {key: value for key, value in defaults.items() if value is not None}
