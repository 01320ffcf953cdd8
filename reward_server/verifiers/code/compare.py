"""Decides whether a result is right, for problems that give expected values or a checker in place of tests.

The worker compares a script's output itself. Functions' results are compared in the test process. A checker is code
from the data set, for problems with several right outputs, so it runs in the sandbox, apart from the program.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

from reward_server.sandbox.launcher import execute, new_module
from reward_server.signatures import signature
from reward_server.verifiers.code.guarded import GuardedProxy, to_plain
from reward_server.verifiers.code.records import Reporter, describe
from reward_server.verifiers.code.values import is_array

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_FLOAT = re.compile(r"[-+]?(?:\d*\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+)", re.ASCII)  # not "1.", nor "1e5" in a hash
_SEPARATOR = re.compile(r"([\s,()\[\]]+)")


def close(result: Any, expected: Any, tolerance: float) -> bool:
    """Return True if `result` equals `expected`, with floats at any depth within a relative or absolute `tolerance`.

    Where an integer is expected, the comparison is exact.
    """
    if isinstance(expected, float) and isinstance(result, GuardedProxy):
        result = to_plain(result, "float", "__eq__")
    if isinstance(expected, float) and isinstance(result, float | Real | Decimal) and not isinstance(result, bool):
        with contextlib.suppress(OverflowError):
            return math.isclose(result, expected, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(expected, list | tuple) and isinstance(result, type(expected)) and len(result) == len(expected):
        return all(close(ours, theirs, tolerance) for ours, theirs in zip(result, expected, strict=True))
    if isinstance(expected, dict) and isinstance(result, dict) and result.keys() == expected.keys():
        return all(close(result[key], value, tolerance) for key, value in expected.items())
    return bool(result == expected)


def same_json(result: Any, expected: Any, tolerance: float) -> bool:
    """Return True if a function's result matches an expected value that was stored as JSON, which has no tuples.

    Also accepts the value wrapped in a list, as APPS stores it, or as JSON text, as verl does.
    """
    accepted = [expected, expected[0]] if isinstance(expected, list) and len(expected) == 1 else [expected]
    if isinstance(expected, str):
        with contextlib.suppress(ValueError):
            accepted.append(json.loads(expected))
    values = [] if is_array(result) else [result]  # as it is, for keys that are not text
    with contextlib.suppress(TypeError):
        values.insert(0, json.loads(json.dumps(result, default=_as_json)))
    is_its_text = isinstance(expected, str) and str(result) == expected.strip()
    return is_its_text or any(close(value, wanted, tolerance) for value in values for wanted in accepted)


def _as_json(value: Any) -> Any:
    """Convert a value that `json.dumps` cannot write, such as a NumPy number or a proxy, or raise TypeError."""
    if isinstance(value, GuardedProxy):
        value = to_plain(value, "any", "__eq__")
        if isinstance(value, str | list | tuple | dict):
            return value
    if isinstance(value, Real | Decimal):
        number: Any = value  # `Real` does not declare `__int__`
        return int(number) if math.isfinite(number) and number == int(number) else float(number)
    if is_array(value) and hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def same_output(output: str, expected: str, tolerance: float) -> bool:
    """Return True if printed output matches the expected text, but for trailing whitespace and floats' `tolerance`."""
    output, expected = _trimmed(output), _trimmed(expected)
    if output == expected or not tolerance:
        return output == expected
    wanted = _SEPARATOR.split(expected)
    words = _SEPARATOR.split(output, maxsplit=len(wanted))
    return len(words) == len(wanted) and all(_same_word(*pair, tolerance) for pair in zip(words, wanted, strict=True))


def _same_word(word: str, wanted: str, tolerance: float) -> bool:
    """Return True if two words are equal, or `wanted` is a float and `word` a number within the `tolerance`."""
    if word == wanted or not (_FLOAT.fullmatch(wanted) and _NUMBER.fullmatch(word)):
        return word == wanted
    return math.isfinite(float(wanted)) and close(float(word), float(wanted), tolerance)


def _trimmed(output: str) -> str:
    """Strip trailing whitespace from each line and from the whole text."""
    return "\n".join(line.rstrip() for line in output.rstrip().split("\n"))


def load_checker(source: str) -> Callable[[Any, Any, Any], bool]:
    """Execute a checker's source, and return its `check(input, expected, output)`, wrapped to insist on a bool."""
    namespace = new_module("checker")
    execute(source, namespace)
    if not callable(check := namespace.get("check")):
        raise NameError("the checker does not define check(input, expected, output)")
    signature(check).bind("input", "expected", "output")

    def accepts(given: Any, expected: Any, output: Any) -> bool:
        verdict = check(given, expected, output)
        if verdict not in (True, False, None):  # a message, or a pair with one, would count as true
            raise TypeError(f"the checker returned {verdict!r:.60}, not a bool")
        return bool(verdict)

    return accepts


def try_checker(source: str, imports: str, given: str, expected: str | None, reporter: Reporter) -> None:
    """Call a checker with one case's expected output as the answer, and report "invalid" if it crashes.

    This is a sandbox job. The verdict is ignored, as are ValueError, LookupError and AssertionError from the call.
    `given` is the case's input, and `imports` is the source of the checker's import statements.
    """
    try:
        execute(imports, {})
        accepts = load_checker(source)
        try:
            accepts(given, expected, expected or "")
        except (ValueError, LookupError, AssertionError):
            return  # the expected text need not be an output
    except Exception as error:
        reporter.end("invalid", f"the checker fails: {describe(error)}")


def run_checker(source: str, given: str, expected: str | None, output: str, reporter: Reporter) -> None:
    """Report "passed" if the checker accepts a script's output. If it raises, the output is wrong. A sandbox job."""
    if load_checker(source)(given, expected, output):
        reporter.end("passed")
