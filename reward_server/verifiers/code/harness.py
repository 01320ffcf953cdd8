"""The test process: runs a problem's tests, with proxies that forward each call to the program's process.

This process holds the tests and the expected values, so it runs none of the response's code. The one exception is the
verifier's option `allow_same_process`.
"""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import EnumType
from functools import partial
from inspect import isroutine
from io import IOBase
from itertools import chain
from pickle import dumps
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from reward_server.sandbox.launcher import execute, new_module
from reward_server.verifiers.code.audit import ComparisonAudit
from reward_server.verifiers.code.compare import close, load_checker, same_json
from reward_server.verifiers.code.connection import Connection
from reward_server.verifiers.code.environment import EnvironmentTracker
from reward_server.verifiers.code.guarded import GuardedProxy, inspected, is_instance
from reward_server.verifiers.code.program import load, look_up
from reward_server.verifiers.code.proxies import DESCRIPTIONS, OPERATIONS, PROTOCOLS, Proxy
from reward_server.verifiers.code.records import (
    BEFORE,
    CASE,
    CHECKER,
    CLOSE,
    INSPECT,
    PROGRAM_ENDED,
    SAME_JSON,
    SOLUTION,
    TESTS,
    FunctionProblem,
    Reporter,
    describe,
)
from reward_server.verifiers.code.values import Parts, build_sympy

# How many recently read attributes, and recent calls' arguments, are kept in step between the two processes.
_RECENT = 16
_MAX_SYNCED_ITEMS = 64  # in one call's arguments, as every later request encodes them again
_UNSHARED_METHODS = ("__init__", "__new__", "__hash__", "__getattr__", "__getattribute__", "__setattr__", "__del__")


def run_tests(problem: FunctionProblem, reporter: Reporter, tolerance: float, source: str | None = None) -> None:
    """Run a problem's tests, report their results through `reporter`, and exit the process. This is a sandbox job.

    The program is normally reached through the job's pipes. If its `source` is given, it runs in this process instead.
    `tolerance` is the relative and absolute error allowed where the harness compares floats.
    """
    try:
        namespace = _prepare(problem, reporter, tolerance)
        connection = None
        if source is None:
            connection = _connect(problem, reporter, namespace)
        else:
            _load_in_this_process(problem, reporter, namespace, source)
        execute(problem.setup, namespace)
        execute(problem.tests, namespace)
        if problem.is_test_file:
            from reward_server.verifiers.code.pytest_plugin import run_with_pytest  # pytest is slow to import

            run_with_pytest(sys.modules[TESTS], problem.program_spec.targets, reporter)
        if connection:
            connection.audit.check()
    except BaseException as error:
        reporter.end("failed" if reporter.program_ran else "invalid", describe(error))
    if not reporter.program_ran:
        reporter.end("invalid", "the tests never call the program")
    reporter.end("finished")


def check_test_setup(problem: FunctionProblem, reporter: Reporter) -> None:
    """Run only the tests' imports and helpers, and report bad data if they fail. This is a sandbox job.

    It precedes tests that share a process with the program, as the program could fake that report there.
    """
    try:
        _prepare(problem, reporter, 0)
    except Exception as error:
        reporter.end("invalid", describe(error))


def _prepare(problem: FunctionProblem, reporter: Reporter, tolerance: float) -> dict[str, Any]:
    """Create the tests' module with the problem's helpers and the harness's functions, and return its namespace.

    First take HOME off `sys.path`, and try the tests' imports, so that a missing library counts as bad data.
    """
    sys.path.remove(os.environ["HOME"])  # the program may write there
    execute(problem.imports, {})
    namespace = new_module(TESTS)
    execute(problem.helpers, namespace)
    namespace[CASE], namespace[BEFORE], namespace[INSPECT] = reporter.case, _snapshot, inspected
    namespace[CLOSE] = partial(close, tolerance=tolerance)
    namespace[SAME_JSON] = partial(same_json, tolerance=tolerance)
    if problem.checker:
        namespace[CHECKER] = load_checker(problem.checker)
    return namespace


def _connect(problem: FunctionProblem, reporter: Reporter, namespace: dict[str, Any]) -> "_ConnectionToProgram":
    """Connect to the program's process, and give the tests its targets, in `namespace` and as the module `solution`."""
    connection = _ConnectionToProgram(reporter, problem)

    def target(name: str) -> Any:
        if name not in problem.program_spec.targets:
            raise AttributeError(name)
        return connection.target(name, is_called=name not in problem.fetched)

    module = sys.modules[SOLUTION] = ModuleType(SOLUTION)
    vars(module).update(__getattr__=target, __all__=[])
    namespace["isinstance"] = is_instance
    if "unittest" in sys.modules:
        vars(sys.modules["unittest.case"])["isinstance"] = is_instance
    namespace["Solution"] = partial(_Solution, partial(connection.target, is_called=True))
    namespace |= {name: target(name) for name in problem.unimported}
    return connection


def _load_in_this_process(problem: FunctionProblem, reporter: Reporter, namespace: dict[str, Any], source: str) -> None:
    """Load the program into the tests' own module, and register that under each name by which they may patch it."""
    reporter.program_ran = True
    sys.modules[SOLUTION] = sys.modules["__main__"] = sys.modules[TESTS]
    load(problem.program_spec, source, namespace)
    namespace |= {name: look_up(namespace, name) for name in problem.unimported}
    namespace.setdefault("Solution", partial(_Solution, namespace.__getitem__))


def _snapshot(value: Any) -> Any:
    """Return a deep copy of nested lists, tuples, sets and dictionaries. Other objects in them are not copied."""
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple, set) else value


class _Solution:
    """The tests' `Solution()`. Its methods are the program's, whether written in such a class or as plain functions."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._find(name)


class _ConnectionToProgram(Connection):
    """The test process's end of the connection. It distrusts what the program sends, and limits what it may request."""

    proxy_class = GuardedProxy

    def __init__(self, reporter: Reporter, problem: FunctionProblem) -> None:
        super().__init__(0, {"coroutine": self._awaited, "sympy": build_sympy, "constant": _library_enum_member})
        self._reporter, self._records = reporter, problem.program_spec.records
        self._environment = EnvironmentTracker(problem.patched)
        self._expects_exit, self._is_test_file = "SystemExit" in problem.tests, problem.is_test_file
        self._asks_for_function = problem.asks_for_function
        self._classes: dict[str, type] = {}
        self.audit = ComparisonAudit(reporter, self._proxies)
        # The numbers of tracked objects that either side may change at any time, by how they came to be shared.
        self._imported: set[int] = set()  # as in `from solution import registry`
        self._fetched: deque[set[int]] = deque(maxlen=_RECENT)  # as in `node.children.append(child)`
        self._kept: deque[set[int]] = deque(maxlen=_RECENT)  # as in `Logger(lines)`
        self._is_packing_request = False
        self._uncopyable: set[int] = set()  # the ids of arguments that could not be copied

    def target(self, name: str, is_called: bool) -> Any:
        """Return the program's object called `name`.

        With `is_called`, which says that the tests only call it, the result is a proxy and nothing is requested yet, so
        the program does not start. Otherwise the object is fetched now, as a copy or a proxy.
        """
        value = self._proxy_for(name) if is_called else self.request("fetch", self._proxy_for(name))
        if isinstance(value, GuardedProxy) and name[0].isupper():
            # Lists of asserts, such as MBPP's, also give functions capital letters.
            is_function = not self._is_test_file and ("_" in name or self._asks_for_function)
            vars(value).update(_is_class_=True, _may_see_expected_=not is_function)
        return value

    def request(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        self._is_packing_request = True
        return super().request(operation, *args, **kwargs)

    def _proxy_for(self, key: int | str, *description: Any) -> Proxy:
        """Return the proxy for the program's object `key`, updated with the `description` that the program sent."""
        proxy = super()._proxy_for(key)
        vars(proxy)["_audit_"] = self.audit
        if description:
            mro_names, has_eq, own_hash = description
            vars(proxy).update(_mro_names_=tuple(map(str, mro_names)), _has_eq_=has_eq is True, _hash_=own_hash)
            if not proxy._is_class_:  # the program returned it, perhaps in place of a number
                vars(proxy)["_may_see_expected_"] = False
        return proxy

    def _watched(self) -> Iterable[int]:
        return chain(self._imported, *self._fetched, *self._kept)

    def _watch(self, operation: str, args: tuple[Any, ...], result: Any, reached: list[int]) -> None:
        """Keep in step the mutable objects that the tests have imported, read as attributes, or passed to an object."""
        if operation not in ("fetch", "getattr", "call") or not (new := set(reached).difference(self._watched())):
            return
        if operation == "fetch":
            self._imported |= new
        elif operation == "getattr":
            self._fetched.append(new)
        elif isinstance(result, GuardedProxy) or isinstance(args[0]._key_, int):  # a constructor or a method
            objects = [self._objects[number][0] for number in new]
            items = len(objects) + sum(len(each) for each in objects if isinstance(each, list | dict | set))
            if items <= _MAX_SYNCED_ITEMS:
                self._kept.append(new)

    def _send(self, line: bytes) -> None:
        self._reporter.program_ran, self._is_packing_request = True, False
        super()._send(line)

    def _side_effects(self) -> Any:
        return self._environment.updates()

    def _apply_side_effects(self, side_effects: Any) -> None:
        """Print here what the program has printed, so that the tests can capture it."""
        for stream, text in zip((sys.stdout, sys.stderr), side_effects, strict=False):
            if text:
                stream.write(text)

    def _may_raise(self, error: Any, operation: str) -> bool:
        if isinstance(error, SystemExit) and not self._expects_exit:
            self._reporter.end("failed", "the program exited in the middle of a test")
        return isinstance(error, SystemExit) or super()._may_raise(error, operation)

    def _abort(self, error: BaseException) -> NoReturn:
        self._reporter.end("failed", PROGRAM_ENDED)

    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], side_effects: Any) -> Any:
        """Perform one of the program's requests on an object that the tests passed to it, if the request is allowed.

        Attributes are refused, except a mock's and a file's, as the tests could be read from a function's attributes.
        """
        self._apply_side_effects(side_effects)
        subject = args[0]
        if id(subject) not in self._exported_keys:
            raise TypeError("the tests have not passed this object")
        if operation in PROTOCOLS:
            return PROTOCOLS[operation](*args, **kwargs)
        if operation in ("getattr", "setattr") and type(name := args[1]) is str:
            is_open = _is_mock(subject) and not _is_mock_internal(name)
            is_read = isinstance(subject, IOBase) and operation == "getattr"
            is_description = operation == "getattr" and name in DESCRIPTIONS
            if ((is_open or is_read) and not name.startswith("_")) or is_description:
                return OPERATIONS[operation](*args)
        if id(subject) in self._uncopyable:
            self._refuse(subject)
        raise AttributeError(f"the tests' object does not offer {args[1:2]}")

    def _substitute(self, value: Any) -> Any:
        return super()._reference(value) if _is_mock(value) else super()._substitute(value)

    def _reference(self, value: Any) -> Parts:
        """Return a pickle of a library's object, or else a reference to an object that stays here.

        Ends the tests as inseparable if the object can be neither copied nor used through a proxy.
        """
        is_ours = getattr(value, "__module__", None) == TESTS or hasattr(value, "__self__")
        if not (is_ours or isinstance(value, IOBase | Iterator)):
            with contextlib.suppress(Exception):  # pickle fails in many ways
                if TESTS.encode() not in (pickled := dumps(value)):
                    return self._seal(value, Parts("pickle", (pickled,)))
        is_usable = isroutine(value) or _is_mock(value) or isinstance(value, type | partial | IOBase | Iterator)
        if not (is_usable or self._reporter.program_ran):
            self._refuse(value)
        if not is_usable and self._is_packing_request:
            self._uncopyable.add(id(value))
        return super()._reference(value)

    def _refuse(self, argument: Any) -> NoReturn:
        """Report that the tests are "inseparable", as `argument` cannot reach another process, and exit."""
        self._reporter.end("inseparable", f"pass a {type(argument).__name__} to the program")

    def _is_record(self, kind: type) -> bool:
        return kind.__module__ == TESTS

    def _describe_class(self, kind: type) -> tuple[Any, ...]:
        """Return the class's name, followed on first use by a (name, function) pair for each method to share."""
        is_new = kind.__name__ not in self._classes
        self._classes[kind.__name__] = kind
        bases = [base for base in reversed(kind.__mro__) if is_new and base.__module__ == TESTS]
        members = {
            name: member for base in bases for name, member in vars(base).items() if name not in _UNSHARED_METHODS
        }
        return kind.__name__, *((name, member) for name, member in members.items() if type(member) is FunctionType)

    def _find_class(self, name: str, *description: Any) -> type:
        if name not in self._classes:
            if name not in self._records:
                raise TypeError(f"the tests have no class {name}")
            found = vars(sys.modules[TESTS]).get(name)
            self._classes[name] = found if isinstance(found, type) else type(name, (), {"__module__": TESTS})
        return self._classes[name]

    async def _awaited(self, coroutine: GuardedProxy) -> Any:
        """Have the program's event loop run one of its coroutines, and return the result."""
        return self.request("await", coroutine)


def _library_enum_member(module: str, kind: str, name: str, otherwise: Any) -> Any:
    """Return the enum member `module.kind.name` if that module is loaded here and has it, or else `otherwise`."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(kind)
    return found.__members__.get(name, otherwise) if isinstance(found, EnumType) else otherwise


def _is_mock(value: Any) -> bool:
    return "unittest.mock" in sys.modules and issubclass(type(value), sys.modules["unittest.mock"].NonCallableMock)


def _is_mock_internal(name: str) -> bool:
    """Return True if `name` is one of a mock's own attributes, such as `return_value`, hidden from the program."""
    return name == "method_calls" or hasattr(sys.modules["unittest.mock"].NonCallableMock, name)
