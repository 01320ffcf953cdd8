"""Whether a checkpoint is as it was written. A refusal names the file, and the checkpoint to go back to."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rlhf.config.stored import read_stored
from rlhf.runs.folder import saved_steps
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import checksum, file_checksum

FORMAT_VERSION = 4
_READERS = 4  # on each rank


def seal(stored: dict[str, Any]) -> dict[str, Any]:
    """What `state.json` holds, with a checksum of its own."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return rest | {"checksum": checksum(json.dumps(rest, sort_keys=True).encode())}


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """`state.json`, once all but the tensors' own bytes are checked. Format 1 has no checksums."""
    with blaming(checkpoint, "state.json") as path:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it holds no state")
        version = stored["format_version"]
        is_newer = version > FORMAT_VERSION
    if is_newer:
        raise InputError(
            f"{checkpoint} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade rlhf."
        )
    with blaming(checkpoint, "state.json"):
        if "running" not in stored["learner"]:
            raise ValueError("it has no running reward statistics")
        if (version > 1 or "checksums" in stored) and seal(stored)["checksum"] != stored["checksum"]:
            raise ValueError("its checksum has changed")
        step, models, sizes = stored["step"], list(stored["models"]), dict(stored["files"])
    for model in models:
        with blaming(checkpoint, f"{model}/step") as path:
            if int(path.read_text()) != step:
                raise ValueError("the checkpoint's parts are from different steps")
    for name, size in sizes.items():
        with blaming(checkpoint, name) as path:
            if path.stat().st_size != size:
                raise ValueError(f"it is not {size} bytes long")
            if version == 1:
                safe_open(path, "pt")  # reads the header
    _compare(checkpoint, {name: value for name, value in stored.get("checksums", {}).items() if name not in sizes})
    with blaming(checkpoint, "config.yaml") as path:
        read_settings(path)
    return stored


def verify_tensors(checkpoint: Path, rank: int = 0, world_size: int = 1, under: str = "") -> None:
    """Reads this rank's share of the files, of a checkpoint that `read_manifest` has accepted."""
    stored = json.loads((checkpoint / "state.json").read_bytes())
    large = [name for name in stored.get("checksums", {}) if name in stored["files"] and name.startswith(under)]
    _compare(checkpoint, {name: stored["checksums"][name] for name in large[rank::world_size]})


def read_settings(path: Path) -> dict[str, Any]:
    """A recipe that a run saved. Raises OSError or ValueError if it is not whole."""
    path.stat()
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
def blaming(checkpoint: Path, name: str) -> Iterator[Path]:
    try:
        yield checkpoint / name
    except (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        older = [path for path in saved_steps(checkpoint.parent).values() if path.name < checkpoint.name]
        way_out = f"Move it away to go back to {older[-1]}." if older else "There is no older one."
        raise InputError(f"{checkpoint} is not a whole checkpoint: {name}: {cause}. {way_out}") from None


def _compare(checkpoint: Path, checksums: dict[str, str]) -> None:
    def compare(name: str) -> None:
        with blaming(checkpoint, name) as path:
            if file_checksum(path) != checksums[name]:
                raise ValueError("its checksum has changed")

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(compare, checksums))
