"""Whether a result is the expected one, where the data gives values and no tests. Integers are compared exactly."""

import contextlib
import json
import math
import re
from decimal import Decimal
from numbers import Real
from typing import Any

from reward_server.verifiers.code import arrays
from reward_server.verifiers.code.guarded import Guarded, view

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_FLOAT = re.compile(r"[-+]?(?:\d*\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+)", re.ASCII)  # not "1.", nor "1e5" in a hash
_SEPARATOR = re.compile(r"([\s,()\[\]]+)")


def close(result: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(expected, float) and isinstance(result, Guarded):
        result = view(result, "float", "__eq__")
    if isinstance(expected, float) and isinstance(result, float | Real | Decimal) and not isinstance(result, bool):
        with contextlib.suppress(OverflowError):
            return math.isclose(result, expected, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(expected, list | tuple) and isinstance(result, type(expected)) and len(result) == len(expected):
        return all(close(ours, theirs, tolerance) for ours, theirs in zip(result, expected, strict=True))
    if isinstance(expected, dict) and isinstance(result, dict) and result.keys() == expected.keys():
        return all(close(result[key], value, tolerance) for key, value in expected.items())
    return bool(result == expected)


def same_json(result: Any, expected: Any, tolerance: float) -> bool:
    """As JSON, which has no tuples. APPS wraps each expected value in a list; verl gives it as JSON text."""
    accepted = [expected, expected[0]] if isinstance(expected, list) and len(expected) == 1 else [expected]
    if isinstance(expected, str):
        with contextlib.suppress(ValueError):
            accepted.append(json.loads(expected))
    values = [] if arrays.is_array(result) else [result]  # as it is, for keys that are not text
    with contextlib.suppress(TypeError):
        values.insert(0, json.loads(json.dumps(result, default=_as_json)))
    is_its_text = isinstance(expected, str) and str(result) == expected.strip()
    return is_its_text or any(close(value, wanted, tolerance) for value in values for wanted in accepted)


def _as_json(value: Any) -> Any:
    """Converts another library's number or array, or an object that stands for a plain value."""
    if isinstance(value, Guarded):
        value = view(value, "any", "__eq__")
        if isinstance(value, str | list | tuple | dict):
            return value
    if isinstance(value, Real | Decimal):
        number: Any = value  # `Real` does not declare `__int__`
        return int(number) if math.isfinite(number) and number == int(number) else float(number)
    if arrays.is_array(value) and hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def same_output(output: str, expected: str, tolerance: float) -> bool:
    output, expected = _trimmed(output), _trimmed(expected)
    if output == expected or not tolerance:
        return output == expected
    wanted = _SEPARATOR.split(expected)
    words = _SEPARATOR.split(output, maxsplit=len(wanted))
    return len(words) == len(wanted) and all(_same_word(*pair, tolerance) for pair in zip(words, wanted, strict=True))


def _same_word(word: str, wanted: str, tolerance: float) -> bool:
    if word == wanted or not (_FLOAT.fullmatch(wanted) and _NUMBER.fullmatch(word)):
        return word == wanted
    return math.isfinite(float(wanted)) and close(float(word), float(wanted), tolerance)


def _trimmed(output: str) -> str:
    return "\n".join(line.rstrip() for line in output.rstrip().split("\n"))
