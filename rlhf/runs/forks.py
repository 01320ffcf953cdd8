"""`train.fork_from`: a new run that starts with the weights, optimizer and state of another run's checkpoint.

The parent may still be training, and delete that checkpoint at any moment. So the fork first links its files into its
own folder, and keeps them until it has a checkpoint of its own.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rlhf.config import with_values
from rlhf.config.data import training_sources
from rlhf.config.recipe import AnyRecipe, LoraConfig
from rlhf.config.stored import CONFIG, settings_to_compare, with_stored_defaults
from rlhf.runs.checkpoints import (
    CONTENTS,
    MANIFEST,
    find_checkpoint,
    list_checkpoints,
    load_records,
    load_weights,
    read_settings,
    read_state,
    verify_checkpoint,
)
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import base_names, fingerprint
from rlhf.runs.resume import Change, SavedRun, changed_settings
from rlhf.runs.starts import ORIGIN, is_export_of, saved_lora
from rlhf.runs.state import RunState
from rlhf.runs.writing import PARTIAL, sync_tree, write_error, write_whole
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.recipe_models import Models
from rlhf.trainer.snapshot import snapshot_mismatch

KEY = "train.fork_from"
_CRITIC, _REFERENCE = "algorithm.critic_model", "algorithm.reference_model"


@dataclass(frozen=True)
class Fork:
    """The start of a run that has `train.fork_from`, and no checkpoint of its own yet."""

    name: str  # the value of `train.fork_from`
    source: Path  # the parent's checkpoint, which may be gone by now
    checkpoint: Path  # the fork's links to its files
    parent: RunState  # as that checkpoint has it
    settings: dict[str, Any]  # the parent's recipe at that step

    def complete(self, recipe: AnyRecipe) -> AnyRecipe:
        """Return the recipe with the defaults that the parent chose. Raise InputError if it cannot continue that."""
        if recipe.train.steps and recipe.train.steps <= self.parent.step:
            raise self.nothing_to_train(f"train.steps={recipe.train.steps}")
        lora, stored = saved_lora(recipe.model.lora, self.settings), self.settings["model"].get("lora")
        if (lora is None) != (stored is None):
            raise self._other_model(f"it was trained {'without' if lora else 'with'} LoRA")
        if lora:
            theirs, ours = _meaning_of(LoraConfig.model_validate(stored)), _meaning_of(lora)
            if key := next((key for key in ours if ours[key] != theirs[key]), None):
                raise self._other_model(f"its model.lora.{key} is {theirs[key]}, and this run's is {ours[key]}")
        return with_stored_defaults(with_values(recipe, {"model.lora": lora}), self.settings)

    def starting_state(self, recipe: AnyRecipe) -> tuple[RunState, list[Change]]:
        """Return the state from which the fork trains, and its origin and changed settings for `changes.jsonl`."""
        state, changes = read_state(self.checkpoint), changed_settings(self.settings, recipe)
        load_records(self.checkpoint, state)
        state.first_step, state.forked_from = state.step, self.name
        state.bases, state.base_checksums, state.inputs = {}, {}, {}  # `load_weights` compares those that matter
        state.free_data(self.settings)
        if any(key.startswith(("seed", "data.", "rollout.")) for key in changes):
            state.data = state.data.without_plans()
        if any(key.startswith(("data.", "algorithm.train_on")) for key in changes):
            state.reference = {}  # the same rows may now give other tokens
        if changes.keys() & {"algorithm.kl_coef", "algorithm.kl_target"}:
            state.learner.kl_coef = None
        if "optimizer.name" in changes:
            state.optimizer_start = dict(state.learner.updates)
        origin = Change(KEY, None, str(self.source), f"Forked from {self.source}, after step {state.step}")
        return state, [origin, *_changed_paths(self.settings, recipe), *changes.values()]

    def verify(self, ranks: Ranks, resolved: AnyRecipe) -> None:
        """Raise InputError if the checkpoint is damaged, or a quick hash shows that its base is not `model.name`."""
        try:
            verify_checkpoint(ranks, self.checkpoint)
        except InputError as error:
            cause = str(error).replace(str(self.checkpoint), str(self.source)).removesuffix(" There is no older one.")
            raise InputError(cause) from None
        self._require_same_base(resolved, self.parent.bases, fingerprint(resolved.model.name))

    def load_weights(self, recipe: AnyRecipe, state: RunState, models: Models) -> list[str]:
        """Load the parent's weights and optimizer state, and return notes for the console on what starts anew.

        `state` must have the hashes of the fork's own pretrained models. It loses what belongs to those that differ.
        """
        self._require_same_base(recipe, self.parent.base_checksums, state.base_checksums.get("model.name"))
        self._require_same_base(recipe, self.parent.bases, state.bases.get("model.name"))
        if mismatch := snapshot_mismatch(models.policy.shard, self.checkpoint / "policy"):
            raise self._other_model(mismatch)
        notes = ["The optimizer's state starts anew"] if state.optimizer_start == state.learner.updates else []
        critic, stored = models.critic, self.checkpoint / "critic"
        if not (critic and stored.exists() and self._has_same(_CRITIC, recipe, state)):
            critic = None
            for counts in (state.learner.updates, state.learner.nonfinite_streaks, state.optimizer_start):
                counts.pop("critic", None)
            if models.critic:
                notes.append(f"The critic is new. algorithm.critic_warmup_steps={state.step}+N trains it alone N steps")
        if not self._has_same(_REFERENCE, recipe, state):
            state.reference = {}
        load_weights(self.checkpoint, state, Models(models.policy, critic=critic))
        return notes

    def mark_begun(self) -> None:
        """Record that the run is under way, so that after a kill it starts from this checkpoint and not a newer one."""
        write_whole(self.checkpoint.parent / ORIGIN, self.name)

    def release_unless_begun(self, folder: RunFolder) -> None:
        """Delete the links of a start that was refused, which would keep the parent's disk space in use."""
        if not (self.checkpoint.parent / ORIGIN).exists():
            release_parent(folder)

    def nothing_to_train(self, limit: str) -> InputError:
        """Return, without raising it, the error for a `limit` on the run's length that the parent has reached."""
        return InputError(
            f"{KEY}={self.name} starts after step {self.parent.step}, so {limit} leaves nothing to train. Raise it: a "
            "fork counts on from its parent."
        )

    def _has_same(self, key: str, recipe: AnyRecipe, state: RunState) -> bool:
        """Return whether the pretrained model under the recipe's `key`, by default the base, is the parent's."""
        if not self.parent.bases:  # format 1 has only the names
            return base_names(self.settings).get(key) == base_names(recipe.model_dump(mode="json")).get(key)
        theirs, ours = (one.bases.get(key, one.bases.get("model.name")) for one in (self.parent, state))
        return theirs == ours

    def _require_same_base(self, recipe: AnyRecipe, recorded: dict[str, str], found: str | None) -> None:
        if found and recorded.get("model.name", found) != found:
            raise InputError(
                f"{KEY}={self.name} was trained from {self.settings['model']['name']}, and model.name="
                f"{recipe.model.name} holds other weights. Name that model; algorithm.reference_model may be another."
            )

    def _other_model(self, reason: str) -> InputError:
        return InputError(
            f"{KEY}={self.name} is of another model or another model.lora: {reason}. Keep the parent's, or start from "
            "its weights alone with model.name."
        )


def require_other_folder(recipe: AnyRecipe, folder: RunFolder) -> None:
    """Raise InputError if a fork would write to its parent's folder. Call it before anything is written."""
    if not (name := recipe.train.fork_from):
        return
    path, own = Path(name).expanduser(), folder.path.resolve()
    for spelling in (path.absolute(), path.resolve()):  # the checkpoint may be a link to an archive
        parent = (spelling.parent.parent if spelling.parent.name == "checkpoints" else spelling).resolve()
        if own.is_relative_to(parent) or parent.is_relative_to(own):
            raise InputError(
                f"output_dir={folder.path} overlaps the run of {KEY}={name}. Give the fork a folder of its own."
            )


def require_parent(recipe: AnyRecipe) -> None:
    """Raise InputError if `train.fork_from` is no checkpoint, unless the run has begun and no longer needs it."""
    if not (name := recipe.train.fork_from):
        return
    folder = RunFolder(recipe.output_dir)
    if not list_checkpoints(folder) and not is_export_of(folder.base / KEY, name):
        read_state(_named_checkpoint(name, Path(name).expanduser().absolute()))


def open_fork(recipe: AnyRecipe, folder: RunFolder, saved: SavedRun | None) -> Fork | None:
    """Link the checkpoint that `train.fork_from` names into the run folder, and return the fork that starts from it.

    Returns None without that key, or if the `saved` run in the folder has a checkpoint of its own to resume.
    """
    if not (name := recipe.train.fork_from):
        return None
    path = Path(name).expanduser().absolute()
    if saved and saved.checkpoint:
        began = saved.state.forked_from
        if not began or Path(began).expanduser().resolve() != path.resolve():
            raise InputError(
                f"output_dir={folder.path} holds a run that was {f'forked from {began}' if began else 'not forked'}, "
                f"and {KEY}={name}. Choose another output_dir for a new fork, or remove the key to resume."
            )
        return None
    try:
        source, checkpoint = _kept_start(name, path, folder) or _link_start(name, path, folder)
        _adopt_exported_models(recipe, RunFolder(source.parent.parent), folder)
    except OSError as error:
        if isinstance(error, PermissionError) and not Path(error.filename).is_relative_to(folder.path):
            raise InputError(f"{KEY}={name} cannot be read: {error.filename}: {error.strerror}") from None
        raise write_error(folder.base, error) from None
    return Fork(name, source, checkpoint, read_state(checkpoint), read_settings(checkpoint / CONFIG))


def release_parent(folder: RunFolder) -> None:
    """Delete a fork's links to its parent's checkpoint, if the run has any."""
    shutil.rmtree(folder.base / KEY, ignore_errors=True)
    with suppress(OSError):  # it stays if it holds a model
        folder.base.rmdir()


def _meaning_of(lora: LoraConfig) -> dict[str, Any]:
    """Return the settings that decide what an adapter's weights compute, apart from the layers that have them."""
    tokens = sorted(lora.train_tokens or ())
    return {"rank": lora.rank, "alpha": lora.effective_alpha, "reuse": bool(lora.reuse), "train_tokens": tokens}


def _changed_paths(saved: dict[str, Any], recipe: AnyRecipe) -> list[Change]:
    """Return a Change for each position in `data.train` at which the fork reads another file than its parent."""
    before, now = ([one["path"] for one in training_sources(own["data"])] for own in settings_to_compare(saved, recipe))
    changes = []
    for index, (old, new) in enumerate(zip_longest(before, now)):
        if old != new:
            key = f"data.train.{index}.path" if max(len(before), len(now)) > 1 else "data.train"
            changes.append(Change(key, old, new, f"{key} was {old}, and is now {new}"))
    return changes


def _named_checkpoint(name: str, path: Path) -> Path:
    """Return the checkpoint at `path`, or a run's newest. Raise InputError if it is neither."""
    source = find_checkpoint(path)
    if not (source / MANIFEST).exists() and not (source / "policy").exists() and source == path:
        raise InputError(
            f"{KEY}={name} is not a checkpoint, such as RUN/checkpoints/step-000050, or a run that has one."
            + (" A model or an adapter goes in model.name." if any(path.glob("*config.json")) else "")
        )
    return source


def _kept_start(name: str, path: Path, folder: RunFolder) -> tuple[Path, Path] | None:
    """Return the parent's checkpoint and the links to it that a killed start of this fork left, or None."""
    place = folder.base / KEY
    if not is_export_of(place, name) or not (kept := next((one for one in place.iterdir() if one.is_dir()), None)):
        return None
    source = path if path.name == kept.name else RunFolder(path).checkpoints / kept.name
    is_retrained = (source / MANIFEST).exists() and (source / MANIFEST).read_bytes() != (kept / MANIFEST).read_bytes()
    return None if is_retrained else (source, kept)


def _link_start(name: str, path: Path, folder: RunFolder) -> tuple[Path, Path]:
    """Link the checkpoint at `path`, or a run's newest, into the fork's folder. Return it and the folder of links."""
    while True:
        source = _named_checkpoint(name, path)
        try:
            read_state(source)
            release_parent(folder)
            checkpoint = folder.base / KEY / source.name
            _link_tree(source, checkpoint, CONTENTS)
            if (source / MANIFEST).exists():
                return source, checkpoint
        except (InputError, OSError):
            if os.path.lexists(source):  # otherwise the parent has just deleted it, and has a newer one
                release_parent(folder)
                raise


def _adopt_exported_models(recipe: AnyRecipe, parent: RunFolder, folder: RunFolder) -> None:
    """Take over the parent's exports of the checkpoints that both name as models, since those may be gone by now."""
    for key, name in base_names(recipe.model_dump(mode="json")).items():
        if not is_export_of(folder.base / key, name):
            shutil.rmtree(folder.base / key, ignore_errors=True)
            if (parent.base / key / ORIGIN).exists() and is_export_of(parent.base / key, name):
                _link_tree(parent.base / key, folder.base / key)


def _link_tree(source: Path, target: Path, only: set[str] | None = None) -> None:
    """Make `target` a copy of a folder, or of `only` these entries, whole or not at all. Weights are hard-linked."""
    draft = target.with_name(target.name + PARTIAL)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for entry in source.iterdir():
        if only is None or entry.name in only:
            _link_or_copy(entry, draft / entry.name)
    sync_tree(draft)
    draft.rename(target)


def _link_or_copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _link_or_copy(entry, target / entry.name)
        return
    if source.suffix == ".safetensors":
        with suppress(OSError):  # it is on another file system, or another user's
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)
