"""Reads a row's constraints, in the layouts of IFEval, IFBench and open-instruct. The trainer uses this too."""

import ast
import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from reward_server.errors import InvalidReference

UNKNOWN = "unknown constraint"  # starts the result's detail, by which the trainer recognizes this failure


class Constraint(NamedTuple):
    """One constraint of a row: the name of its check, and the arguments to pass to it."""

    name: str
    arguments: dict[str, Any]


def read_constraints(stored: Any) -> list[Constraint]:
    """Return the constraints in a row's reference. Raise InvalidReference if it is malformed or names none."""
    try:
        constraints = list(_read(stored))
    except RecursionError:
        raise InvalidReference("the reference is nested too deeply") from None
    if not constraints:
        raise InvalidReference("the reference names no constraint")
    return constraints


def _read(stored: Any) -> Iterator[Constraint]:
    if isinstance(stored, str):
        yield from _read(_decode(stored))
    elif isinstance(stored, list):
        for part in stored:
            yield from _read(part)
    elif not isinstance(stored, dict):
        raise InvalidReference(f"the reference must be an object or a list of them, not {type(stored).__name__}")
    elif "func_name" in (fields := _without_nulls(stored)) and "instruction_id_list" not in fields:
        yield Constraint(str(fields.pop("func_name")), fields)
    else:
        yield from _read_ifeval_lists(fields)


def _decode(text: str) -> Any:
    """Parse text as JSON or as a Python literal, which is how open-instruct stores lists. No code is run."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):  # the last is the parser's stack
            return parse(text.strip())
    raise InvalidReference(f"the reference is not JSON or a Python literal: {text[:80]!r}")


def _read_ifeval_lists(fields: dict[str, Any]) -> Iterator[Constraint]:
    """Yield the constraints of IFEval's layout: a list of instruction ids and a parallel list of `kwargs`."""
    names = fields.get("instruction_id_list", fields.get("instruction_id"))
    if not names or not isinstance(names, list):
        raise InvalidReference("`instruction_id_list` or `instruction_id` must be a list that names a constraint")
    arguments = fields.get("kwargs", [{}] * len(names))
    if not isinstance(arguments, list) or len(arguments) != len(names):
        raise InvalidReference("`kwargs` must be a list with one entry for each constraint")
    for name, given in zip(names, arguments, strict=True):
        if not isinstance(given, dict | None):
            raise InvalidReference(f"{name}: its `kwargs` must be an object")
        yield Constraint(str(name), _without_nulls(given or {}))


def _without_nulls(fields: dict[Any, Any]) -> dict[str, Any]:
    """Return the fields whose value is not None. Parquet pads each row with nulls for the keys of all other rows."""
    return {str(key): value for key, value in fields.items() if value is not None}
