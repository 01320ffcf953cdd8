"""The pretrained models that a run starts from. They are known by their weights, so their folders may move."""

import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from rlhf.config.offline import AnyRecipe
from rlhf.models.hub import local_folder, weight_files
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import digest, file_checksum

_BLOCKS, _BLOCK_BYTES = 256, 4096  # read from each file of weights
_READERS = 8

Measure = Callable[[str], str | None]


def base_names(settings: dict[str, Any]) -> dict[str, str]:
    """Each hub name or folder in a dumped recipe, by its key."""
    algorithm = settings["algorithm"]
    names = {"model.name": settings["model"].get("name")}
    names |= {f"algorithm.{key}": algorithm.get(key) for key in ("reference_model", "critic_model")}
    names |= {f"algorithm.teachers.{alias}": name for alias, name in (algorithm.get("teachers") or {}).items()}
    return {key: name for key, name in names.items() if name}


def fingerprint(name: str) -> str | None:
    """Of blocks spread evenly over a model's weights. None if they are not on this machine; nothing is downloaded."""
    with suppress(OSError, ValueError, KeyError):
        blocks = hashlib.sha256()
        for path in _weight_files(local_folder(name)):
            size = path.stat().st_size
            blocks.update(f"{size}:".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                    file.seek(offset)
                    blocks.update(file.read(_BLOCK_BYTES))
        return blocks.hexdigest()[:16]
    return None


def weights_checksum(name: str) -> str | None:
    """Checksum every byte of a model's weights, as `fingerprint` may miss a few changed tensors."""
    with suppress(OSError, ValueError, KeyError), ThreadPoolExecutor(_READERS) as readers:
        return digest(readers.map(file_checksum, _weight_files(local_folder(name))))
    return None


def describe_move(key: str, old: str, new: str, recorded: str | None, checkpoint: Path | None) -> str | None:
    """A line for the console if `new` may be taken for the model that `old` was."""
    now, before = fingerprint(new), recorded or fingerprint(old)
    if now and before:
        return f"{key} has moved from {old} to {new}" if now == before else None
    # Format 1 recorded nothing, and the old folder has gone. Before the first checkpoint there is no state to spoil.
    fits = not checkpoint or key != "model.name" or _shape(checkpoint / "policy") == _shape(Path(new))
    if now and Path(new).is_dir() and fits:
        return f"{key}={new} is taken for {old}, which has gone. Their weights could not be compared"
    return None


def confirm_bases(recipe: AnyRecipe, recorded: dict[str, str], measure: Measure) -> dict[str, str]:
    """Return the `measure` of each model that was just loaded, by its key, and refuse any that has changed."""
    names, measure = base_names(recipe.model_dump(mode="json")), functools.cache(measure)
    found = {key: value for key, name in names.items() if (value := measure(name))}
    for key, value in found.items():
        if recorded.get(key, value) != value:
            raise InputError(
                f"{key}={names[key]} holds other weights than the run in {recipe.output_dir} began with. "
                "Name a copy of the old ones, or choose another output_dir for a new run."
            )
    return found | recorded


def _weight_files(folder: Path) -> list[Path]:
    """With those of an adapter that is merged at loading."""
    adapter = sorted(folder.glob("adapter_model.*"))
    return adapter if adapter and not (folder / "config.json").exists() else weight_files(folder) + adapter


def _shape(folder: Path) -> ModelShape | None:
    with suppress(OSError, ValueError, KeyError):
        return ModelShape.of(AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True))
    return None
