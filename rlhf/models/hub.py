"""Where a model's files are on this machine. No torch here."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache


def local_folder(name: str) -> Path:
    """A folder, or a hub model's place in the cache. Nothing is downloaded.

    FileNotFoundError: it is neither. ValueError: no hub model can have that name.
    """
    if Path(name).is_dir():
        return Path(name)
    if not isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        raise FileNotFoundError(name)
    return Path(cached).parent


def is_checkpoint(name: str) -> bool:
    return Path(name, "state.json").is_file() and Path(name, "policy").is_dir()


def described_in(name: str) -> str:
    """Where a model's config and tokenizer are. A checkpoint's weights must be exported before they can load."""
    return str(Path(name, "policy")) if is_checkpoint(name) else name


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(folder)
