"""Resuming: whether a recipe may continue the run that its folder already holds, and what changes if it does."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rlhf.config.data import GLOBAL_TWINS, column_changes, paired_sources
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.config.rewards import RewardConfig
from rlhf.config.stored import CONFIG, settings_to_compare, value_at
from rlhf.models.hub import is_checkpoint
from rlhf.runs.checkpoints import list_checkpoints, read_settings, read_state
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import Inputs, base_names, describe_move, edited_files
from rlhf.runs.logs import CHANGES, ROLLOUTS, ChangeRow
from rlhf.runs.state import RunState
from rlhf.runtime.errors import InputError

# Keys that may never change, as the meaning of the saved weights and of the position in the data depends on them.
_FIXED = (
    "seed", "model.name", "model.lora", "algorithm.", "optimizer.name", "data.", "train.updates_per_step",
    "train.passes_per_step",
)  # fmt: skip
# The record of each prompt's rewards is kept under either `data.sampling`, and each source's place under any weights.
_SOURCE_ROLLOUT = r"data\.train\.(\d+\.)?(weight|max_new_tokens|environment)"
_NOT_FIXED = re.compile(rf"data\.sampling|{_SOURCE_ROLLOUT}")
# Keys whose values are mappings with keys of the user's choice, so that one that is added or removed is a change.
_FREE_FORM = ("algorithm.teachers", "algorithm.options", "data.chat_template_kwargs")
# Keys whose values are not compared. The data is compared by its content instead, and the engine by `update_engine`.
_FREE = (
    "output_dir", "algorithm.plugin", "data.train", "data.eval", "eval.", "log.", "trackers",
    "rollout.engine", "rollout.urls", "rollout.replay_path", "rollout.vllm", "rollout.weight_sync",
    "rollout.local_batch_size", "train.steps", "train.micro_batch_tokens", "train.zero_stage",
    "train.sequence_parallel", "train.activation_checkpointing", "train.offload", "train.checkpoint_every",
    "train.keep_checkpoints", "train.compile", "rollout.environment.concurrency", "model.unlisted",
    "train.epochs", "train.keep_best", "rollout.environment.openenv", "train.deterministic", "train.fork_from",
)  # fmt: skip


@dataclass(frozen=True)
class SavedRun:
    """The run that a folder already holds: its newest checkpoint, if any, and its state and recipe at that point."""

    checkpoint: Path | None
    state: RunState
    settings: dict[str, Any]


@dataclass(frozen=True)
class Change:
    """A recipe setting, or the code or files that it names, that differs between the saved run and its resume."""

    key: str
    before: Any
    after: Any
    description: str
    kind: Literal["setting", "files"] = "setting"


def read_saved_run(folder: RunFolder) -> SavedRun | None:
    """Return the run that `folder` holds, or None if none has taken a step there. Raise InputError if it is damaged."""
    if checkpoints := list_checkpoints(folder):
        newest = checkpoints[-1]
        return SavedRun(newest, read_state(newest), read_settings(newest / CONFIG))
    if not folder.has_logged_steps():
        return None
    try:
        return SavedRun(None, RunState(), read_settings(folder.config))
    except (OSError, ValueError):
        raise InputError(
            f"output_dir={folder.path} holds a run's logs, but no checkpoint and no whole config.yaml. "
            "Delete it, or choose another folder."
        ) from None


def state_to_resume(folder: RunFolder, recipe: AnyRecipe, saved: SavedRun | None) -> tuple[RunState, list[Change]]:
    """Return the state to continue from, which is fresh for a new run, and the settings that `recipe` changes.

    Raises InputError if `recipe` may not continue the `saved` run.
    """
    replayed = recipe.rollout.replay_path if isinstance(recipe, Recipe) else None
    if replayed and Path(replayed).expanduser().resolve() == (folder.path / ROLLOUTS).resolve():
        raise InputError(f"rollout.replay_path={replayed} is this run's own log. Choose another output_dir.")
    if not (saved and saved.checkpoint) and folder.model.exists():
        raise InputError(f"output_dir={folder.path} holds a trained model and no checkpoint. Choose another folder.")
    if not saved:
        return RunState(), []

    state = saved.state
    before, now = settings_to_compare(_with_defaults(saved.settings, recipe), recipe)
    changes, moves = _changed_settings(before, now), []
    old_models = base_names(before)
    for key, name in base_names(now).items():
        if key not in old_models or key not in changes:
            continue
        if move := describe_move(key, old_models[key], name, state.bases.get(key), saved.checkpoint):
            moves.append(replace(changes.pop(key), description=move))
    if replayed:
        changes = {key: change for key, change in changes.items() if not key.startswith(("data.", "rewards"))}

    steps = recipe.train.steps or math.inf
    epochs = math.inf if replayed else _epoch_limit(recipe)
    finished = state.step >= steps or state.data.epoch >= epochs
    _refuse(folder, [change for key, change in changes.items() if finished or _is_fixed(key)], finished, "settings")
    if state.data.epoch > epochs and epochs < _saved_epoch_limit(before["train"]):
        raise too_few_epochs(epochs, folder.path, state.data.epoch)
    if state.step > steps:
        raise InputError(f"train.steps={recipe.train.steps}, but {folder.path} has already trained {state.step} steps.")
    if any(key.startswith("rollout.") or re.match(_SOURCE_ROLLOUT, key) for key in changes):
        # These settings decide which rows fit and where a round ends, so prompts picked ahead no longer hold.
        state.data = state.data.without_plans()
    state.data = state.data.with_old_weights(saved.settings)
    return state, [*moves, *changes.values()]


def changed_settings(saved: dict[str, Any], recipe: AnyRecipe) -> dict[str, Change]:
    """Return what `recipe` changes in a checkpoint's `saved` settings, by dotted key."""
    is_same_kind = ("rollout" in saved) == isinstance(recipe, Recipe)  # SFT never ran with RL's defaults
    return _changed_settings(*settings_to_compare(_with_defaults(saved, recipe) if is_same_kind else saved, recipe))


def changed_inputs(folder: RunFolder, recipe: AnyRecipe, before: Inputs, now: Inputs, finished: bool) -> list[Change]:
    """Return a Change for each recipe key whose code or files were edited between `before` and `now`.

    Raises InputError instead if the run has `finished` and anything was edited, or if its chat template or a checkpoint
    that it started from changed.
    """
    changes = [
        Change(key, before[key], files, f"{key}: {' and '.join(edited)} changed", "files")
        for key, files in now.items()
        if key in before and (edited := edited_files(before[key], files))
    ]
    starts = [key for key, name in base_names(recipe.model_dump(mode="json")).items() if is_checkpoint(name)]
    fixed = ("data.chat_template", *starts)
    _refuse(folder, [change for change in changes if finished or change.key in fixed], finished, "code or files")
    return changes


def update_engine(state: RunState, saved: SavedRun | None, resolved: AnyRecipe) -> list[Change]:
    """Record in `state` the engine of the `resolved` recipe, and return the change if the `saved` run used another.

    The engines in use are compared, since `rollout.engine: auto` may choose differently on another machine.
    """
    if not isinstance(resolved, Recipe):
        return []
    before, now = state.engine, resolved.rollout.engine
    if saved and not before:  # an older release wrote the checkpoint, so only its recipe can tell
        before = saved.settings.get("rollout", {}).get("engine")
    state.engine = now
    if before in (None, "auto", now):
        return []
    return [Change("rollout.engine", before, now, f"rollout.engine was {before}, and is now {now}")]


def record_changes(folder: RunFolder, step: int, changes: list[Change]) -> None:
    """Append `changes` to `changes.jsonl`, as taking effect at `step`."""
    folder.append(CHANGES, (ChangeRow(step=step, **asdict(change)).encode() for change in changes))


def too_few_epochs(epochs: float, output_dir: Path | str, trained: float) -> InputError:
    """Return, without raising it, the error for a resume whose `train.epochs` is below the epochs already trained."""
    return InputError(f"train.epochs={epochs:g}, but {output_dir} has already trained {trained:g}.")


def _refuse(folder: RunFolder, changes: list[Change], finished: bool, what: str) -> None:
    """Raise InputError listing `changes`, unless there are none."""
    if changes:
        raise InputError(
            f"output_dir={folder.path} holds a {'finished run' if finished else 'run'} with other {what}:\n"
            + "".join(f"  {change.description}\n" for change in changes)
            + "Choose another output_dir for a new run."
        )


def _is_fixed(key: str) -> bool:
    return key.startswith(_FIXED) and not _NOT_FIXED.match(key)


def _epoch_limit(recipe: AnyRecipe) -> float:
    epochs = recipe.train.epoch_limit if isinstance(recipe, OfflineRecipe) else recipe.train.epochs
    return epochs or math.inf


def _saved_epoch_limit(train: dict[str, Any]) -> float:
    if train["epochs"]:
        return train["epochs"]
    return math.inf if train["steps"] else 1


def _with_defaults(saved: Any, section: Any) -> Any:
    """Return the `saved` settings with each missing key set to its default in the matching recipe `section`.

    Such a key was added by a later release, and its default is what the saved run did.
    """
    if isinstance(saved, list) and isinstance(section, list) and len(saved) == len(section):
        pairs = zip(saved, section, strict=True)
        return [_with_defaults(old, new) if isinstance(new, RewardConfig) else old for old, new in pairs]
    if not isinstance(saved, dict) or not isinstance(section, BaseModel):
        return saved
    defaults = type(section).model_construct().model_dump(mode="json")
    return defaults | {name: _with_defaults(value, getattr(section, name, None)) for name, value in saved.items()}


def _changed_settings(before: Any, now: Any, key: str = "") -> dict[str, Change]:
    """Compare two dumped recipes, or their values at `key`, and return what differs by dotted key."""
    if key.startswith(_FREE):
        return {}
    is_mapping = isinstance(before, dict) and isinstance(now, dict)
    if is_mapping and not (key.startswith(_FREE_FORM) and set(before) != set(now)):
        changes: dict[str, Change] = {}
        for name in now:
            if name in before:
                changes |= _changed_settings(before[name], now[name], f"{key}.{name}".lstrip("."))
        if key == "data":
            changes |= {name: Change(name, None, None, text) for name, text in column_changes(before, now).items()}
        return changes if key else changes | _source_changes(before, now)
    is_same_folder = key == "model.name" and Path(before).resolve() == Path(now).resolve()
    if before == now or is_same_folder:
        return {}
    return {key: _change(key, before, now)}


def _source_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Change]:
    """Compare the training sources' weights and own settings in two dumped recipes, each as its global twin is."""
    changes = []
    for source_key, old, new in paired_sources(before["data"], now["data"]):
        if (was := old.get("weight")) != (is_now := new.get("weight")):
            changes.append(_change(f"{source_key}.weight", was, is_now))
        for name, twin in GLOBAL_TWINS.items():
            if name in old or name in new:
                found = _changed_settings(_in_effect(before, old, name), _in_effect(now, new, name), twin).values()
                own = f"{source_key}.{name}"
                changes += [_change(own + one.key.removeprefix(twin), one.before, one.after) for one in found]
    return {change.key: change for change in changes}


def _in_effect(settings: dict[str, Any], source: dict[str, Any], name: str) -> Any:
    """Return the value that one of `GLOBAL_TWINS` has for a dumped source: its own, or else the recipe's."""
    inherited = value_at(settings, GLOBAL_TWINS[name])
    if name == "chat_template_kwargs":
        return (inherited or {}) | source.get(name, {})
    value = source.get(name, inherited)
    return None if (name, value) in (("environment", "none"), ("system_prompt", "")) else value


def _change(key: str, before: Any, now: Any) -> Change:
    return Change(key, before, now, f"{key} was {before}, and is now {now}")
