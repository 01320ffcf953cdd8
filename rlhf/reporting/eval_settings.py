"""What an evaluation's results depend on besides the model, kept so that a comparison can tell when it differs."""

import hashlib
import json
from typing import Any

from rlhf.config.recipe import Recipe
from rlhf.config.rewards import RewardConfig, by_name

_DATA = {"system_prompt", "chat_template", "chat_template_kwargs"}
_ENVIRONMENT = {"tools", "factory", "agent", "max_turns", "max_reply_tokens"}


def eval_settings(recipe: Recipe) -> dict[str, Any]:
    """By recipe key, each with the value that is in effect. Addresses are left out, as they may hold secrets."""
    config, rollout = recipe.eval, recipe.rollout
    settings: dict[str, Any] = {
        "eval.samples_per_prompt": config.samples_per_prompt,
        "eval.max_new_tokens": config.max_new_tokens or rollout.max_new_tokens,
        "eval.temperature": config.temperature or rollout.temperature,
        "eval.top_p": config.top_p,
        "eval.top_k": config.top_k,
        "rollout.stop": rollout.stop,
        "rollout.environment": rollout.environment and rollout.environment.model_dump(include=_ENVIRONMENT),
    }
    settings |= {f"data.{key}": value for key, value in recipe.data.model_dump(mode="json", include=_DATA).items()}
    return settings | {f"rewards.{name}": _reward(entry) for name, entry in by_name(recipe.rewards).items()}


def _reward(entry: RewardConfig) -> dict[str, Any]:
    kept = {"verifier", "weight", "data_sources", "fallback_for", "options"}
    fields = entry.model_dump(mode="json", include=kept, exclude_defaults=True)
    if entry.function:
        fields["function"] = entry.function.rpartition(":")[2]  # its file may have moved
    if "options" in fields:  # they may hold a key
        fields["options"] = "#" + hashlib.sha256(json.dumps(fields["options"], sort_keys=True).encode()).hexdigest()[:8]
    return fields
