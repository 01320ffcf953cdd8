"""Checkpoints: folders that appear whole or not at all. docs/reference/checkpoints.md describes the format."""

import functools
import json
import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from safetensors.numpy import load_file, save_file

from rlhf.algorithms.advantages import Moments
from rlhf.config.recipe import AnyRecipe
from rlhf.config.stored import CONFIG, VARIABLES, recipe_files
from rlhf.data.order import PromptRecord
from rlhf.models.precision import rounding_key
from rlhf.models.weight_io import default_permissions
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runs.inputs import Inputs
from rlhf.runs.integrity import FORMAT_VERSION, read_manifest, reporting_damage, verify_tensors, with_checksum
from rlhf.runs.writing import discard, drafting, publish, set_aside
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import file_checksum
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.recipe_models import Models
from rlhf.trainer.snapshot import load_snapshot, save_snapshot

log = logging.getLogger(__name__)

REFERENCE = "reference.safetensors"
PROMPTS = "prompts.parquet"
_CONTENTS = {"state.json", CONFIG, VARIABLES, "policy", "critic", REFERENCE, PROMPTS}


# DPO's reference logprobs as [rows, 2], by the fingerprint of the rows' table. NaN until a row is computed.
ReferenceLogprobs = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class DataState:
    """A run's place in its data, after its finished steps."""

    position: int = 0  # in the stream of rows
    groups: int = 0  # drawn so far: the next group's id, which also seeds its samples. Offline, the rows trained.
    fingerprint: str | None = None  # of data.train
    replayed: str | None = None  # a hash of the rows that were replayed so far
    epoch: float = 0.0
    unscored_steps: int = 0  # the latest, in a row, in which the rewards scored no sample
    cursors: tuple[int, ...] = ()  # of informative sampling, one for each source
    decided: tuple[int, ...] = ()  # its cursor after each prompt that it has already picked for later steps

    def for_rows(self, fingerprint: str, output_dir: str) -> "DataState":
        """Return this state for the training rows with `fingerprint`. Raises InputError if it is of other rows."""
        if self.fingerprint not in (None, fingerprint):
            raise InputError(
                f"output_dir={output_dir} holds a run that trained on other rows than data.train has now, or with "
                "another data.chat_template. Restore the data, or choose another output_dir for a new run."
            )
        return replace(self, fingerprint=fingerprint, replayed=None)


@dataclass
class LearnerState:
    """What a learner carries from step to step, apart from the weights and the optimizer."""

    running: Moments = field(default_factory=Moments)  # of the rewards
    updates: dict[str, int] = field(default_factory=dict)  # applied so far, by model; its place in the schedule
    nonfinite_streaks: dict[str, int] = field(default_factory=dict)
    kl_coef: float | None = None  # the next step's, once `kl_target` has adapted it

    def count_update(self, model: str, grad_norm: float) -> bool:
        """Record an optimizer step of `model`, and return whether it was applied: only a finite gradient is."""
        applied = math.isfinite(grad_norm)
        self.updates[model] = self.updates.get(model, 0) + applied
        self.nonfinite_streaks[model] = 0 if applied else self.nonfinite_streaks.get(model, 0) + 1
        return applied


@dataclass
class RunState:
    """Everything but the models that a run's next step depends on. Sampling seeds follow from its place in the data."""

    step: int = 0
    data: DataState = field(default_factory=DataState)
    learner: LearnerState = field(default_factory=LearnerState)
    bases: dict[str, str] = field(default_factory=dict)  # each pretrained model's fingerprint, by its recipe key
    base_checksums: dict[str, str] = field(default_factory=dict)  # of all their bytes; format 3 has none
    inputs: Inputs = field(default_factory=dict)  # the fingerprints of the code and files that the recipe names
    rounding_key: str | None = None  # of float32 weights to bfloat16; formats 1 and 2 have none
    micro_batch_tokens: int | None = None  # what `auto` chose on a GPU, which a resume keeps

    def __post_init__(self) -> None:
        # These are not fields, as each has a file of its own.
        self.reference: ReferenceLogprobs = {}
        self.prompts = PromptRecord()

    def settle_rounding_key(self, seed: int) -> str:
        """Return the run's key, made at the first call. SFT and the RL after it get different ones from one seed."""
        self.rounding_key = self.rounding_key or rounding_key(seed, self.bases.get("model.name"))
        return self.rounding_key


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:06}"


def list_checkpoints(folder: RunFolder) -> list[Path]:
    """Return the run's checkpoint folders, oldest first."""
    return list(saved_steps(folder.checkpoints).values())


def find_checkpoint(path: Path) -> Path:
    """Return the newest checkpoint if `path` is a run folder, and else `path` itself."""
    return (list_checkpoints(RunFolder(str(path))) or [path])[-1]


def read_state(checkpoint: Path) -> RunState:
    stored = read_manifest(checkpoint)
    with reporting_damage(checkpoint, "state.json"):
        return TypeAdapter(RunState).validate_python(stored)


def save_checkpoint(folder: RunFolder, recipe: AnyRecipe, state: RunState, models: Models) -> None:
    """Write the checkpoint of `state.step` into the run folder, whole or not at all."""
    checkpoint = checkpoint_path(folder, state.step)
    with drafting(checkpoint, "Earlier checkpoints are whole.") as draft:
        write_checkpoint(draft, recipe, state, models)
        folder.flush_logs()
        publish(checkpoint)
        folder.note_saved(state.step)


def write_checkpoint(draft: Path, recipe: AnyRecipe, state: RunState, models: Models) -> None:
    """Write all the files of a checkpoint into the folder `draft`."""
    checksums: dict[str, str] = {}
    for name, model in models.trained.items():
        (draft / name).mkdir(parents=True, exist_ok=True)
        for written in model.ranks.run(save_snapshot, model.shard, draft / name):
            checksums |= {f"{name}/{file}": checksum for file, checksum in written.items()}
    policy = models.policy.shard
    policy.network.source.save_description(draft / "policy", policy.dtype)
    if state.reference:
        with default_permissions(draft / REFERENCE) as path:
            save_file(state.reference, path)
    if state.prompts:
        state.prompts.save(draft / PROMPTS)
    _write_state(draft, recipe, state, list(models.trained), dict(sorted(checksums.items())))


def discard_checkpoints(folder: RunFolder, keep: int, spared: Iterable[Path]) -> None:
    """Delete all but the newest `keep` checkpoints and the `spared`. What the user has put into one is set aside."""
    for old in set(list_checkpoints(folder)[:-keep]).difference(spared):
        if not old.is_symlink() and (foreign := _foreign_files(old)):
            log.warning("%s is deleted. Your files from it are in %s.", old, set_aside(folder.path, foreign, old))
        discard(old)


def _foreign_files(checkpoint: Path) -> list[Path]:
    found = [path for path in checkpoint.glob("[!.]*") if path.name not in _CONTENTS]
    with suppress(OSError, ValueError, KeyError, TypeError):  # format 1 does not list its files
        stored = json.loads((checkpoint / "state.json").read_bytes())
        own = {checkpoint.joinpath(*Path(name).parts[:2]) for name in stored["checksums"]}
        found += [path for model in stored["models"] for path in (checkpoint / model).glob("[!.]*") if path not in own]
    return found


def last_healthy(folder: RunFolder, learner: LearnerState) -> Path | None:
    """Return the newest checkpoint whose weights have given a finite gradient, as a later update shows."""
    for checkpoint in reversed(list_checkpoints(folder)):
        with suppress(InputError):
            then = read_state(checkpoint).learner.updates
            if all(then.get(model, 0) < count for model, count in learner.updates.items()):
                return checkpoint
    return None


def verify_checkpoint(ranks: Ranks, checkpoint: Path) -> None:
    """Raise InputError unless every tensor file has its checksum. Each rank reads a share of the files."""
    shares = (functools.partial(verify_tensors, checkpoint, share, len(ranks)) for share in range(len(ranks)))
    ranks.run_each(shares, independent=True)


def load_weights(checkpoint: Path, state: RunState, models: Models) -> None:
    """Load the trained models' weights and optimizer state from a checkpoint."""
    for name, model in models.trained.items():
        model.ranks.run(load_snapshot, model.shard, checkpoint / name, state.learner.updates.get(name, 0))


def load_records(checkpoint: Path, state: RunState) -> None:
    """Add to `state` what a checkpoint keeps in files of their own: DPO's reference, and the prompts' record."""
    # Before format 4, fewer of a row's masks were obeyed, so those logprobs may be of other tokens.
    if (checkpoint / REFERENCE).exists() and read_manifest(checkpoint)["format_version"] >= 4:
        state.reference = load_file(checkpoint / REFERENCE)
    if (checkpoint / PROMPTS).exists():
        state.prompts.load(checkpoint / PROMPTS)


def _write_state(draft: Path, recipe: AnyRecipe, state: RunState, models: list[str], tensors: dict[str, str]) -> None:
    """Write a checkpoint's recipe and `state.json`. `tensors` has the large files' checksums, from their writers."""
    for model in models:
        (draft / model / "step").write_text(str(state.step))
    for name, text in recipe_files(recipe).items():
        (draft / name).write_text(text, encoding="utf-8")
    # Hidden files are the file system's, or a file browser's.
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("[!.]*") if path.is_file())
    stored = {
        "format_version": FORMAT_VERSION,
        **asdict(state),
        "models": models,
        "files": {name: (draft / name).stat().st_size for name in tensors},
        "checksums": {name: file_checksum(draft / name) for name in names if name not in tensors} | tensors,
    }
    (draft / "state.json").write_text(json.dumps(with_checksum(stored), indent=1))
