"""Reduces one of the program's objects to the plain value that it stands for.

This runs in the program's process, which is told only the kind of value that the tests expect. Whatever it answers, it
could have returned in the first place, so the tests may compare the answer with anything.
"""

import operator
import pickle
from collections.abc import Callable, Mapping, Set
from fractions import Fraction
from io import BytesIO
from numbers import Number
from typing import Any

from reward_server.verifiers.code import plain
from reward_server.verifiers.code.copies import attributes

KINDS: dict[str, Any] = {
    "float": float,
    "number": Number,
    "text": str,
    "bytes": bytes | bytearray,
    "mapping": Mapping,
    "set": Set,
    "sequence": list | tuple,
}
_AS_BASE: dict[type, Callable[[Any], Any]] = {int: int.__int__, float: float.__float__, str: str.__str__}
_CONVERTERS: dict[str, type] = {"float": float, "text": str, "bytes": bytes, "mapping": dict, "set": set}


def kind_of(expected: Any) -> str:
    return next((name for name, kind in KINDS.items() if isinstance(expected, kind)), "any")


def fingerprint(value: Any) -> bytes:
    """Returns a pickle that is only compared, never loaded. Equal ones mean equal objects of a library's class."""
    pickler = pickle.Pickler(file := BytesIO())
    pickler.fast = True  # no memo, which would tell equal strings from identical ones
    pickler.dump(value)
    return file.getvalue()


def plain_view(value: Any, kind: str, method: str) -> Any:
    """Returns the value of that `kind`. Raises TypeError if there is none, or if the object lacks the `method`."""
    if getattr(type(value), method, None) is getattr(object, method, None):
        raise TypeError(f"{type(value).__name__} has no {method}")
    for base, convert in _AS_BASE.items():
        if isinstance(value, base):
            return convert(value)
    if parts := plain.take_apart(value):
        return parts
    try:
        return _converted(value, kind)
    except TypeError:
        if kind == "any":
            raise
    state = [*attributes(value).values()]
    held = [item for item in state if isinstance(item, KINDS["number" if kind == "float" else kind])]
    if held or (state and kind == "sequence"):
        return held[0] if held else state
    raise TypeError(f"{type(value).__name__} stands for no {kind}")


def _converted(value: Any, kind: str) -> Any:
    if kind == "any":
        kind = "mapping" if hasattr(value, "keys") else "sequence" if hasattr(value, "__len__") else "number"
    if kind == "text" and type(value).__str__ is object.__str__:
        raise TypeError("it has no text of its own")
    if kind == "number":
        return _number(value)
    return _CONVERTERS.get(kind, list)(value)


def _number(value: Any) -> Any:
    """Converts as exactly as the object allows."""
    if hasattr(value, "__index__"):
        return operator.index(value)
    if hasattr(value, "numerator") and hasattr(value, "denominator"):
        return Fraction(value.numerator, value.denominator)
    if not (hasattr(value, "__float__") or hasattr(value, "__complex__")):
        return int(value)
    number = complex(value)
    if number.imag:
        return number
    return int(value) if number.real.is_integer() and hasattr(value, "__int__") else number.real
