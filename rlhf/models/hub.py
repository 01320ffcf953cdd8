"""Paths of a model's files on this machine, in a folder, a checkpoint or the hub's cache. Importable without torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(rf"/models--(\w[\w.-]*)/snapshots/({COMMIT.pattern})$")


class HubOrigin(NamedTuple):
    """The hub repository that a model's files come from, and its commit."""

    name: str
    revision: str


def local_folder(name: str) -> Path:
    """Return the folder of a local model, or of a hub model in the cache. Nothing is downloaded.

    Raises FileNotFoundError if there is neither, and ValueError if `name` is not a valid hub name.
    """
    if Path(name).is_dir():
        return Path(name)
    if not isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        raise FileNotFoundError(name)
    return Path(cached).parent


def hub_origin(name: str) -> HubOrigin | None:
    """Return the origin of a cached hub model, given its name or its folder in any cache. Any other model has none."""
    with suppress(OSError, ValueError):
        if found := _SNAPSHOT.search(local_folder(name).resolve().as_posix()):
            return HubOrigin(found[1].replace("--", "/"), found[2])
    return None


def is_checkpoint(name: str) -> bool:
    """Return True if `name` is the path of a training checkpoint's folder."""
    return Path(name, "state.json").is_file() and Path(name, "policy").is_dir()


def described_in(name: str) -> str:
    """Return the folder or hub name that has the config and tokenizer of `name`: for a checkpoint, its policy/."""
    return str(Path(name, "policy")) if is_checkpoint(name) else name


def weight_files(folder: Path) -> list[Path]:
    """Return the paths of a model folder's weight file or shards. Raise FileNotFoundError if it has none."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(folder)
