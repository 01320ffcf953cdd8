"""From the words of `--verifiers` and `--option` to a verifier."""

import importlib.metadata
import importlib.util
import json
import pkgutil
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reward_server.errors import SetupError
from reward_server.verifiers.function import verifier_class

ENTRY_POINT_GROUP = "reward_server.verifiers"
_MAX_DEPTH = 64
_IN_WORKERS = {
    "math": "reward_server.verifiers.math.verifier:MathVerifier",
    "code": "reward_server.verifiers.code.verifier:CodeVerifier",
    "instructions": "reward_server.verifiers.instructions.verifier:InstructionsVerifier",
    "format": "reward_server.verifiers.format:FormatVerifier",
    "reasoning_gym": "reward_server.verifiers.gym.verifier:ReasoningGymVerifier",
}
_IN_SERVER = {
    "reward_model": "reward_server.verifiers.reward_model:RewardModel",
    "judge": "reward_server.verifiers.judge:Judge",
}
BUILT_IN = _IN_WORKERS | _IN_SERVER


@dataclass
class Spec:
    name: str
    source: str  # a key of BUILT_IN, `file.py:function` or `module:function`
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_workers(self) -> bool:
        return self.source not in _IN_SERVER


def parse_specs(verifiers: str, options: list[str]) -> list[Spec]:
    specs: dict[str, Spec] = {}
    for word in verifiers.split(","):
        name, _, source = word.strip().partition("=")
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise SetupError(f"--verifiers: {name!r} is not a name; write NAME, or NAME=file.py:function")
        if name in specs:
            raise SetupError(f"--verifiers: {name!r} is named twice")
        specs[name] = Spec(name, _find(source or name))
    for option in options:
        if not (match := re.fullmatch(r"([\w-]+)\.(\w+)=(.*)", option, re.DOTALL)):
            raise SetupError(f"--option {option!r}: write VERIFIER.KEY=VALUE")
        name, key, text = match.groups()
        if name not in specs:
            raise SetupError(f"--option {name}.{key}: {name!r} is not in --verifiers")
        try:
            specs[name].options[key] = _shallow(json.loads(text))
        except ValueError:
            specs[name].options[key] = text
        except RecursionError:
            raise SetupError(f"--option {name}.{key} is nested more than {_MAX_DEPTH} levels deep") from None
    return list(specs.values())


def _shallow(value: Any, depth: int = 1) -> Any:
    """JSON's parser takes more levels than the way to a worker does."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _shallow(item, depth + 1)
    return value


def known_verifiers() -> list[str]:
    """Lists the built-in names and those that installed packages offer, without importing any verifier."""
    return [*BUILT_IN, *_installed()]


def _installed() -> dict[str, str]:
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _find(source: str) -> str:
    if source in BUILT_IN or ":" in source:
        return source
    if source not in (installed := _installed()):
        known = ", ".join(known_verifiers())
        raise SetupError(f"--verifiers: unknown verifier {source!r}; choose from {known}, or NAME=file.py:function")
    return installed[source]


def load(spec: Spec) -> Any:
    """A Verifier if the spec needs workers, else a Scorer."""
    try:
        if spec.source in BUILT_IN:
            kind = pkgutil.resolve_name(BUILT_IN[spec.source])
        else:
            kind = verifier_class(import_function(spec.source))
    except Exception as error:
        raise SetupError(f"cannot load the verifier {spec.source!r}: {type(error).__name__}: {error}") from error
    try:
        return kind(**spec.options)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([spec.name, *map(str, fault["loc"][:1])])
        raise SetupError(f"--option {key}: {fault['msg']} (its options: {', '.join(kind.model_fields)})") from error


def import_function(source: str) -> Any:
    place, _, name = source.rpartition(":")
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return pkgutil.resolve_name(source)
    path = Path(place).resolve()
    sys.path.append(str(path.parent))  # the file may import its neighbours
    found = importlib.util.spec_from_file_location("_verifier", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return getattr(module, name)
