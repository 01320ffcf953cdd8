"""Starting from an earlier run: its checkpoints as pretrained models, and an adapter whose training continues."""

import shutil
from pathlib import Path
from typing import Any

from rlhf.chat.template import read_chat_template
from rlhf.config.recipe import AnyRecipe, LoraConfig, OfflineRecipe
from rlhf.models.hub import is_checkpoint
from rlhf.models.lora.adapters import stored_adapter_settings
from rlhf.models.lora.tokens import token_ids, untrained_tokens
from rlhf.models.pretrained import ADAPTER_CONFIG, Pretrained, open_pretrained
from rlhf.runs.export import export, exported_start
from rlhf.runs.inputs import base_names
from rlhf.runs.writing import write_whole
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

ORIGIN = "origin.txt"  # in an export: the name that the recipe gave


def export_starts(recipe: AnyRecipe, into: Path, keys: tuple[str, ...] = ("",), again: bool = True) -> dict[str, str]:
    """Writes each checkpoint that one of `keys` names as a model folder. Returns the folders by key.

    Once written, a folder serves whatever becomes of its checkpoint. `again` is for a run with no step saved.
    """
    folders: dict[str, str] = {}
    names = {key: name for key, name in base_names(recipe.model_dump(mode="json")).items() if key.startswith(keys)}
    for key, name in names.items():
        first = next(other for other in names if names[other] == name)
        folder = into / first
        if key == first and again and (is_checkpoint(name) or not _stands_for(folder, name)):
            shutil.rmtree(folder, ignore_errors=True)
        if is_checkpoint(name) and not folder.exists():
            export(Path(name), folder, dtype_name=None if recipe.model.dtype == "auto" else recipe.model.dtype)
            write_whole(folder / ORIGIN, name)
        if folder.exists():
            folders[key] = str(exported_start(folder, bool(recipe.model.lora) and key == "model.name"))
    return folders


def _stands_for(folder: Path, name: str) -> bool:
    """An earlier try in the same `output_dir` may have started from another model."""
    is_named = Path(name).resolve().is_relative_to(folder.resolve())
    return is_named or ((folder / ORIGIN).exists() and (folder / ORIGIN).read_bytes() == name.encode())


def saved_lora(lora: LoraConfig | None, so_far: dict[str, Any]) -> LoraConfig | None:
    """Return `lora`, with what the run whose recipe is `so_far` once took from its starting model."""
    if not lora:
        return None
    saved = so_far["model"].get("lora") or {}
    given = lora.model_dump(exclude_unset=True, exclude_none=True)
    taken = saved if saved.get("reuse") else {key: saved.get(key) for key in ("reuse", "train_tokens")}
    return LoraConfig.model_validate(taken | given)


def starting_lora(recipe: AnyRecipe) -> tuple[LoraConfig | None, str | None]:
    """Settle `model.lora` for a new run: which adapter and which tokens it trains. Also returns a console note."""
    if not recipe.model.lora:
        return None, None
    source = open_pretrained(recipe.model.name, "model.name", recipe.model.unlisted)
    lora, adapter_note = _choose_adapter(source, recipe.model.lora)
    notes = [adapter_note] if adapter_note else []
    if lora.train_tokens:
        token_ids(source.tokenizer, lora.train_tokens, source.vocabulary)  # refuses a wrong one before weights load
    is_reward_model = isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores
    if lora.train_tokens is None and not is_reward_model:
        if recipe.data.chat_template:
            source.use_chat_template(read_chat_template(recipe.data.chat_template))
        if tokens := untrained_tokens(source, recipe.data):
            lora = lora.model_copy(update={"train_tokens": tokens})
            notes.append(f"Also training the tokens that the base never did: {printable(' '.join(tokens))}")
    return lora, "\n".join(notes) or None


def _choose_adapter(source: Pretrained, lora: LoraConfig) -> tuple[LoraConfig, str | None]:
    """Decide whether an adapter in `source` trains on, or is merged under a new one."""
    name = source.name
    if lora.reuse is False:
        return lora, None
    own = stored_adapter_settings(source, lora) if source.has_adapter else f"it has no {ADAPTER_CONFIG}"
    if isinstance(own, LoraConfig):
        return own, f"Continuing the adapter of rank {own.rank} in {name}"
    if lora.reuse:
        raise InputError(f"model.lora.reuse=true, but {name} has no adapter to continue: {own}. Remove the key.")
    if not source.has_adapter:
        return lora, None
    return lora.model_copy(update={"reuse": False}), f"The adapter in {name} is merged, and a new one trains: {own}"
