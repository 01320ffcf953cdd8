"""Writes, checks, loads and deletes checkpoints. docs/reference/checkpoints.md describes the format.

A checkpoint appears whole or not at all. If one is damaged later, the error names the file and an older checkpoint.
"""

import functools
import json
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from rlhf.config.recipe import AnyRecipe
from rlhf.config.stored import CONFIG, VARIABLES, read_stored, recipe_files
from rlhf.models.weight_io import default_permissions
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runs.state import LearnerState, RunState
from rlhf.runs.writing import drafting, mark_for_deletion, publish, remove_folder, set_aside
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import checksum, file_checksum
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.recipe_models import Models
from rlhf.trainer.snapshot import load_snapshot, save_snapshot

log = logging.getLogger(__name__)

FORMAT_VERSION = 5
MANIFEST = "state.json"  # holds the RunState, and the checksums of all the other files
REFERENCE = "reference.safetensors"
PROMPTS = "prompts.parquet"
CONTENTS = {MANIFEST, CONFIG, VARIABLES, "policy", "critic", REFERENCE, PROMPTS}
_READER_THREADS = 4


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    """Return the path of the checkpoint of `step`, whether or not it exists."""
    return folder.checkpoints / f"step-{step:06}"


def list_checkpoints(folder: RunFolder) -> list[Path]:
    """Return the run's checkpoint folders, oldest first."""
    return list(saved_steps(folder.checkpoints).values())


def find_checkpoint(path: Path) -> Path:
    """Return the newest checkpoint if `path` is a run folder, and else `path` itself."""
    return (list_checkpoints(RunFolder(path)) or [path])[-1]


# Writing


def save_checkpoint(folder: RunFolder, recipe: AnyRecipe, state: RunState, models: Models) -> None:
    """Write the checkpoint of `state.step` into the run folder, whole or not at all, straight from the models."""
    with drafting_checkpoint(folder, state.step) as draft:
        write_checkpoint(draft, recipe, state, models)
        publish_checkpoint(folder, state.step)


def drafting_checkpoint(folder: RunFolder, step: int) -> AbstractContextManager[Path]:
    """Return the `drafting` context of the checkpoint of `step`."""
    return drafting(checkpoint_path(folder, step), "Earlier checkpoints are whole.")


def publish_checkpoint(folder: RunFolder, step: int) -> None:
    """Flush the run's logs to the disk, and turn the finished draft of `step` into its newest checkpoint."""
    folder.flush_logs()
    publish(checkpoint_path(folder, step))
    folder.note_saved(step)


def write_checkpoint(draft: Path, recipe: AnyRecipe, state: RunState, models: Models) -> None:
    """Write all the files of a checkpoint into the folder `draft`."""
    manifest = write_small_files(draft, recipe, state, models)
    checksums: dict[str, str] = {}
    for name, model in models.trained.items():
        for written in model.ranks.run(save_snapshot, model.shard, draft / name):
            checksums |= {f"{name}/{file}": checksum for file, checksum in written.items()}
    write_manifest(draft, manifest, checksums)


def write_small_files(draft: Path, recipe: AnyRecipe, state: RunState, models: Models) -> dict[str, Any]:
    """Write all of a checkpoint but its snapshots and `state.json`. Return a copy of the state for `write_manifest`."""
    for name in models.trained:
        (draft / name).mkdir(parents=True, exist_ok=True)
        (draft / name / "step").write_text(str(state.step))
    policy = models.policy.shard
    policy.network.source.save_description(draft / "policy", policy.dtype)
    if state.reference:
        with default_permissions(draft / REFERENCE) as path:
            save_file(state.reference, path)
    if state.prompts:
        state.prompts.save(draft / PROMPTS)
    for name, text in recipe_files(recipe).items():
        (draft / name).write_text(text, encoding="utf-8")
    return {"format_version": FORMAT_VERSION, **asdict(state), "models": list(models.trained)}


def write_manifest(draft: Path, manifest: dict[str, Any], tensors: dict[str, str]) -> None:
    """Write `state.json`, a checkpoint's last file. `tensors` has the checksums of the files that the ranks wrote."""
    tensors = dict(sorted(tensors.items()))
    # Hidden files are left out, as they belong to the file system or a file browser.
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("[!.]*") if path.is_file())
    stored = manifest | {
        "files": {name: (draft / name).stat().st_size for name in tensors},
        "checksums": {name: file_checksum(draft / name) for name in names if name not in tensors} | tensors,
    }
    (draft / MANIFEST).write_text(json.dumps(_with_checksum(stored), indent=1))


def _with_checksum(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `state.json` with its `checksum` key set to the checksum of all its other keys."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return rest | {"checksum": checksum(json.dumps(rest, sort_keys=True).encode())}


# Reading


def read_state(checkpoint: Path) -> RunState:
    """Return the state that a checkpoint stores. Raise InputError if the checkpoint is damaged or too new."""
    stored = _read_manifest(checkpoint)
    with _reporting_damage(checkpoint, MANIFEST):
        return TypeAdapter(RunState).validate_python(stored)


def load_weights(checkpoint: Path, state: RunState, models: Models) -> None:
    """Load the trained models' weights and optimizer state from a checkpoint.

    `state` is only read, for each model's number of updates.
    """
    for name, model in models.trained.items():
        updates = state.learner.updates.get(name, 0) - state.optimizer_start.get(name, 0)
        model.ranks.run(load_snapshot, model.shard, checkpoint / name, updates)


def load_records(checkpoint: Path, state: RunState) -> None:
    """Load a checkpoint's DPO reference logprobs and its record of each prompt's rewards into `state`."""
    # Older formats masked a row's tokens differently, so their reference logprobs are computed again.
    if (checkpoint / REFERENCE).exists() and _read_manifest(checkpoint)["format_version"] >= 4:
        state.reference = load_file(checkpoint / REFERENCE)
    if (checkpoint / PROMPTS).exists():
        state.prompts.load(checkpoint / PROMPTS)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the recipe that a run saved at `path`, as a dict. Raise OSError or ValueError if it is missing or cut."""
    path.stat()  # so that a missing file raises OSError
    try:
        settings = read_stored(path)
    except InputError as error:
        reason = str(error).removeprefix(f"{path} ").splitlines()[0]
        raise ValueError(f"it {reason.rstrip('.')}") from None
    sections = ("model", "data", "algorithm", "optimizer", "train")
    if not isinstance(settings, dict) or not all(isinstance(settings.get(name), dict) for name in sections):
        raise ValueError("it holds no whole recipe")
    return settings


# Checking for damage


def _read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the content of a checkpoint's `state.json`. Raise InputError if the checkpoint is damaged or too new.

    Small files are checked by checksum, and tensor files only by size: see `verify_tensors`. Format 1 has no checksums.
    """
    with _reporting_damage(checkpoint, MANIFEST) as path:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it holds no state")
        version = stored["format_version"]
        is_newer = version > FORMAT_VERSION
    if is_newer:
        raise InputError(
            f"{checkpoint} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade rlhf."
        )
    with _reporting_damage(checkpoint, MANIFEST):
        if "running" not in stored["learner"]:
            raise ValueError("it has no running reward statistics")
        if (version > 1 or "checksums" in stored) and _with_checksum(stored)["checksum"] != stored["checksum"]:
            raise ValueError("its checksum has changed")
        step, models, tensor_sizes = stored["step"], list(stored["models"]), dict(stored["files"])
    for model in models:
        with _reporting_damage(checkpoint, f"{model}/step") as path:
            if int(path.read_text()) != step:
                raise ValueError("the checkpoint's parts are from different steps")
    for name, size in tensor_sizes.items():
        with _reporting_damage(checkpoint, name) as path:
            if path.stat().st_size != size:
                raise ValueError(f"it is not {size} bytes long")
            if version == 1:
                safe_open(path, "pt")  # reads the header
    small = {name: value for name, value in stored.get("checksums", {}).items() if name not in tensor_sizes}
    _verify_checksums(checkpoint, small)
    with _reporting_damage(checkpoint, CONFIG) as path:
        read_settings(path)
    return stored


def verify_checkpoint(ranks: Ranks, checkpoint: Path) -> None:
    """Raise InputError if a checkpoint's tensor file does not match its checksum. Each rank reads a share of them."""
    shares = (functools.partial(verify_tensors, checkpoint, share, len(ranks)) for share in range(len(ranks)))
    ranks.run_each(shares, independent=True)


def verify_tensors(checkpoint: Path, share: int = 0, shares: int = 1, under: str = "") -> None:
    """Raise InputError if a tensor file of a checkpoint does not match its checksum. Call `read_state` first.

    Of the files whose relative path starts with `under`, it reads the part numbered `share` out of `shares` parts.
    """
    stored = json.loads((checkpoint / MANIFEST).read_bytes())
    large = [name for name in stored.get("checksums", {}) if name in stored["files"] and name.startswith(under)]
    _verify_checksums(checkpoint, {name: stored["checksums"][name] for name in large[share::shares]})


@contextmanager
def _reporting_damage(checkpoint: Path, name: str) -> Iterator[Path]:
    """Yield the path of a checkpoint's file, and turn any error in reading it into an InputError that names it."""
    try:
        yield checkpoint / name
    except (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        older = [path for path in saved_steps(checkpoint.parent).values() if path.name < checkpoint.name]
        advice = f"Move it away to go back to {older[-1]}." if older else "There is no older one."
        raise InputError(f"{checkpoint} is not a whole checkpoint: {name}: {cause}. {advice}") from None


def _verify_checksums(checkpoint: Path, checksums: dict[str, str]) -> None:
    def verify(name: str) -> None:
        with _reporting_damage(checkpoint, name) as path:
            if file_checksum(path) != checksums[name]:
                raise ValueError("its checksum has changed")

    with ThreadPoolExecutor(_READER_THREADS) as readers:
        list(readers.map(verify, checksums))


# Deleting old checkpoints


def discard_checkpoints(folder: RunFolder, keep: int, spared: Iterable[Path], in_use: Lock) -> None:
    """Delete all checkpoints but the newest `keep` and the `spared`. The user's files in them move to `earlier/N`.

    None disappears while another thread holds `in_use`.
    """
    for old in set(list_checkpoints(folder)[:-keep]).difference(spared):
        with in_use:
            if not old.is_symlink() and (added := _user_files(old)):
                log.warning("%s is deleted. Your files from it are in %s.", old, set_aside(folder.path, added, old))
            marked = mark_for_deletion(old)
        remove_folder(marked)


def _user_files(checkpoint: Path) -> list[Path]:
    """List the files and folders in a checkpoint that the run did not write."""
    found = [path for path in checkpoint.glob("[!.]*") if path.name not in CONTENTS]
    with suppress(OSError, ValueError, KeyError, TypeError):  # format 1 does not list its files
        stored = json.loads((checkpoint / MANIFEST).read_bytes())
        own = {checkpoint.joinpath(*Path(name).parts[:2]) for name in stored["checksums"]}
        found += [path for model in stored["models"] for path in (checkpoint / model).glob("[!.]*") if path not in own]
    return found


def last_healthy(folder: RunFolder, learner: LearnerState) -> Path | None:
    """Return the newest checkpoint after which every model has had a finite gradient, and so had not yet diverged."""
    for checkpoint in reversed(list_checkpoints(folder)):
        with suppress(InputError):
            then = read_state(checkpoint).learner.updates
            if all(then.get(model, 0) < count for model, count in learner.updates.items()):
                return checkpoint
    return None
