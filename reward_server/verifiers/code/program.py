"""A sandbox job: load the response's program, then answer what the tests ask of it. It never sees the tests."""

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

from reward_server.sandbox.launcher import CHANNEL_IN
from reward_server.sandbox.script import OUT_OF_MEMORY, execute, new_module
from reward_server.verifiers.code import symbolic
from reward_server.verifiers.code.copies import COPIED
from reward_server.verifiers.code.link import Link
from reward_server.verifiers.code.plain import Parts
from reward_server.verifiers.code.remote import OPERATIONS, Borrowed, full_name
from reward_server.verifiers.code.surroundings import arranged, as_function


@dataclass(frozen=True)
class Brief:
    """All that the program's process is told of a problem."""

    prelude: str  # the problem's own code: its imports and helpers serve the program, its stubs do not
    targets: list[str]  # the only names that come from the response
    records: list[str]  # the problem's own classes, such as a list's nodes
    attributes: frozenset[str] = frozenset()  # the names that the tests look up on any object
    keeps_numpy_scalars: bool = False
    keeps_sympy: bool = False
    relays_output: bool = False


def load(brief: Brief, source: str, namespace: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):
        execute(brief.prelude, namespace)
    # A class that the prompt gives beside the function to write, such as a tree's node, need not be repeated.
    functions = [name for name in brief.targets if not isinstance(namespace.get(name), type)]
    for name in (*(functions or brief.targets), "Solution"):
        namespace.pop(name, None)
    execute(source, namespace)


def look_up(namespace: dict[str, Any], name: str) -> Any:
    if hasattr(namespace.get("Solution"), name):
        return getattr(namespace["Solution"](), name)
    if name not in namespace:
        raise NameError(f"the program does not define {name}")
    return namespace[name]


def serve_calls(brief: Brief, source: str) -> None:
    # Until the tests first ask, whatever goes wrong is the data's fault. So until then the program does not run.
    select.select([CHANNEL_IN], [], [])
    namespace = new_module("program")  # not __main__, so that a demonstration under that guard stays out of it
    try:
        load(brief, source, namespace)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    _Tests(brief, namespace).answer_questions()


class _Tests(Link):
    stand_in = Borrowed

    def __init__(self, brief: Brief, namespace: dict[str, Any]) -> None:
        super().__init__(1, {"pickle": pickle.loads})  # the tests are trusted, so in this direction pickle will do
        self._brief, self._namespace = brief, namespace
        self._classes: dict[str, type] = {}
        self._streams = {1: sys.__stdout__, 2: sys.__stderr__} if brief.relays_output else {}
        self._relayed = dict.fromkeys(self._streams, 0)
        self._note()  # drops what the program printed as it loaded

    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], note: Any) -> Any:
        if operation == "fetch":
            return args[0]
        if operation == "lineage":
            return _lineage(args[0])
        with arranged(*note):
            if operation == "await":
                return _event_loop().run(*args)
            return OPERATIONS[operation](*args, **kwargs)

    def _note(self) -> tuple[str, ...]:
        printed = []
        for fd, stream in self._streams.items():
            with contextlib.suppress(ValueError):  # the program has closed it
                stream.flush()  # type: ignore[union-attr]
            start, self._relayed[fd] = self._relayed[fd], fstat(fd).st_size
            printed.append(pread(fd, self._relayed[fd] - start, start).decode(errors="replace"))
        return tuple(printed)

    def _broken(self, error: BaseException) -> NoReturn:
        os.write(2, "".join(traceback.format_exception_only(error)).encode(errors="replace"))
        os._exit(OUT_OF_MEMORY if isinstance(error, MemoryError) else 1)

    def _own(self, key: int | str) -> Any:
        return look_up(self._namespace, key) if isinstance(key, str) else super()._own(key)

    def _special(self, value: Any) -> Any:
        kind = type(value)
        if kind in COPIED or isinstance(value, BaseException):
            return value
        library = str(kind.__module__).partition(".")[0]
        if library == "numpy":
            is_scalar = kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0
            return self._simplest(value, value.item()) if is_scalar and not self._brief.keeps_numpy_scalars else value
        if library == "sympy" and self._brief.keeps_sympy:
            return symbolic.take_apart(value) or value
        if library == "sympy":
            return self._simplest(value, symbolic.as_number(value))
        if kind is CoroutineType:
            return Parts("coroutine", (self._other(value),))
        if isinstance(value, Enum) and library != "program" and not self._is_record(kind):
            is_plain = isinstance(value, int | str) and not self._is_more_than_its_copy(value)
            otherwise = value.value if is_plain else self._other(value)
            return Parts("constant", (kind.__module__, kind.__name__, value.name, otherwise))
        if library != "pandas" and not self._is_record(kind) and self._is_more_than_its_copy(value):
            return self._other(value)
        return super()._special(value)

    def _simplest(self, number: Any, plain: Any) -> Any:
        """Returns Python's own number in place of a library's, unless the tests use something that it lacks."""
        kind: type = type(number)
        is_enough = all(hasattr(plain, name) for name in _among(self._brief.attributes, kind))
        return plain if is_enough else number

    def _is_more_than_its_copy(self, value: Any) -> bool:
        """True if the tests name the object's class, or use something that it adds to a list, a number or the like."""
        kind: type = type(value)
        if any(base.__module__ == "program" and base.__name__ in self._brief.targets for base in kind.__mro__):
            return True
        if (added := _added_to_copy(kind)) is None:
            return False
        return not self._brief.attributes.isdisjoint((*added, *getattr(value, "__dict__", ())))

    def _other(self, value: Any) -> Parts:
        kind, name = type(value), value.__name__ if isinstance(value, type | FunctionType) else ""
        is_target = name in self._brief.targets and self._namespace.get(name) is value
        has_eq, own_hash = kind.__eq__ is not object.__eq__, None
        if has_eq:
            with contextlib.suppress(Exception):
                own_hash = hash(value)  # sent along, as a set needs it while it is being unpacked
        return Parts("lent", (name if is_target else self._lend(value), _lineage(kind), has_eq, own_hash))

    def _is_record(self, kind: type) -> bool:
        return kind.__name__ in self._brief.records or kind in self._classes.values()

    def _describe_class(self, kind: type) -> tuple[Any, ...]:
        return (kind.__name__,)

    def _find_class(self, name: str, *methods: Any) -> type:
        if name not in self._classes:
            found = self._namespace.get(name)
            if not isinstance(found, type) or (found.__module__ != "program" or name in self._brief.targets):
                members: dict[str, Any] = {key: as_function(method) for key, method in methods}
                found = type(name, (), members | {"__hash__": object.__hash__})
            self._classes[name] = found
        return self._classes[name]


@cache
def _event_loop() -> Any:
    """One loop serves all the tests, as an asynchronous generator ends with its loop."""
    return import_module("asyncio").Runner()


def _lineage(kind: type) -> tuple[str, ...]:
    return tuple(map(full_name, kind.__mro__))


@cache
def _among(names: frozenset[str], kind: type) -> frozenset[str]:
    return names.intersection(dir(kind))


@cache
def _added_to_copy(kind: type) -> set[str] | None:
    """Returns the names that a subclass adds to a class that is copied, or overrides. None for any other class."""
    base = next((each for each in kind.__mro__ if each in COPIED), None)
    if base is None:
        return None
    added = {name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each)}
    if base is tuple and hasattr(kind, "_fields"):
        added -= {*kind._fields, *vars(namedtuple("Any", ""))} - {"__repr__"}
    return added
