"""Plain values as JSON. No behaviour crosses from a program to its tests: not a class, not an `__eq__`."""

import json
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
_BUILDERS: dict[str, Callable[[Any], Any]] = _COLLECTIONS | {
    "dict": dict,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "Fraction": lambda parts: Fraction(*parts),
    "Decimal": lambda parts: Decimal(*parts),
    "object": lambda parts: Opaque(*parts),
}


class Opaque:
    """Stands for any other object. It has that object's truth value, and equals nothing."""

    def __init__(self, truth: object) -> None:
        self._truth = bool(truth)

    def __bool__(self) -> bool:
        return self._truth


def dumps(value: Any, strict: bool = False) -> bytes:
    """One line. `strict`: an object that is not plain raises TypeError."""

    def tagged(value: Any) -> Any:
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, dict):
            return {"dict": [[tagged(key), tagged(item)] for key, item in value.items()]}
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: [tagged(item) for item in value]}
        match value:
            case complex():
                return {"complex": [value.real, value.imag]}
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case Fraction():
                return {"Fraction": [value.numerator, value.denominator]}
            case Decimal():
                return {"Decimal": [str(value)]}
        if strict:
            raise TypeError(f"a {type(value).__name__} is not a plain value")
        try:
            return {"object": [bool(value)]}
        except ValueError:  # an array has no truth value
            return {"object": [False]}

    return json.dumps(tagged(value)).encode() + b"\n"


def loads(line: bytes) -> Any:
    def build(tagged: dict[str, Any]) -> Any:
        [(name, parts)] = tagged.items()
        return _BUILDERS[name](parts)

    return json.loads(line, object_hook=build)
