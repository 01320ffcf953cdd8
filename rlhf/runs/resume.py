"""Decides whether a recipe may continue the run that its folder already holds."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rlhf.config.data import column_changes
from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import RewardConfig
from rlhf.config.stored import settings_to_compare
from rlhf.models.hub import is_checkpoint
from rlhf.runs.bases import base_names, describe_move
from rlhf.runs.checkpoints import RunState, list_checkpoints, read_state
from rlhf.runs.folder import CHANGES, RunFolder
from rlhf.runs.inputs import Inputs, edited_files
from rlhf.runs.integrity import read_settings
from rlhf.runtime.errors import InputError

# What the saved weights and the place in the data mean depends on these.
_FIXED = (
    "seed", "model.name", "model.lora", "algorithm.", "optimizer.name", "data.", "train.updates_per_step",
    "train.passes_per_step",
)  # fmt: skip
_NOT_FIXED = ("data.sampling",)  # the prompts' record is kept either way
# These never change what is learnt. The data is compared by its content, wherever it now lies.
_FREE = (
    "output_dir", "algorithm.plugin", "data.train", "data.eval", "eval.", "log.", "trackers",
    "rollout.engine", "rollout.urls", "rollout.replay_path", "rollout.vllm", "rollout.weight_sync",
    "rollout.local_batch_size", "train.steps", "train.micro_batch_tokens", "train.zero_stage",
    "train.sequence_parallel", "train.activation_checkpointing", "train.offload", "train.checkpoint_every",
    "train.keep_checkpoints", "train.compile", "rollout.environment.concurrency", "model.unlisted",
    "train.epochs", "train.keep_best", "rollout.environment.openenv",
)  # fmt: skip


@dataclass(frozen=True)
class Change:
    """A setting, or the code or files that it names, that differs from the run's so far."""

    key: str
    before: Any
    after: Any
    description: str
    kind: Literal["setting", "files"] = "setting"


def settings_so_far(folder: RunFolder) -> dict[str, Any] | None:
    """Return the recipe of the run in `folder`, or None if it has not taken a step."""
    checkpoints = list_checkpoints(folder)
    if checkpoints:
        read_state(checkpoints[-1])  # names a damaged file, and the checkpoint to go back to
        return saved_settings(folder, checkpoints[-1])
    return saved_settings(folder, None) if folder.has_logged_steps() else None


def state_to_resume(folder: RunFolder, recipe: AnyRecipe) -> tuple[RunState, list[Change]]:
    """Return the newest checkpoint's state, or a fresh one, and the settings that change from here on."""
    replayed = recipe.rollout.replay_path if isinstance(recipe, Recipe) else None
    if replayed and Path(replayed).expanduser().resolve() == (folder.path / "rollouts.jsonl").resolve():
        raise InputError(f"rollout.replay_path={replayed} is this run's own log. Choose another output_dir.")
    checkpoints = list_checkpoints(folder)
    if not checkpoints and folder.model.exists():
        raise InputError(f"output_dir={folder.path} holds a trained model and no checkpoint. Choose another folder.")
    if not checkpoints and not folder.has_logged_steps():
        return RunState(), []

    checkpoint = checkpoints[-1] if checkpoints else None
    state = read_state(checkpoint) if checkpoint else RunState()
    before, now = settings_to_compare(_with_defaults(saved_settings(folder, checkpoint), recipe), recipe)
    changes, moves = _changes(before, now), []
    old, new = base_names(before), base_names(now)
    for key in (key for key in new if key in old and key in changes):
        if move := describe_move(key, old[key], new[key], state.bases.get(key), checkpoint):
            moves.append(replace(changes.pop(key), description=move))
    if replayed:
        changes = {key: change for key, change in changes.items() if not key.startswith(("data.", "rewards"))}
    steps = recipe.train.steps or math.inf
    epochs = recipe.train.epoch_limit if isinstance(recipe, OfflineRecipe) else recipe.train.epochs
    epochs = math.inf if replayed or not epochs else epochs
    finished = state.step >= steps or state.data.epoch >= epochs
    _refuse(folder, [change for key, change in changes.items() if finished or _is_fixed(key)], finished, "settings")
    if state.data.epoch > epochs and epochs < (
        before["train"]["epochs"] or (math.inf if before["train"]["steps"] else 1)
    ):
        raise too_few_epochs(epochs, folder.path, state.data.epoch)
    if state.step > steps:
        raise InputError(f"train.steps={recipe.train.steps}, but {folder.path} has already trained {state.step} steps.")
    if any(key.startswith("rollout.") for key in changes):
        # They decide which rows fit and where a round ends, so a pick made ahead could land in another source.
        state.data = replace(state.data, decided=())
    return state, [*moves, *changes.values()]


def changed_inputs(folder: RunFolder, recipe: AnyRecipe, before: Inputs, now: Inputs, finished: bool) -> list[Change]:
    """Compare the code and files that the recipe names with the checkpoint's. Only a run with steps left may go on."""
    changes = [
        Change(key, before[key], files, f"{key}: {' and '.join(edited)} changed", "files")
        for key, files in now.items()
        if key in before and (edited := edited_files(before[key], files))
    ]
    starts = [key for key, name in base_names(recipe.model_dump(mode="json")).items() if is_checkpoint(name)]
    fixed = ("data.chat_template", *starts)
    _refuse(folder, [change for change in changes if finished or change.key in fixed], finished, "code or files")
    return changes


def record_changes(folder: RunFolder, step: int, changes: list[Change]) -> None:
    """Log what changes from `step` on."""
    rows = ({"step": step, **asdict(change)} for change in changes)
    folder.append(CHANGES, (json.dumps(row).encode() for row in rows))


def _refuse(folder: RunFolder, changes: list[Change], finished: bool, what: str) -> None:
    if changes:
        raise InputError(
            f"output_dir={folder.path} holds a {'finished run' if finished else 'run'} with other {what}:\n"
            + "".join(f"  {change.description}\n" for change in changes)
            + "Choose another output_dir for a new run."
        )


def too_few_epochs(epochs: float, output_dir: Path | str, trained: float) -> InputError:
    return InputError(f"train.epochs={epochs:g}, but {output_dir} has already trained {trained:g}.")


def _is_fixed(key: str) -> bool:
    return key.startswith(_FIXED) and key not in _NOT_FIXED


def _with_defaults(saved: Any, section: Any) -> Any:
    """A key that the saved recipe lacks came with a later release, and its default is what the run did."""
    if isinstance(saved, list) and isinstance(section, list) and len(saved) == len(section):
        pairs = zip(saved, section, strict=True)
        return [_with_defaults(old, new) if isinstance(new, RewardConfig) else old for old, new in pairs]
    if not isinstance(saved, dict) or not isinstance(section, BaseModel):
        return saved
    defaults = type(section).model_construct().model_dump(mode="json")
    return defaults | {name: _with_defaults(value, getattr(section, name, None)) for name, value in saved.items()}


def saved_settings(folder: RunFolder, checkpoint: Path | None) -> dict[str, Any]:
    try:
        return read_settings(checkpoint / "config.yaml" if checkpoint else folder.config)
    except (OSError, ValueError):
        raise InputError(
            f"output_dir={folder.path} holds a run's logs, but no checkpoint and no whole config.yaml. "
            "Delete it, or choose another folder."
        ) from None


def _changes(before: Any, now: Any, key: str = "") -> dict[str, Change]:
    if key.startswith(_FREE):
        return {}
    other_teachers = key == "algorithm.teachers" and set(before) != set(now)
    if isinstance(before, dict) and isinstance(now, dict) and not other_teachers:
        inner = [_changes(before[name], now[name], f"{key}.{name}".lstrip(".")) for name in now if name in before]
        if key == "data":
            inner += [{name: Change(name, None, None, text)} for name, text in column_changes(before, now).items()]
        return {name: change for changes in inner for name, change in changes.items()}
    same_folder = key == "model.name" and Path(before).resolve() == Path(now).resolve()
    if before == now or same_folder:
        return {}
    return {key: Change(key, before, now, f"{key} was {before}, and is now {now}")}
