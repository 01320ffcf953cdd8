"""Constraints from a user's file or module: plain functions, or checker classes as IFBench has them."""

import inspect
import random
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

from reward_server.errors import InvalidReference, SetupError
from reward_server.registry import import_function
from reward_server.signatures import signature
from reward_server.verifiers.instructions.reference import Constraint

Rule = Callable[[Constraint, str, str], bool]  # of the constraint, the response and the prompt

_TABLES = ("INSTRUCTION_DICT", "CONSTRAINTS")


def load_rules(source: str, built_in: Container[str]) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for name, entry in _table(source).items():
        if inspect.isclass(entry) and hasattr(entry, "build_description") and hasattr(entry, "check_following"):
            if name not in built_in:  # such registries repeat IFEval's checkers, whose verdicts vary
                rules[name] = partial(_by_class, entry)
        elif callable(entry) and not inspect.isclass(entry) and not inspect.iscoroutinefunction(entry):
            rules[name] = partial(_by_function, entry, signature(entry))
        else:
            raise SetupError(
                f"{source}: the constraint {name!r} must be a plain function, "
                "or a class with `build_description` and `check_following`"
            )
    return rules


def _table(source: str) -> dict[str, Any]:
    try:
        found = import_function(source if ":" in source else f"{source}:__dict__")
    except Exception as error:
        raise SetupError(f"cannot load the constraints in {source!r}: {type(error).__name__}: {error}") from error
    tables = [found] if ":" in source else [found[name] for name in _TABLES if name in found]
    if not any(tables) or not all(isinstance(table, Mapping) for table in tables):
        raise SetupError(f"{source} must define {' or '.join(_TABLES)}: a dict from names to constraints")
    return {name: entry for table in tables for name, entry in table.items()}


def _by_function(
    function: Callable[..., Any], signature: inspect.Signature, constraint: Constraint, text: str, prompt: str
) -> bool:
    arguments = ({"prompt": prompt} if "prompt" in signature.parameters else {}) | _whole(constraint.arguments)
    try:
        signature.bind(text, **arguments)
    except TypeError as error:
        raise InvalidReference(f"{constraint.name}: {error}") from error
    verdict = bool(text) and function(text, **arguments)
    if verdict not in (True, False):  # (False, "why") would count as true
        raise TypeError(f"{constraint.name} returned {verdict!r}, not True or False")
    return bool(verdict)


def _by_class(kind: Any, constraint: Constraint, text: str, _prompt: str) -> bool:
    random.seed(0)  # they draw any argument that a row leaves out
    checker = kind(constraint.name)
    try:
        checker.build_description(**_whole(constraint.arguments))
    except (TypeError, ValueError) as error:
        raise InvalidReference(f"{constraint.name}: {error}") from error
    try:
        return bool(text and checker.check_following(text))
    except (IndexError, ZeroDivisionError):  # they take for granted a word or a sentence that the response lacks
        return False


def _whole(arguments: dict[str, Any]) -> dict[str, Any]:
    """A column of counts with gaps is often stored as floats."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in arguments.items()
    }
