"""The recipe settings that an evaluation's results depend on, recorded to tell whether two are comparable."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from reward_server.secrets import masked
from rlhf.config.environment import EnvironmentConfig
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.config.rewards import RewardConfig, by_name
from rlhf.runs.inputs import Inputs
from rlhf.runtime.fingerprints import digest

_DATA_KEYS = {"system_prompt", "chat_template", "chat_template_kwargs", "max_prompt_tokens", "max_tokens"}
_SOURCE_KEYS = {"system_prompt", "chat_template_kwargs", "max_new_tokens"}  # that a held-out set may have of its own
_ENVIRONMENT_KEYS = {"tools", "factory", "agent", "max_turns", "max_reply_tokens"}


def eval_settings(recipe: AnyRecipe, inputs: Inputs) -> dict[str, Any]:
    """Return the value in effect of each recipe key that an evaluation's results depend on, apart from the model.

    Code and templates are given as their hashes in `inputs`, since a file may move. URLs are left out, as they may
    hold secrets.
    """
    data = recipe.data.model_dump(mode="json", include=_DATA_KEYS)
    data["chat_template"] = _hash_of_files(inputs, "data.chat_template") or data["chat_template"]
    settings = {f"data.{key}": masked(value, key) for key, value in data.items()}
    held_out = {key: recipe.data.sources[key] for key in recipe.data.eval_keys}
    for key, source in held_out.items():
        own = source.model_dump(mode="json", include=_SOURCE_KEYS, exclude_none=True)
        settings |= {f"{key}.{name}": masked(value, name) for name, value in own.items()}
    if isinstance(recipe, OfflineRecipe):
        algorithm = recipe.algorithm.model_dump(mode="json", exclude={"reference_model"})
        return settings | {f"algorithm.{key}": value for key, value in algorithm.items()}
    environments = {"rollout.environment": recipe.rollout.environment} | {
        f"{key}.environment": recipe.environment_of(key) for key, source in held_out.items() if source.environment
    }
    settings |= _sampling_settings(recipe) | {key: _environment_settings(one) for key, one in environments.items()}
    code = {key: _hash_of_files(inputs, f"{key}.") for key in environments}
    for index, (name, entry) in enumerate(by_name(recipe.rewards).items()):
        settings[f"rewards.{name}"] = _reward_settings(entry)
        code[f"rewards.{name}"] = _hash_of_files(inputs, f"rewards.{index}.")
    return settings | {f"the code of {key}": value for key, value in code.items() if value}


def evaluation_fingerprint(settings: Mapping[str, Any], rows: Mapping[str, str]) -> str:
    """Return one hash of an evaluation's `settings` and of `rows`, the fingerprint of each held-out set by name."""
    return digest([json.dumps([settings, rows], sort_keys=True)])


def _sampling_settings(recipe: Recipe) -> dict[str, Any]:
    config, rollout = recipe.eval, recipe.rollout
    settings = {
        "eval.samples_per_prompt": config.samples_per_prompt,
        "eval.max_new_tokens": config.max_new_tokens or rollout.max_new_tokens,
        "rollout.stop": rollout.stop,
    }
    if not config.samples_per_prompt:
        return settings
    temperature = config.temperature or rollout.temperature
    return settings | {"eval.temperature": temperature, "eval.top_p": config.top_p, "eval.top_k": config.top_k}


def _environment_settings(environment: EnvironmentConfig | None) -> dict[str, Any] | None:
    if not environment:
        return None
    fields = environment.model_dump(include=_ENVIRONMENT_KEYS)
    fields["tools"] = list(map(_object_name, fields["tools"]))
    return fields | {key: _object_name(fields[key]) for key in ("factory", "agent") if fields[key]}


def _reward_settings(entry: RewardConfig) -> dict[str, Any]:
    kept = {"verifier", "function", "weight", "data_sources", "fallback_for", "options"}
    fields = entry.model_dump(mode="json", include=kept, exclude_defaults=True)
    fields |= {key: _object_name(fields[key]) for key in ("verifier", "function") if key in fields}
    if "options" in fields:  # masked, so that a rotated key is the same setting
        text = json.dumps(masked(fields["options"]), sort_keys=True)
        fields["options"] = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
    return fields


def _object_name(address: str) -> str:
    """Return the `name` of an address such as `file.py:name`, which stays the same if the file moves."""
    return address.rpartition(":")[2]


def _hash_of_files(inputs: Inputs, prefix: str) -> str | None:
    """Return one hash of all the files under the recipe keys that start with `prefix`, or None if there are none."""
    hashes = [value for key, files in inputs.items() if key.startswith(prefix) for value in files.values()]
    return "#" + digest(hashes) if hashes else None
