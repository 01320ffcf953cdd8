"""A sandbox job: run a problem's tests, with stand-ins that pass each call on to the program's process."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from reward_server.sandbox.script import execute, new_module
from reward_server.verifiers.code.caller import Caller
from reward_server.verifiers.code.checker import load_checker
from reward_server.verifiers.code.compare import close, same_json
from reward_server.verifiers.code.expectations import BEFORE, snapshot
from reward_server.verifiers.code.introspection import inspected, is_instance
from reward_server.verifiers.code.program import load, look_up
from reward_server.verifiers.code.reports import Reporter, describe
from reward_server.verifiers.code.suite import (
    CASE,
    CHECKER,
    CLOSE,
    INSPECT,
    SAME_JSON,
    SOLUTION,
    TESTS,
    FunctionProblem,
)


def examine(problem: FunctionProblem, reporter: Reporter, tolerance: float, source: str | None = None) -> None:
    """Given its `source`, the program runs in this process too."""
    try:
        namespace = _prepare(problem, reporter, tolerance)
        caller = None
        if source is None:
            caller = _connect(problem, reporter, namespace)
        else:
            _take_in(problem, reporter, namespace, source)
        execute(problem.setup, namespace)
        execute(problem.tests, namespace)
        if problem.is_test_file:
            from reward_server.verifiers.code.collector import run_tests  # only some launchers hold pytest

            run_tests(sys.modules[TESTS], problem.brief.targets, reporter)
        if caller:
            caller.claims.check()
    except BaseException as error:
        reporter.end("failed" if reporter.program_ran else "invalid", describe(error))
    if not reporter.program_ran:
        reporter.end("invalid", "the tests never call the program")
    reporter.end("finished")


def rehearse(problem: FunctionProblem, reporter: Reporter) -> None:
    """A job that finds what the tests lack, for when their own process cannot be believed."""
    try:
        _prepare(problem, reporter, 0)
    except Exception as error:
        reporter.end("invalid", describe(error))


def _prepare(problem: FunctionProblem, reporter: Reporter, tolerance: float) -> dict[str, Any]:
    sys.path.remove(os.environ["HOME"])  # the program may write there
    execute(problem.needs, {})
    namespace = new_module(TESTS)
    execute(problem.helpers, namespace)
    namespace[CASE], namespace[BEFORE], namespace[INSPECT] = reporter.case, snapshot, inspected
    namespace[CLOSE] = partial(close, tolerance=tolerance)
    namespace[SAME_JSON] = partial(same_json, tolerance=tolerance)
    if problem.checker:
        namespace[CHECKER] = load_checker(problem.checker)
    return namespace


def _connect(problem: FunctionProblem, reporter: Reporter, namespace: dict[str, Any]) -> Caller:
    caller = Caller(reporter, problem)

    def target(name: str) -> Any:
        if name not in problem.brief.targets:
            raise AttributeError(name)
        return caller.target(name, is_called=name not in problem.fetched)

    module = sys.modules[SOLUTION] = ModuleType(SOLUTION)
    vars(module).update(__getattr__=target, __all__=[])
    namespace["isinstance"] = is_instance
    if "unittest" in sys.modules:
        vars(sys.modules["unittest.case"])["isinstance"] = is_instance
    namespace["Solution"] = partial(_Solution, partial(caller.target, is_called=True))
    namespace |= {name: target(name) for name in problem.unimported}
    return caller


def _take_in(problem: FunctionProblem, reporter: Reporter, namespace: dict[str, Any], source: str) -> None:
    """One module is the program and the tests, under each name by which they may patch it."""
    reporter.program_ran = True
    sys.modules[SOLUTION] = sys.modules["__main__"] = sys.modules[TESTS]
    load(problem.brief, source, namespace)
    namespace |= {name: look_up(namespace, name) for name in problem.unimported}
    namespace.setdefault("Solution", partial(_Solution, namespace.__getitem__))


class _Solution:
    """Its methods are the program's, whether it wrote them in a class of this name or as functions."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._find(name)
