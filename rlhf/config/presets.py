"""A run's `config.yaml` has its algorithm's defaults written out. They must not follow it to another algorithm."""

import re
from typing import Any

from rlhf.config.algorithm import AlgorithmConfig
from rlhf.config.registry import ALGORITHMS
from rlhf.config.validation import is_offline, parse

# The comment names the algorithm a second time, so that an edit of `name` in a copy of the file shows.
NOTE = "# The defaults of {} are filled in here. Under another name, that algorithm's take their place."
_NOTED = re.compile(rb"^# The defaults of (\S+) are filled in here\.", re.MULTILINE)
_ALWAYS_FILLED = {
    *("norm_mean", "norm_std", "whiten_advantages", "reduction"),
    *("kl_in_reward", "force_on_policy_ratio", "overlong_buffer", "dynamic_sampling"),
}

Settings = dict[str, Any]


def algorithm_name(settings: Settings) -> Any:
    section = settings.get("algorithm")
    return (section if isinstance(section, dict) else {}).get("name", AlgorithmConfig.model_fields["name"].default)


def noted_name(text: bytes) -> str | None:
    return match[1].decode(errors="replace") if (match := _NOTED.search(text)) else None


def without_defaults(settings: Settings, filled_for: str | None, name: Any) -> Settings:
    """Nulls what another algorithm than `name` filled in. With no `filled_for`, the keys show whether one did."""
    section = settings.get("algorithm")
    if not isinstance(section, dict) or not (filled_for or section.keys() >= _ALWAYS_FILLED):
        return settings
    filled_for = filled_for or algorithm_name(settings)
    if filled_for == name or not isinstance(name, str) or is_offline({"algorithm": {"name": filled_for}}):
        return settings
    sizes = {key: settings.get(key) for key in ("rollout", "train")}
    plugin = None if isinstance(filled_for, str) and filled_for in ALGORITHMS else section.get("plugin")
    old = parse({"model": {"name": "-"}, "algorithm": section | {"name": filled_for, "plugin": plugin}, **sizes})

    def is_filled_in(key: str) -> bool:
        blank = old.algorithm.model_copy(update={key: None})
        updates = old.train.updates_per_step * old.train.passes_per_step
        default = getattr(blank.with_defaults(old.rollout.max_new_tokens, updates), key)
        return default is not None and default == getattr(old.algorithm, key)

    nullable = [key for key, field in AlgorithmConfig.model_fields.items() if field.default is None and key in section]
    return settings | {"algorithm": section | dict.fromkeys(filter(is_filled_in, nullable))}
