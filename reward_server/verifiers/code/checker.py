"""A problem's own judge of outputs, for when several are right. It runs in the sandbox, apart from the program."""

from collections.abc import Callable
from typing import Any

from reward_server.sandbox.script import execute, new_module
from reward_server.signatures import signature
from reward_server.verifiers.code.reports import Reporter, describe


def load_checker(source: str) -> Callable[[Any, Any, Any], bool]:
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


def try_checker(source: str, needs: str, given: str, expected: str | None, reporter: Reporter) -> None:
    """A job that looks for a fault of the checker's own, before any output could be the cause."""
    try:
        execute(needs, {})
        accepts = load_checker(source)
        try:
            accepts(given, expected, expected or "")
        except (ValueError, LookupError, AssertionError):
            return  # the expected text need not be an output
    except Exception as error:
        reporter.end("invalid", f"the checker fails: {describe(error)}")


def run_checker(source: str, given: str, expected: str | None, output: str, reporter: Reporter) -> None:
    """A job. An output that makes the checker raise is wrong."""
    if load_checker(source)(given, expected, output):
        reporter.end("passed")
