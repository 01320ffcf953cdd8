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
from rlhf.config.files import Location, Settings, flat_key, leaves, map_leaves, read_yaml
from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.config.refusals import unread_keys
from rlhf.config.registry import ALGORITHMS
from rlhf.config.section import JSON_NUMBER
from rlhf.config.validation import default_lr, parse
from rlhf.runtime.errors import InputError

CONFIG, VARIABLES = "config.yaml", "variables.json"
_DERIVED_NOTE = "# Defaults that were filled in above. Each follows the keys that it came from, unless it is changed.\n"
_FREE_FORM = {"options", "args"}  # a variable under these keys may be a secret, so only its digest is stored
DERIVED = "derived"  # in a stored recipe: the defaults that were filled in, by key
LR = "optimizer.lr"

# Older releases stored no `derived` list. Such a file is recognized by having all of these keys in `algorithm`.
# Its comment names the algorithm whose defaults it holds, which matters if `name` was edited since.
_RL_DUMP_KEYS = {
    *("norm_mean", "norm_std", "whiten_advantages", "reduction"),
    *("kl_in_reward", "force_on_policy_ratio", "overlong_buffer", "dynamic_sampling"),
}
_OFFLINE_DUMP_KEYS = {"train_on", "loss", "beta", "label_smoothing", "sft_coef", "center_coef"}
_COMMENT = re.compile(rb"^# The defaults of (\S+) are filled in here\.", re.MULTILINE)
_NULLABLE = [key for key, field in AlgorithmConfig.model_fields.items() if field.default is None]
# Those releases did not refuse these keys where they have no effect, so their files may hold such values.
_ONCE_UNCHECKED = ("algorithm.kl_estimator", "algorithm.sampler_clip_low", "algorithm.sampler_clip_high")


def as_written(recipe: AnyRecipe) -> Settings:
    """Return the recipe as a nested dict, with `${env:NAME}` unexpanded. Secrets that were typed out are not masked.

    An extra key, `derived`, repeats the algorithm settings and learning rate that validation filled in.
    """
    references = _references_in_effect(recipe)
    settings: Settings = map_leaves(recipe.model_dump(mode="json"), lambda at, value: references.get(at, value))
    return settings | {DERIVED: derived_values(recipe)}


def dump_recipe(recipe: AnyRecipe) -> str:
    """Return the recipe as the YAML of a `config.yaml`, with every default filled in and every secret masked."""
    settings = as_written(recipe)
    derived = {DERIVED: settings.pop(DERIVED)}
    return as_yaml(masked(settings)) + _DERIVED_NOTE + as_yaml(derived)


def recipe_files(recipe: AnyRecipe) -> dict[str, str]:
    """Return the text of the files that record the recipe, by name: `config.yaml`, and any `variables.json`."""
    references = _references_in_effect(recipe)
    values = {flat_key(at): value for at, value in leaves(recorded_settings(recipe)) if at in references}
    files = {VARIABLES: json.dumps(values, indent=1)} if values else {}
    return files | {CONFIG: dump_recipe(recipe)}


def recorded_settings(recipe: AnyRecipe) -> Settings:
    """Dump the recipe with its variables expanded, and its secrets masked or replaced by digests."""
    references = _references_in_effect(recipe)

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
        settings, lambda at, value: values.get(flat_key(at), value) if REFERENCE.search(str(value)) else value
    )


def settings_to_compare(saved: Settings, recipe: AnyRecipe) -> tuple[Settings, Settings]:
    """Return a stored run's settings and the recipe's, in a form in which a resume can compare them.

    The two never differ in a secret, or in a key that has no effect.
    """
    now = recorded_settings(recipe)
    shown = {flat_key(at): value for at, value in leaves(now)}
    plain = {flat_key(at): value for at, value in leaves(_without_secrets(recipe))}
    unread = unread_keys(recipe) if isinstance(recipe, Recipe) else {}

    def aligned(location: Location, value: Any) -> Any:
        key = flat_key(location)
        if key not in plain:
            return value
        is_same = value == _digest(plain[key]) or _without_masked_login(value) == _without_masked_login(plain[key])
        return shown[key] if is_same or key in unread else value

    return map_leaves(masked(saved), aligned), now


def with_stored_defaults(recipe: AnyRecipe, saved: Settings) -> AnyRecipe:
    """Return a copy of a resuming recipe with the derived defaults that its `saved` run began with.

    Deriving them again could change the objective. This covers `token_budget` and `overlong_buffer` if the recipe
    spells them out, as the run's own `config.yaml` does, and the learning rate of a LoRA run that was started when
    LoRA had no default of its own.
    """
    recipe = recipe.model_copy(deep=True)
    derived, spelled_out = derived_values(recipe), recipe._origin.derived
    if recipe.model.lora and LR in derived and value_at(saved, LR) == default_lr(recipe):
        recipe.optimizer.lr = default_lr(recipe)
    if isinstance(recipe, Recipe):
        for name, most in (("token_budget", math.inf), ("overlong_buffer", min(recipe.response_limits))):
            key, value = f"algorithm.{name}", value_at(saved, f"algorithm.{name}")
            if key in derived and isinstance(value, int) and str(spelled_out.get(key)) == str(value) and value <= most:
                recipe.algorithm.set_default(name, value)
    return recipe


def _references_in_effect(recipe: AnyRecipe) -> dict[Location, str]:
    """Return the `${env:NAME}` text of each value that came from one, by location, unless the value was set since."""
    references, loaded = recipe._origin.references, recipe._origin.loaded
    values = ((at, flat_key(at), value) for at, value in leaves(recipe.model_dump(mode="json")))
    return {at: references[key] for at, key, value in values if key in loaded and loaded[key] == value}


def _without_secrets(recipe: AnyRecipe) -> Settings:
    """Dump the recipe with its secrets masked. A variable named like a secret is masked even inside a URL's path."""
    references = _references_in_effect(recipe)

    def hidden(location: Location, value: Any) -> Any:
        for name in REFERENCE.findall(references.get(location, "")) if isinstance(value, str) else ():
            if is_secret(name, os.environ.get(name)):
                value = value.replace(os.environ[name], MASK)
        return value

    return masked(map_leaves(recipe.model_dump(mode="json"), hidden))


def _digest(value: Any) -> str:
    """Return a short hash that a stored recipe holds in place of a value that may be secret."""
    return "sha256:" + hashlib.sha256(json.dumps(_without_masked_login(value)).encode()).hexdigest()[:16]


def _without_masked_login(value: Any) -> Any:
    """Remove the `***@` that masking leaves in a URL that had a user and password."""
    return value.replace(f"://{MASK}@", "://") if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e-3`, which is no number to PyYAML, but is one in a recipe's options."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", JSON_NUMBER, list("-0123456789"))


def as_yaml(settings: Settings) -> str:
    """Return settings as YAML that reads back as the same recipe."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class Layer(NamedTuple):
    """One file or mapping of a recipe, with the derived defaults that a run stored in it set apart."""

    settings: Settings  # with null for each default that was filled in
    derived: Settings  # those defaults, by key
    unchecked: Settings  # values that an older release stored, which are not refused if they have no effect


def derived_values(recipe: AnyRecipe) -> Settings:
    """Return the defaults that validation filled in, and that no program has set since, by key."""
    algorithm, optimizer = recipe.algorithm, recipe.optimizer
    derivable = _NULLABLE if isinstance(recipe, Recipe) else {"beta"} & set(recipe.algorithm.spec.keys)
    unset = [key for key in derivable if key not in algorithm.model_fields_set]
    values = {f"algorithm.{key}": getattr(algorithm, key) for key in unset if getattr(algorithm, key) is not None}
    return values if "lr" in optimizer.model_fields_set else values | {LR: optimizer.lr}


def split_derived(settings: Settings, text: bytes = b"") -> Layer:
    """Return a `Layer` of `settings` in which the defaults that a run filled in are null, to be computed again.

    They are the keys listed under `derived` that still have the listed value. `text` is the file's content, from which
    those of an older release are inferred.
    """
    settings = dict(settings)
    is_old_dump = text and DERIVED not in settings and _has_keys(settings, _RL_DUMP_KEYS)
    unchecked = {key: value_at(settings, key) for key in _ONCE_UNCHECKED} if is_old_dump else {}
    recorded = settings.pop(DERIVED) if DERIVED in settings else _infer_derived(settings, text)
    if not isinstance(recorded, dict | None):
        raise InputError(f"{DERIVED} should list the defaults that a run filled in, by key. Remove it.")
    derived = {key: value for key, value in (recorded or {}).items() if _is_same(value_at(settings, str(key)), value)}
    for key in derived:
        section, name = key.split(".", 1)
        settings[section] = settings[section] | {name: None}
    return Layer(settings, derived, unchecked)


def value_at(settings: Settings, key: str) -> Any:
    """Return the value of a key of the form `section.name`, or None if it is missing."""
    section, _, name = key.partition(".")
    return settings[section].get(name) if isinstance(settings.get(section), dict) else None


def _has_keys(settings: Settings, keys: set[str]) -> bool:
    """Return whether the `algorithm` section has all of `keys`."""
    return isinstance(settings.get("algorithm"), dict) and settings["algorithm"].keys() >= keys


def _is_same(first: Any, second: Any) -> bool:
    """Return whether two scalars are equal and not null. Either may still be the text that was typed."""
    if first is None:
        return False
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return str(first).lower() == str(second).lower()


def _infer_derived(settings: Settings, text: bytes) -> Settings:
    """Find the derived defaults in an older `config.yaml`, which does not list them, and return them by key.

    They are what the file's other keys would give. The caller checks whether the file really holds those values.
    """
    if not _has_keys(settings, _RL_DUMP_KEYS) and not _has_keys(settings, _OFFLINE_DUMP_KEYS):
        return {}
    section, comment = settings["algorithm"], _COMMENT.search(text)
    name = comment[1].decode(errors="replace") if comment else section.get("name", AlgorithmConfig().name)
    section = section | {"name": name}
    if isinstance(name, str) and name in ALGORITHMS and "plugin" in section:
        section["plugin"] = None
    sizes = {key: settings.get(key) for key in ("rollout", "train")} if section.keys() >= _RL_DUMP_KEYS else {}
    try:
        old = parse({"model": {"name": "-"}, "algorithm": section, **sizes})
    except InputError:  # validation reports it, unless a later layer corrects it
        return {}
    # LoRA runs of those releases used full fine-tuning's learning rate, and repeating one must keep it.
    defaults: Settings = {} if value_at(settings, "model.lora") is not None else {LR: default_lr(old)}
    if isinstance(old, Recipe):
        updates = old.train.updates_per_step * old.train.passes_per_step
        for key in _NULLABLE:
            filled = old.algorithm.model_copy(update={key: None}).with_defaults(old.response_limits, updates)
            defaults[f"algorithm.{key}"] = getattr(filled, key)
    return {key: value for key, value in defaults.items() if value is not None}
