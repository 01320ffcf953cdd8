"""Checks that a checkpoint is as it was written. An error names the damaged file, and the checkpoint to go back to."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rlhf.config.stored import CONFIG, read_stored
from rlhf.runs.folder import saved_steps
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import checksum, file_checksum

FORMAT_VERSION = 4
_READER_THREADS = 4


def with_checksum(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `state.json` with its `checksum` key set to the checksum of all its other keys."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return rest | {"checksum": checksum(json.dumps(rest, sort_keys=True).encode())}


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the content of a checkpoint's `state.json`. Raise InputError if the checkpoint is damaged or too new.

    Small files are checked by checksum, and tensor files only by size: see `verify_tensors`. Format 1 has no checksums.
    """
    with reporting_damage(checkpoint, "state.json") as path:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it holds no state")
        version = stored["format_version"]
        is_newer = version > FORMAT_VERSION
    if is_newer:
        raise InputError(
            f"{checkpoint} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade rlhf."
        )
    with reporting_damage(checkpoint, "state.json"):
        if "running" not in stored["learner"]:
            raise ValueError("it has no running reward statistics")
        if (version > 1 or "checksums" in stored) and with_checksum(stored)["checksum"] != stored["checksum"]:
            raise ValueError("its checksum has changed")
        step, models, tensor_sizes = stored["step"], list(stored["models"]), dict(stored["files"])
    for model in models:
        with reporting_damage(checkpoint, f"{model}/step") as path:
            if int(path.read_text()) != step:
                raise ValueError("the checkpoint's parts are from different steps")
    for name, size in tensor_sizes.items():
        with reporting_damage(checkpoint, name) as path:
            if path.stat().st_size != size:
                raise ValueError(f"it is not {size} bytes long")
            if version == 1:
                safe_open(path, "pt")  # reads the header
    small = {name: value for name, value in stored.get("checksums", {}).items() if name not in tensor_sizes}
    _verify_checksums(checkpoint, small)
    with reporting_damage(checkpoint, CONFIG) as path:
        read_settings(path)
    return stored


def verify_tensors(checkpoint: Path, rank: int = 0, world_size: int = 1, under: str = "") -> None:
    """Raise InputError if a tensor file of a checkpoint does not match its checksum. Call `read_manifest` first.

    Only this rank's share of the files is read, and only those whose relative path starts with `under`.
    """
    stored = json.loads((checkpoint / "state.json").read_bytes())
    large = [name for name in stored.get("checksums", {}) if name in stored["files"] and name.startswith(under)]
    _verify_checksums(checkpoint, {name: stored["checksums"][name] for name in large[rank::world_size]})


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


@contextmanager
def reporting_damage(checkpoint: Path, name: str) -> Iterator[Path]:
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
        with reporting_damage(checkpoint, name) as path:
            if file_checksum(path) != checksums[name]:
                raise ValueError("its checksum has changed")

    with ThreadPoolExecutor(_READER_THREADS) as readers:
        list(readers.map(verify, checksums))
