"""A sandbox job: run a problem's tests, with stand-ins that pass each call on to the program's process.

It reports on standard output, one JSON list a line: `passed`, `failed`, `finished` or `invalid`, and a detail.
"""

import builtins
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from reward_server.sandbox.launcher import CHANNEL_IN, CHANNEL_OUT
from reward_server.sandbox.script import execute, new_module
from reward_server.verifiers.code import plain

CASE = "__case__"
SAME_JSON = "__same_json__"
PROGRAM_ENDED = "the program ended before its tests did"


def examine(helpers: str, setup: str, tests: str, targets: list[str], stop_at_failure: bool) -> None:
    sys.stdout = sys.stderr  # the tests' own prints are not reports
    program = _Program()
    namespace = new_module("tests") | {CASE: partial(_case, program, stop_at_failure), SAME_JSON: _same_json}
    try:
        execute(helpers, namespace)
        namespace |= {name: program.function(name) for name in targets} | {"Solution": lambda: _Solution(program)}
        execute(setup, namespace)
        execute(tests, namespace)
    except Exception as error:
        _end("failed" if program.was_called else "invalid", _describe(error))
    if not program.was_called:
        _end("invalid", "the tests never call the program")
    _end("finished")


class _Program:
    def __init__(self) -> None:
        self._calls, self._replies = os.fdopen(CHANNEL_OUT, "wb"), os.fdopen(CHANNEL_IN, "rb")
        self.was_called = False

    def function(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(name, args, kwargs)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = plain.dumps((name, args, kwargs), strict=True)
        except TypeError as error:
            _end("failed" if self.was_called else "invalid", f"the tests cannot pass their argument: {error}")
        self.was_called = True
        try:
            self._calls.write(call)
            self._calls.flush()
            outcome, result, extra = plain.loads(self._replies.readline())
            if outcome == "returned":
                _copy_changes(args, extra)
                return result
            error_kind = getattr(builtins, result)
            # StopIteration would end a test's loop early and in silence.
            usable = issubclass(error_kind, Exception) and not issubclass(error_kind, StopIteration | UnicodeError)
            raised = (error_kind if usable else RuntimeError)(str(extra))
        except Exception:  # not raised, or a test that expects an exception would pass
            _end("failed", PROGRAM_ENDED)
        raise raised


class _Solution:
    def __init__(self, program: _Program) -> None:
        self._program = program

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._program.function(name)


def _copy_changes(args: tuple[Any, ...], changed: tuple[Any, ...]) -> None:
    for ours, theirs in zip(args, changed, strict=False):
        if isinstance(ours, list):
            ours[:] = theirs
        elif isinstance(ours, dict | set):
            ours.clear()
            ours.update(theirs)


@contextlib.contextmanager
def _case(program: _Program, stop_at_failure: bool, label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        detail = f"failed: {label}" if isinstance(error, AssertionError) else f"{_describe(error)} in {label}"
        if not program.was_called:  # so nothing that the response does can lead here
            _end("invalid", f"before any call to the program, {detail}")
        (_end if stop_at_failure else _report)("failed", detail)
    else:
        _report("passed")


def _same_json(result: Any, expected: Any) -> bool:
    """As JSON, which has no tuples. APPS wraps each expected value in a list; verl gives it as JSON text."""
    accepted = [expected, expected[0]] if isinstance(expected, list) and len(expected) == 1 else [expected]
    if isinstance(expected, str):
        with contextlib.suppress(ValueError):
            accepted.append(json.loads(expected))
    return json.loads(json.dumps(result)) in accepted or (isinstance(expected, str) and str(result) == expected.strip())


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _report(event: str, detail: str = "") -> None:
    os.write(1, json.dumps([event, detail[:300]]).encode() + b"\n")


def _end(event: str, detail: str = "") -> NoReturn:
    _report(event, detail)
    os._exit(0)
