"""Starting from an earlier run: its checkpoints as pretrained models, and an adapter whose training continues."""

import shutil
from pathlib import Path
from typing import Any

from rlhf.config.recipe import AnyRecipe, LoraConfig, OfflineRecipe
from rlhf.models.chat_templates import apply_chat_template
from rlhf.models.hub import is_checkpoint
from rlhf.models.lora.adapters import stored_adapter_settings
from rlhf.models.lora.tokens import token_ids, untrained_tokens
from rlhf.models.pretrained import ADAPTER_CONFIG, Pretrained, open_pretrained
from rlhf.runs.export import export, folder_to_load
from rlhf.runs.inputs import base_names
from rlhf.runs.writing import write_whole
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

ORIGIN = "origin.txt"  # in the export of a checkpoint: its path, as the recipe gave it


def export_starts(recipe: AnyRecipe, into: Path, keys: tuple[str, ...] = ("",), again: bool = True) -> dict[str, str]:
    """Export each checkpoint that the recipe names as a model to `into/KEY`, and return those folders by recipe key.

    Only the recipe keys that start with one of `keys` count. An existing export is reused, even after its checkpoint is
    deleted. With `again`, for a run that has saved no step, a checkpoint that still exists is exported anew, and an
    export of another model is deleted.
    """
    folders: dict[str, str] = {}
    names = {key: name for key, name in base_names(recipe.model_dump(mode="json")).items() if key.startswith(keys)}
    for key, name in names.items():
        first_key = next(other for other in names if names[other] == name)  # keys that name one model share its export
        folder = into / first_key
        if key == first_key and again and (is_checkpoint(name) or not is_export_of(folder, name)):
            shutil.rmtree(folder, ignore_errors=True)
        if is_checkpoint(name) and not folder.exists():
            export(Path(name), folder, dtype_name=None if recipe.model.dtype == "auto" else recipe.model.dtype)
            write_whole(folder / ORIGIN, name)
        if folder.exists():
            folders[key] = str(folder_to_load(folder, bool(recipe.model.lora) and key == "model.name"))
    return folders


def is_export_of(folder: Path, name: str) -> bool:
    """Return whether `folder` was exported from the checkpoint `name`, or `name` is a path inside `folder`."""
    is_inside = Path(name).resolve().is_relative_to(folder.resolve())
    return is_inside or ((folder / ORIGIN).exists() and (folder / ORIGIN).read_bytes() == name.encode())


def saved_lora(lora: LoraConfig | None, saved_settings: dict[str, Any]) -> LoraConfig | None:
    """Return `model.lora` for a resume: `lora`, with the keys that `starting_lora` chose when the run began.

    `saved_settings` is the run's stored recipe. A key that the user has set is left as it is.
    """
    if not lora:
        return None
    saved = saved_settings["model"].get("lora") or {}
    given = lora.model_dump(exclude_unset=True, exclude_none=True)
    chosen = saved if saved.get("reuse") else {key: saved.get(key) for key in ("reuse", "train_tokens")}
    return LoraConfig.model_validate(chosen | given)


def starting_lora(recipe: AnyRecipe) -> tuple[LoraConfig | None, str | None]:
    """Return `model.lora` for a new run, and a note for the console on what was chosen.

    It chooses whether to continue the starting model's adapter, and which tokens' embeddings to train as well.
    """
    if not recipe.model.lora:
        return None, None
    source = open_pretrained(recipe.model.name, "model.name", recipe.model.unlisted)
    lora, adapter_note = _choose_adapter(source, recipe.model.lora)
    notes = [adapter_note] if adapter_note else []
    added = apply_chat_template(source, recipe.data.chat_template)[0] if recipe.data.chat_template else []
    if lora.train_tokens:
        token_ids(source.tokenizer, lora.train_tokens, source.vocabulary)  # raises for an unknown token
    is_reward_model = isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores
    if lora.train_tokens is None:
        untrained = [] if is_reward_model else untrained_tokens(source, recipe.data)
        if tokens := list(dict.fromkeys([*untrained, *added])):
            lora = lora.model_copy(update={"train_tokens": tokens})
            notes.append(f"Also training the tokens that the base never did: {printable(' '.join(tokens))}")
    return lora, "\n".join(notes) or None


def _choose_adapter(source: Pretrained, lora: LoraConfig) -> tuple[LoraConfig, str | None]:
    """Choose between continuing the adapter in `source` and merging it under a new one. Return settings and a note."""
    name = source.name
    if lora.reuse is False:
        return lora, None
    # Either the adapter's settings, or the reason why it cannot be continued.
    found = stored_adapter_settings(source, lora) if source.has_adapter else f"it has no {ADAPTER_CONFIG}"
    if isinstance(found, LoraConfig):
        return found, f"Continuing the adapter of rank {found.rank} in {name}"
    if lora.reuse:
        raise InputError(f"model.lora.reuse=true, but {name} has no adapter to continue: {found}. Remove the key.")
    if not source.has_adapter:
        return lora, None
    return lora.model_copy(update={"reuse": False}), f"The adapter in {name} is merged, and a new one trains: {found}"
