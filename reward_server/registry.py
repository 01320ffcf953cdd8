"""Finds and loads verifiers: the built-in ones, those of installed packages, and users' own functions."""

import importlib.metadata
import importlib.util
import inspect
import json
import math
import numbers
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from reward_server.errors import SetupError
from reward_server.protocol import BAD_STEPS, Item, Result, is_list, read_steps
from reward_server.secrets import redact
from reward_server.signatures import signature
from reward_server.verifiers.base import Verifier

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
    """One verifier to serve: its name in URLs, where its code is, and its options."""

    name: str
    source: str  # a key of BUILT_IN, `file.py:function` or `module:function`
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_workers(self) -> bool:
        return self.source not in _IN_SERVER


def parse_specs(verifiers: str, options: list[str]) -> list[Spec]:
    """Parse `--verifiers` and the `--option` values into one Spec per verifier. Raise SetupError if one is invalid."""
    specs: dict[str, Spec] = {}
    for word in verifiers.split(","):
        name, _, source = word.strip().partition("=")
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise SetupError(f"--verifiers: {name!r} is not a name; write NAME, or NAME=file.py:function")
        if name in specs:
            raise SetupError(f"--verifiers: {name!r} is named twice")
        specs[name] = Spec(name, _resolve_source(source or name))
    for option in options:
        if not (match := re.fullmatch(r"([\w-]+)\.(\w+)=(.*)", option, re.DOTALL)):
            raise SetupError(f"--option {option!r}: write VERIFIER.KEY=VALUE")
        name, key, text = match.groups()
        if name not in specs:
            raise SetupError(f"--option {name}.{key}: {name!r} is not in --verifiers")
        try:
            value = json.loads(text)
            _check_depth(value)
            specs[name].options[key] = value
        except ValueError:
            specs[name].options[key] = text
        except RecursionError:
            raise SetupError(f"--option {name}.{key} is nested more than {_MAX_DEPTH} levels deep") from None
    return list(specs.values())


def _check_depth(value: Any, depth: int = 1) -> None:
    """Raise RecursionError if `value` is nested too deeply. JSON can parse more levels than pickle can send."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def known_verifiers() -> list[str]:
    """Return the names of the built-in verifiers and of those from installed packages, without importing any."""
    return [*BUILT_IN, *_installed_verifiers()]


def _installed_verifiers() -> dict[str, str]:
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _resolve_source(source: str) -> str:
    """Return the `Spec.source` for a built-in name, an installed verifier's name or an explicit `place:function`."""
    if source in BUILT_IN or ":" in source:
        return source
    if source not in (installed := _installed_verifiers()):
        known = ", ".join(known_verifiers())
        raise SetupError(f"--verifiers: unknown verifier {source!r}; choose from {known}, or NAME=file.py:function")
    return installed[source]


def load(spec: Spec) -> Any:
    """Import and construct the verifier of `spec`. Raise SetupError if that fails or an option is invalid.

    The result is a Verifier if the spec needs workers, and a Scorer otherwise.
    """
    try:
        if spec.source in BUILT_IN:
            kind = pkgutil.resolve_name(BUILT_IN[spec.source])
        else:
            kind = _verifier_class(import_function(spec.source))
    except Exception as error:
        raise SetupError(f"cannot load the verifier {spec.source!r}: {type(error).__name__}: {error}") from error
    try:
        return kind(**spec.options)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([spec.name, *map(str, fault["loc"][:1])])
        raise SetupError(f"--option {key}: {fault['msg']} (its options: {', '.join(kind.model_fields)})") from error


def import_function(source: str) -> Any:
    """Import and return the object named by `file.py:name` or `module:name`."""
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


def _verifier_class(function: Callable[..., Any]) -> type[Verifier]:
    """Return a Verifier class that scores by calling a user's function.

    The function receives the Item fields that it names as parameters, or all of them if it takes `**kwargs`. Its other
    parameters become the verifier's options.
    """
    parameters = signature(function).parameters
    if inspect.iscoroutinefunction(function) or "response" not in parameters:
        raise SetupError("a verifier is a plain function with a parameter `response`, such as f(response, reference)")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    fields = [name for name in Item.model_fields if takes_all or name in parameters]
    options: dict[str, Any] = {
        name: (Any, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in parameters.items()
        if name not in fields and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }

    class FunctionVerifier(Verifier):
        def judge(self, item: Item) -> Result:
            item.metadata = item.metadata or {}
            arguments = {name: getattr(item, name) for name in fields} | {name: getattr(self, name) for name in options}
            return _as_result(function(**arguments), item)

    return create_model("FunctionVerifier", __base__=FunctionVerifier, **options)


def _as_result(returned: Any, item: Item) -> Result:
    """Convert a user function's reward or `(reward, detail)` to a Result: an error unless its numbers are finite.

    The reward is a number, or a dict with `score`, `steps` or both.
    """
    reward, detail = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, "")
    steps = []
    if isinstance(reward, dict) and reward.keys() & {"score", "steps", "tokens"}:
        if is_list(reward.get("tokens")):
            return Result.error(f"{BAD_STEPS}a verifier sees no tokens, so it gives 'steps' and not 'tokens'")
        try:
            steps = item.as_sent(read_steps(reward.get("steps"), len(item.response)))
        except ValueError as error:
            return Result.error(redact(f"{BAD_STEPS}{error}"))
        reward = reward.get("score", 0.0 if is_list(reward.get("steps")) else None)
    if hasattr(reward, "item"):  # a NumPy or torch scalar
        reward = reward.item()
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        return Result.error(f"the verifier returned {reward!r}, not a finite number")
    return Result(reward=float(reward), status="ok", detail=str(detail), steps=steps)
