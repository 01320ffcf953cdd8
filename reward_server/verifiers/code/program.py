"""The program's process: loads the response's code, then serves the tests' calls to it.

This is where untrusted code runs. The process is sent only a `ProgramSpec`, never the tests or the expected values.
"""

import contextlib
import os
import pickle
import select
import sys
import traceback
from collections import namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from os import fstat, pread
from types import CoroutineType, FunctionType
from typing import Any, NoReturn

from reward_server.sandbox.launcher import CHANNEL_IN, OUT_OF_MEMORY, execute, new_module
from reward_server.verifiers.code.connection import COPIED, Connection
from reward_server.verifiers.code.environment import as_function, mirrored_environment
from reward_server.verifiers.code.proxies import OPERATIONS, TestsProxy, full_name
from reward_server.verifiers.code.values import Parts, decompose_sympy, sympy_to_python


@dataclass(frozen=True)
class ProgramSpec:
    """All that the program's process is told about a problem. It must hold no test and no expected value."""

    prelude: str  # the problem's own imports and helpers, which run before the response's code
    targets: list[str]  # the names that the response must define, and the only ones that the tests take from it
    records: list[str]  # the problem's own classes, such as ListNode, whose instances are copied
    attributes: frozenset[str] = frozenset()  # the names that the tests look up on any object
    keeps_numpy_scalars: bool = False  # else they are sent as Python's numbers
    keeps_sympy: bool = False  # else SymPy's numbers are sent as Python's, and its expressions as proxies
    relays_output: bool = False  # the tests see what the program prints


def load(program_spec: ProgramSpec, source: str, namespace: dict[str, Any]) -> None:
    """Execute the problem's prelude and then the response's `source` in `namespace`.

    The prelude's own definitions of the targets are removed in between, so that a solution in the prompt earns nothing.
    """
    with contextlib.suppress(Exception):
        execute(program_spec.prelude, namespace)
    # A class that the prompt gives beside the function to write, such as a tree's node, need not be repeated.
    functions = [name for name in program_spec.targets if not isinstance(namespace.get(name), type)]
    for name in (*(functions or program_spec.targets), "Solution"):
        namespace.pop(name, None)
    execute(source, namespace)


def look_up(namespace: dict[str, Any], name: str) -> Any:
    """Return the program's object called `name`, preferring a method of its `Solution` class.

    Raises NameError if the program defines no such name.
    """
    if hasattr(namespace.get("Solution"), name):
        return getattr(namespace["Solution"](), name)
    if name not in namespace:
        raise NameError(f"the program does not define {name}")
    return namespace[name]


def serve_calls(program_spec: ProgramSpec, source: str) -> None:
    """Load the program and serve the test process's requests until it ends. This is a sandbox job."""
    # A failure before the tests' first request counts as bad data, so the program must not run until then.
    select.select([CHANNEL_IN], [], [])
    namespace = new_module("program")  # not __main__, so that code under `if __name__ == ...` does not run
    try:
        load(program_spec, source, namespace)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    _ConnectionToTests(program_spec, namespace).serve_until_reply()


class _ConnectionToTests(Connection):
    """The program's end of the connection. It performs any request, as the tests are trusted."""

    proxy_class = TestsProxy

    def __init__(self, program_spec: ProgramSpec, namespace: dict[str, Any]) -> None:
        super().__init__(1, {"pickle": pickle.loads})  # the tests are trusted, so in this direction pickle will do
        self._spec, self._namespace = program_spec, namespace
        self._classes: dict[str, type] = {}
        self._streams = {1: sys.__stdout__, 2: sys.__stderr__} if program_spec.relays_output else {}
        self._relayed = dict.fromkeys(self._streams, 0)
        self._side_effects()  # drops what the program printed as it loaded

    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], side_effects: Any) -> Any:
        if operation == "fetch":
            return args[0]
        if operation == "mro_names":
            return _mro_names(args[0])
        with mirrored_environment(*side_effects):
            if operation == "await":
                return _event_loop().run(*args)
            return OPERATIONS[operation](*args, **kwargs)

    def _side_effects(self) -> tuple[str, ...]:
        """Return the program's (stdout, stderr) since the last call, or () if the tests do not capture them."""
        printed = []
        for fd, stream in self._streams.items():
            with contextlib.suppress(ValueError):  # the program has closed it
                stream.flush()  # type: ignore[union-attr]
            start, end = self._relayed[fd], fstat(fd).st_size
            self._relayed[fd] = end
            printed.append(pread(fd, end - start, start).decode(errors="replace"))
        return tuple(printed)

    def _abort(self, error: BaseException) -> NoReturn:
        os.write(2, "".join(traceback.format_exception_only(error)).encode(errors="replace"))
        os._exit(OUT_OF_MEMORY if isinstance(error, MemoryError) else 1)

    def _exported_object(self, key: int | str) -> Any:
        return look_up(self._namespace, key) if isinstance(key, str) else super()._exported_object(key)

    def _substitute(self, value: Any) -> Any:
        """Return what to send to the tests in place of `value`: itself, a plain copy, or a reference to it.

        NumPy's and SymPy's numbers become Python's, unless the tests need more of them. A library's enum member goes by
        name. A coroutine, or an object that needs a proxy, stays in this process and goes by reference.
        """
        kind = type(value)
        if kind in COPIED or isinstance(value, BaseException):
            return value
        library = str(kind.__module__).partition(".")[0]
        if library == "numpy":
            is_scalar = kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0
            return self._simplest(value, value.item()) if is_scalar and not self._spec.keeps_numpy_scalars else value
        if library == "sympy" and self._spec.keeps_sympy:
            return decompose_sympy(value) or value
        if library == "sympy":
            return self._simplest(value, sympy_to_python(value))
        if kind is CoroutineType:
            return Parts("coroutine", (self._reference(value),))
        if isinstance(value, Enum) and library != "program" and not self._is_record(kind):
            is_plain = isinstance(value, int | str) and not self._needs_proxy(value)
            otherwise = value.value if is_plain else self._reference(value)
            return Parts("constant", (kind.__module__, kind.__name__, value.name, otherwise))
        if library != "pandas" and not self._is_record(kind) and self._needs_proxy(value):
            return self._reference(value)
        return super()._substitute(value)

    def _simplest(self, number: Any, plain: Any) -> Any:
        """Return `plain`, the Python equal of a library's `number`, or `number` if the tests use what `plain` lacks."""
        kind: type = type(number)
        is_enough = all(hasattr(plain, name) for name in _attributes_among(self._spec.attributes, kind))
        return plain if is_enough else number

    def _needs_proxy(self, value: Any) -> bool:
        """Return True if the value must be sent as a proxy, though it may subclass a copied type such as `list`.

        That is so if the tests name its class, or use an attribute that a copy as the base type would lose.
        """
        kind: type = type(value)
        if any(base.__module__ == "program" and base.__name__ in self._spec.targets for base in kind.__mro__):
            return True
        if (added := _added_by_subclass(kind)) is None:
            return False
        return not self._spec.attributes.isdisjoint((*added, *getattr(value, "__dict__", ())))

    def _reference(self, value: Any) -> Parts:
        """Return the message from which the tests build a proxy for one of the program's objects.

        It holds the object's key, the names of its classes, whether it has `__eq__`, and its hash.
        """
        kind, name = type(value), value.__name__ if isinstance(value, type | FunctionType) else ""
        is_target = name in self._spec.targets and self._namespace.get(name) is value
        has_eq, own_hash = kind.__eq__ is not object.__eq__, None
        if has_eq:
            with contextlib.suppress(Exception):
                own_hash = hash(value)  # sent along, as a set needs it while it is being unpacked
        return Parts("proxy", (name if is_target else self._export(value), _mro_names(kind), has_eq, own_hash))

    def _is_record(self, kind: type) -> bool:
        return kind.__name__ in self._spec.records or kind in self._classes.values()

    def _describe_class(self, kind: type) -> tuple[Any, ...]:
        return (kind.__name__,)

    def _find_class(self, name: str, *methods: Any) -> type:
        """Return the program's class of this name, or else create one whose `methods` call the tests' class."""
        if name not in self._classes:
            found = self._namespace.get(name)
            if not isinstance(found, type) or (found.__module__ != "program" or name in self._spec.targets):
                members: dict[str, Any] = {key: as_function(method) for key, method in methods}
                found = type(name, (), members | {"__hash__": object.__hash__})
            self._classes[name] = found
        return self._classes[name]


@cache
def _event_loop() -> Any:
    """Return the one `asyncio.Runner` that serves all the tests, as an async generator ends with its loop."""
    return import_module("asyncio").Runner()


def _mro_names(kind: type) -> tuple[str, ...]:
    """Return the full names of a class and all its bases."""
    return tuple(map(full_name, kind.__mro__))


@cache
def _attributes_among(names: frozenset[str], kind: type) -> frozenset[str]:
    """Return those of `names` that are attributes of the class `kind`."""
    return names.intersection(dir(kind))


@cache
def _added_by_subclass(kind: type) -> set[str] | None:
    """Return the names that a subclass of a copied type, such as `list`, adds or overrides. None for other classes."""
    base = next((each for each in kind.__mro__ if each in COPIED), None)
    if base is None:
        return None
    added = {name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each)}
    if base is tuple and hasattr(kind, "_fields"):
        added -= {*kind._fields, *vars(namedtuple("Any", ""))} - {"__repr__"}
    return added
