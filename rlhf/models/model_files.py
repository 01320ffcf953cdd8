"""The files of a model folder other than its weights. An export copies them, and edits only what a recipe changed."""

import json
import re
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

# Exports get published, and a base's folder may hold anything of its owner's. So only these names are copied.
_MODEL_FILES = (
    "config.json", "configuration.json", "generation_config.json", "*processor_config.json",
    TOKENIZER_CONFIG, *_OF_ONE_TOKENIZER, "tokenizer.[0-9]*.json", "tokenizer.model", "tokenizer.model.v*",
    "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "spm.model", "sentencepiece*.model",
    "tiktoken.model", "*.tiktoken", "tekken*.json", "configuration_*.py", "modeling_*.py", "tokenization_*.py",
    "*licen[cs]e", "*licen[cs]e*.md", "licen[cs]e.txt", "licen[cs]e.pdf", "license-model", "copying",
    "notice", "notice.md", "notice.txt", "use_policy*", "usage_policy*",
)  # fmt: skip
_MODULE = re.compile(rb'"(\w+)\.[A-Z]\w*"|from \.(\w+) import')  # custom code, in `auto_map` or in an import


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
            spellings = [spell(one) for one in _MODEL_FILES for spell in (str.lower, str.upper, str.capitalize)]
            snapshot_download(name, allow_patterns=[*spellings, "*.py"])
        if not (known := find_file(name, known_file)):
            raise FileNotFoundError(f"it has no {known_file}")
        folder = known.parent
    paths = [*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*.jinja")]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.name.startswith("."))
    wanted, files = [file for file in names if _matches(file, _MODEL_FILES)], Files()
    while wanted:
        file = wanted.pop()
        if file not in files and (folder / file).is_file():
            with suppress(PermissionError):  # the model has loaded without it
                files[file] = (folder / file).read_bytes()
                if file.endswith(("config.json", ".py")):
                    wanted += [
                        f"{(mapped or imported).decode()}.py" for mapped, imported in _MODULE.findall(files[file])
                    ]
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
