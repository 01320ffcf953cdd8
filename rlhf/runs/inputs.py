"""Fingerprints of the pretrained models, code and files that a recipe names.

They show at a resume whether any of these has changed. Content is hashed and paths are not, so a file or model may
move. The data's rows are fingerprinted separately, in `DataState`.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.config.rewards import RewardConfig
from rlhf.models.chat_templates import model_template_fingerprint
from rlhf.models.hub import is_checkpoint, local_folder, weight_files
from rlhf.models.shape import ModelShape
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import callable_fingerprint, digest, file_checksum, file_fingerprint
from rlhf.runtime.user_code import code_fingerprints

Files = dict[str, str]  # fingerprints by path
Inputs = dict[str, Files]  # by the recipe key that names them

_BLOCKS, _BLOCK_BYTES = 256, 4096  # how much `fingerprint` reads from each weight file
_READER_THREADS = 8
_MODEL_FILES = (
    "config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip


# The weights of the base models


def base_names(settings: dict[str, Any]) -> dict[str, str]:
    """Return the hub name or folder of the policy, reference, critic and teachers in a dumped recipe, by recipe key."""
    algorithm = settings["algorithm"]
    names = {"model.name": settings["model"].get("name")}
    names |= {f"algorithm.{key}": algorithm.get(key) for key in ("reference_model", "critic_model")}
    names |= {f"algorithm.teachers.{alias}": name for alias, name in (algorithm.get("teachers") or {}).items()}
    return {key: name for key, name in names.items() if name}


def fingerprint(name: str) -> str | None:
    """Return a quick hash of a model's weights, from blocks spread evenly over its files.

    Returns None if the weights are not on this machine. Nothing is downloaded.
    """
    with suppress(OSError, ValueError, KeyError):
        blocks = hashlib.sha256()
        for path in _weight_and_adapter_files(local_folder(name)):
            size = path.stat().st_size
            blocks.update(f"{size}:".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                    file.seek(offset)
                    blocks.update(file.read(_BLOCK_BYTES))
        return blocks.hexdigest()[:16]
    return None


def weights_checksum(name: str) -> str | None:
    """Return a checksum of every byte of a model's weights, or None if they are not on this machine.

    It is slower than `fingerprint`, which may miss a few changed tensors.
    """
    with suppress(OSError, ValueError, KeyError), ThreadPoolExecutor(_READER_THREADS) as readers:
        return digest(readers.map(file_checksum, _weight_and_adapter_files(local_folder(name))))
    return None


def confirm_bases(
    recipe: AnyRecipe, recorded: dict[str, str], hash_weights: Callable[[str], str | None]
) -> dict[str, str]:
    """Hash the weights of each pretrained model in `recipe`, and raise InputError if one differs from `recorded`.

    Returns `recorded`, with the hashes that it lacked added. Both are by recipe key.
    """
    names, hash_once = base_names(recipe.model_dump(mode="json")), functools.cache(hash_weights)
    found = {key: value for key, name in names.items() if (value := hash_once(name))}
    for key, value in found.items():
        if recorded.get(key, value) != value:
            raise InputError(
                f"{key}={names[key]} holds other weights than the run in {recipe.output_dir} began with. "
                "Name a copy of the old ones, or choose another output_dir for a new run."
            )
    return found | recorded


def describe_move(key: str, old: str, new: str, recorded: str | None, checkpoint: Path | None) -> str | None:
    """Return a console line saying that the model `old` has moved to `new`, or None if `new` is a different model.

    `key` is the recipe key that names the model, and `recorded` is its fingerprint in the checkpoint.
    """
    now, before = fingerprint(new), recorded or fingerprint(old)
    if now and before:
        return f"{key} has moved from {old} to {new}" if now == before else None
    # Format 1 recorded no fingerprint and the old folder has gone, so only the shape can be checked, if there is a
    # checkpoint that must fit it.
    fits = not checkpoint or key != "model.name" or _shape(checkpoint / "policy") == _shape(Path(new))
    if now and Path(new).is_dir() and fits:
        return f"{key}={new} is taken for {old}, which has gone. Their weights could not be compared"
    return None


def _weight_and_adapter_files(folder: Path) -> list[Path]:
    adapter = sorted(folder.glob("adapter_model.*"))
    if adapter and not (folder / "config.json").exists():
        return adapter
    return weight_files(folder) + adapter


def _shape(folder: Path) -> ModelShape | None:
    with suppress(OSError, ValueError, KeyError):
        return ModelShape.of(AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True))
    return None


# Code and small files


def input_fingerprints(recipe: AnyRecipe) -> Inputs:
    """Hash the user's code, templates, model configs and tokenizers that `recipe` names, as they are now.

    Files that are not on this machine are left out.
    """
    found = {key: _model_files(name) for key, name in base_names(recipe.model_dump(mode="json")).items()}
    template = recipe.data.chat_template
    found["data.chat_template"] = _file(template) or model_template_fingerprint(template)
    if isinstance(recipe, Recipe):
        found |= _algorithm_code(recipe)
        if recipe.rollout.engine != "replay":
            found |= _environment_code(recipe)
            for index, entry in enumerate(recipe.rewards):
                found |= {f"rewards.{index}.{key}": files for key, files in _reward_inputs(entry).items()}
    return {key: files for key, files in found.items() if files}


def edited_files(before: Files, now: Files) -> list[str]:
    """Return the paths in `now` that are new or edited since `before`. One that only moved is left out."""
    if any("/snapshots/" in path for path in before):  # the hub's cache had only the files that were needed by then
        names = {Path(path).name for path in before}
        now = {path: value for path, value in now.items() if Path(path).name in names}
    return [path for path, value in now.items() if before.get(path, value) != value or value not in before.values()]


def _algorithm_code(recipe: Recipe) -> Inputs:
    if recipe.algorithm.plugin:
        return {"algorithm.plugin": code_fingerprints(recipe.algorithm.plugin)}
    spec = recipe.algorithm.spec  # a program may have registered it
    chosen = []  # without the defaults, so that a field that a later release adds is no change
    for field in dataclasses.fields(spec):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(spec, field.name)) != default:
            chosen.append((field.name, value))
    return {"algorithm.name": {f"the algorithm {spec.name}": callable_fingerprint(tuple(chosen))}}


def _environment_code(recipe: Recipe) -> Inputs:
    addresses: dict[str, str | None] = {}
    for key, environment in recipe.environments.items():
        addresses |= {f"{key}.tools.{index}": tool for index, tool in enumerate(environment.tools)}
        addresses |= {f"{key}.factory": environment.factory, f"{key}.agent": environment.agent}
    return {key: code_fingerprints(address) for key, address in addresses.items() if address}


def _reward_inputs(entry: RewardConfig) -> Inputs:
    """Hash a reward's code or, for a built-in verifier, the files and the model that its options name."""
    if entry.function:
        return {"function": code_fingerprints(entry.function)}
    if address := (entry.verifier or "").partition("=")[2]:
        return {"verifier": code_fingerprints(address)}
    # Only a built-in verifier is known to read the files in its options, and never to write them.
    inputs = {}
    for name, value in entry.options.items():
        files = _file(value)
        if not files and name == "model" and (weights := fingerprint(str(value))):
            files = {f"the weights of {value}": weights} | _model_files(value)
        inputs[f"options.{name}"] = files
    return inputs


def _model_files(name: str) -> Files:
    """Hash a model's config, tokenizer and chat template or, if `name` is a checkpoint, its recorded checksums."""
    with suppress(OSError, ValueError, KeyError):
        if is_checkpoint(name):
            stored = json.loads(Path(name, "state.json").read_bytes())
            return {name: digest([str(stored["step"]), *stored.get("checksums", {}).values()])}
        folder = local_folder(name)
        return {path: value for file in _MODEL_FILES for path, value in _file(str(folder / file)).items()}
    return {}


def _file(name: Any) -> Files:
    """Return `{name: fingerprint}` if `name` is the path of a file, or else an empty dict."""
    with suppress(OSError, ValueError, RuntimeError):  # an option may be any text, such as a long prompt
        path = Path(name).expanduser() if isinstance(name, str) else None
        if path and path.is_file() and (value := file_fingerprint(path)):
            return {name: value}
    return {}
