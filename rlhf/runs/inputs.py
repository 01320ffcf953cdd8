"""Fingerprints of the code and files that a recipe names, so that a result is never taken for that of other ones.

The weights of the run's own models are in `bases.py`, and the rows in `DataState`.
"""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import RewardConfig
from rlhf.models.hub import is_checkpoint, local_folder
from rlhf.runs.bases import base_names, fingerprint
from rlhf.runtime.fingerprints import callable_fingerprint, digest, file_fingerprint
from rlhf.runtime.user_code import code_fingerprints

Files = dict[str, str]  # fingerprints by path
Inputs = dict[str, Files]  # by the recipe key that names them

_MODEL_FILES = (
    "config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip


def input_fingerprints(recipe: AnyRecipe) -> Inputs:
    """Hash what `recipe` names, as it is now. What is not on this machine is left out."""
    found = {key: _model_files(name) for key, name in base_names(recipe.model_dump(mode="json")).items()}
    found["data.chat_template"] = _file(recipe.data.chat_template)
    if isinstance(recipe, Recipe):
        found |= _algorithm(recipe)
        if recipe.rollout.engine != "replay":
            found |= dict(_environment(recipe))
            for index, entry in enumerate(recipe.rewards):
                found |= {f"rewards.{index}.{key}": files for key, files in _reward(entry)}
    return {key: files for key, files in found.items() if files}


def edited_files(before: Files, now: Files) -> list[str]:
    """Return the paths in `now` whose content `before` does not have. A file that has only moved is not among them."""
    if any("/snapshots/" in path for path in before):  # the hub's cache had only the files that were needed by then
        names = {Path(path).name for path in before}
        now = {path: value for path, value in now.items() if Path(path).name in names}
    return [path for path, value in now.items() if before.get(path, value) != value or value not in before.values()]


def _algorithm(recipe: Recipe) -> Inputs:
    if recipe.algorithm.plugin:
        return {"algorithm.plugin": code_fingerprints(recipe.algorithm.plugin)}
    spec = recipe.algorithm.spec  # a program may have registered it
    fields = ((field.name, getattr(spec, field.name), field.default) for field in dataclasses.fields(spec))
    chosen = tuple((name, value) for name, value, default in fields if value != default)
    return {"algorithm.name": {f"the algorithm {spec.name}": callable_fingerprint(chosen)}}


def _environment(recipe: Recipe) -> Iterator[tuple[str, Files]]:
    if environment := recipe.rollout.environment:
        addresses = {f"tools.{index}": tool for index, tool in enumerate(environment.tools)}
        for key, address in (addresses | {"factory": environment.factory, "agent": environment.agent}).items():
            yield f"rollout.environment.{key}", code_fingerprints(address) if address else {}


def _reward(entry: RewardConfig) -> Iterator[tuple[str, Files]]:
    if entry.function:
        yield "function", code_fingerprints(entry.function)
    elif address := (entry.verifier or "").partition("=")[2]:
        yield "verifier", code_fingerprints(address)
    else:  # only a built-in verifier is known to read the files in its options, and never to write them
        for name, value in entry.options.items():
            yield f"options.{name}", _file(value) or (_weights_and_files(value) if name == "model" else {})


def _weights_and_files(name: Any) -> Files:
    weights = fingerprint(str(name))
    return {f"the weights of {name}": weights} | _model_files(name) if weights else {}


def _model_files(name: str) -> Files:
    with suppress(OSError, ValueError, KeyError):
        if is_checkpoint(name):
            stored = json.loads(Path(name, "state.json").read_bytes())
            return {name: digest([str(stored["step"]), *stored.get("checksums", {}).values()])}
        folder = local_folder(name)
        return {path: value for file in _MODEL_FILES for path, value in _file(str(folder / file)).items()}
    return {}


def _file(name: Any) -> Files:
    with suppress(OSError, ValueError, RuntimeError):  # an option may be any text, such as a long prompt
        path = Path(name).expanduser() if isinstance(name, str) else None
        if path and path.is_file() and (value := file_fingerprint(path)):
            return {name: value}
    return {}
