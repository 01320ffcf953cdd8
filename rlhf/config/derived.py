"""Defaults that follow from other keys. A run's `config.yaml` spells them out, and they must go on following."""

import re
from typing import Any, NamedTuple

from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.registry import ALGORITHMS
from rlhf.config.validation import full_rate, parse
from rlhf.runtime.errors import InputError

Settings = dict[str, Any]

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
