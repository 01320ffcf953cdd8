"""Checkpoints: folders that appear whole or not at all. docs/checkpoints.md describes the format."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from rlhf.config import dump_recipe
from rlhf.config.recipe import Recipe
from rlhf.errors import InputError, RunError
from rlhf.rollout.source import DataState
from rlhf.run.folder import RunFolder, discard, partial, publish
from rlhf.training.learner import LearnerState
from rlhf.training.models import Models
from rlhf.training.pretrained import Pretrained
from rlhf.training.snapshot import load_snapshot, save_snapshot

FORMAT_VERSION = 1


@dataclass
class RunState:
    """With the models, all that the next step depends on. Sampling seeds follow from the place in the data."""

    step: int = 0
    data: DataState = field(default_factory=DataState)
    learner: LearnerState = field(default_factory=LearnerState)


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:06}"


def list_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first."""
    steps = (path.name.removeprefix("step-") for path in folder.checkpoints.glob("step-*"))
    return [checkpoint_path(folder, step) for step in sorted(int(step) for step in steps if step.isdecimal())]


def read_state(checkpoint: Path) -> RunState:
    try:
        stored: dict[str, Any] = json.loads((checkpoint / "state.json").read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format version {stored['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade rlhf."
            )
        for name, size in stored["files"].items():
            if (checkpoint / name).stat().st_size != size:
                raise OSError(f"{name} is not {size} bytes long")
        if any(int((checkpoint / model / "step").read_text()) != stored["step"] for model in stored["models"]):
            raise OSError("its policy and critic are from different steps")
        if "running" not in stored["learner"]:
            raise OSError("it has no running reward statistics")
        return TypeAdapter(RunState).validate_python(stored)
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{checkpoint} is not a whole checkpoint: {error}. Delete it to use an earlier one.") from None


def save_checkpoint(folder: RunFolder, recipe: Recipe, state: RunState, models: Models, policy: Pretrained) -> None:
    topology, checkpoint = models.policy.topology, checkpoint_path(folder, state.step)
    draft = partial(checkpoint)
    try:
        for name, model in models.trained.items():
            (draft / name).mkdir(parents=True, exist_ok=True)
            save_snapshot(model, draft / name)
        topology.barrier()
        if topology.is_lead:
            policy.save_description(draft / "policy", models.policy.dtype)
            _write_state(draft, recipe, state, list(models.trained))
            folder.flush_logs()
            publish(checkpoint)
            for old in list_checkpoints(folder)[: -recipe.train.keep_checkpoints]:
                discard(old)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunError(f"{checkpoint} could not be written: {error}. Earlier checkpoints are whole.") from None


def load_checkpoint(folder: RunFolder, state: RunState, models: Models) -> None:
    for name, model in models.trained.items():
        load_snapshot(model, checkpoint_path(folder, state.step) / name, state.learner.updates.get(name, 0))


def _write_state(draft: Path, recipe: Recipe, state: RunState, models: list[str]) -> None:
    for model in models:
        (draft / model / "step").write_text(str(state.step))
    (draft / "config.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
    files = {path.relative_to(draft).as_posix(): path.stat().st_size for path in sorted(draft.glob("*/*.safetensors"))}
    stored = {"format_version": FORMAT_VERSION, **asdict(state), "models": models, "files": files}
    (draft / "state.json").write_text(json.dumps(stored, indent=1))
