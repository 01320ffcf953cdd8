"""The files of a model folder other than its weights. An export copies them, and edits only what a recipe changed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, cached_file

Files = dict[str, bytes]  # by their paths in the folder

TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = (CHAT_TEMPLATE_FILE, "chat_template.json", f"{CHAT_TEMPLATE_DIR}/*")
# Any of these, left over from another tokenizer, would override a part of the new one.
_OF_ONE_TOKENIZER = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", *_TEMPLATES)

_WEIGHTS = (
    "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.pkl", "*.npy", "*.npz", "*.h5", "*.msgpack",
    "*.ot", "*.pb", "*.gguf", "*.ggml", "*.onnx*", "*.tflite", "*.mlmodel", "*.engine", "*.nemo", "*.llamafile",
    "*.tar*", "*.zip", "*.gz", "*.index.json", "adapter_*", "params.json", "*quant*config.json", "*.sha256", "*.chk",
)  # fmt: skip
_ABOUT_THE_OLD_WEIGHTS = (
    "readme*", "model*card*", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.pdf", "*.html", "*.ipynb",
    "*results.json", "trainer_*", "*args.json", "events.out.*", "*.log", "*.yaml", "*.yml", "*.jsonl", "*.csv",
    "*.parquet", "zero_to_fp32.py", "latest", "best.json", "origin.txt", "step",
)  # fmt: skip
_NEVER_COPIED = (".*", *_WEIGHTS, *_ABOUT_THE_OLD_WEIGHTS)
_LARGEST_BYTES = 2**27  # more than any tokenizer takes, so a larger file is weights or data under another name


def find_file(name: str, file: str) -> Path | None:
    """Return the path of one file of a folder or a hub model, downloading it if need be."""
    found = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def read_files(name: str, known_file: str) -> Files:
    """Read what an export copies from a folder or hub model. `known_file` locates a hub model in the cache."""
    folder = Path(name)
    if not folder.is_dir():
        with suppress(OSError):  # offline, the cache has all that there is to copy
            snapshot_download(name, ignore_patterns=[*_NEVER_COPIED, "*/*"])
        if not (known := find_file(name, known_file)):
            raise FileNotFoundError(f"it has no {known_file}")
        folder = known.parent
    files = {}
    for path in sorted([*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*.jinja")]):
        if path.is_file() and not _matches(path.name, _NEVER_COPIED) and path.stat().st_size <= _LARGEST_BYTES:
            with suppress(PermissionError):  # the model has loaded without it
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return files


def with_adapters_files(base: Files, own: Files) -> Files:
    """Combine a base's files with those of an adapter's folder, which may have a tokenizer of its own."""
    if TOKENIZER_CONFIG in own:
        base = {name: content for name, content in base.items() if not _matches(name, _OF_ONE_TOKENIZER)}
    else:  # the base's tokenizer is the one that loads
        own = {name: content for name, content in own.items() if not _matches(name, _OF_ONE_TOKENIZER)}
    return base | own


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def editing(files: Files, name: str) -> Iterator[dict[str, Any]]:
    """Yield the settings in the JSON file `name`. The file is rewritten, or made, only if they change."""
    stored = files.get(name, b"{}")
    settings = json.loads(stored)
    yield settings
    if settings != json.loads(stored):
        files[name] = f"{json.dumps(settings, indent=2)}\n".encode()


def set_chat_template(files: Files, template: str | None) -> None:
    """Make `template` the only one, in each place where some loader looks for it."""
    for name in [name for name in files if _matches(name, _TEMPLATES)]:
        del files[name]
    if template:
        files[CHAT_TEMPLATE_FILE] = template.encode()
    for name in (TOKENIZER_CONFIG, "processor_config.json"):
        with editing(files, name) as settings:
            if template and "chat_template" in settings:
                settings["chat_template"] = template
            else:
                settings.pop("chat_template", None)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
