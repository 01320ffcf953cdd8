"""The tests' end of the line to the program: what they take from it, and the little that it may ask of them."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from enum import EnumType
from functools import partial
from inspect import isroutine
from io import IOBase
from itertools import chain
from pickle import dumps
from types import FunctionType
from typing import Any, NoReturn

from reward_server.verifiers.code import symbolic
from reward_server.verifiers.code.claims import Claims
from reward_server.verifiers.code.guarded import Guarded
from reward_server.verifiers.code.link import Link
from reward_server.verifiers.code.plain import Parts
from reward_server.verifiers.code.remote import DESCRIPTIONS, OPERATIONS, PROTOCOLS, Remote
from reward_server.verifiers.code.reports import PROGRAM_ENDED, Reporter
from reward_server.verifiers.code.suite import TESTS, FunctionProblem
from reward_server.verifiers.code.surroundings import Watcher

_WATCHED = 16  # of the attributes that were fetched, and of the calls whose arguments an object may have kept
_SMALL = 64  # items in such arguments: each later call sends them again
_NOT_LENT = ("__init__", "__new__", "__hash__", "__getattr__", "__getattribute__", "__setattr__", "__del__")


class Caller(Link):
    stand_in = Guarded

    def __init__(self, reporter: Reporter, problem: FunctionProblem) -> None:
        super().__init__(0, {"coroutine": self._awaited, "sympy": symbolic.build, "constant": _constant})
        self._reporter, self._watcher, self._records = reporter, Watcher(problem.patched), problem.brief.records
        self._expects_exit, self._is_test_file = "SystemExit" in problem.tests, problem.is_test_file
        self._asks_for_function = problem.asks_for_function
        self._classes: dict[str, type] = {}
        self.claims = Claims(reporter, self._borrowed)
        self._imported: set[int] = set()  # as in `from solution import registry`
        self._fetched: deque[set[int]] = deque(maxlen=_WATCHED)  # as in `node.children.append(child)`
        self._kept: deque[set[int]] = deque(maxlen=_WATCHED)  # as in `Logger(lines)`
        self._is_asking = False
        self._closed: set[int] = set()  # the ids of arguments that could not be copied

    def target(self, name: str, is_called: bool) -> Any:
        """What the program has under a name. If the tests call it, the program is not disturbed until they do."""
        value = self._borrow(name) if is_called else self.ask("fetch", self._borrow(name))
        if isinstance(value, Guarded) and name[0].isupper():
            # Lists of asserts, such as MBPP's, also give functions capital letters.
            is_function = not self._is_test_file and ("_" in name or self._asks_for_function)
            vars(value).update(_is_class_=True, _may_see_expected_=not is_function)
        return value

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        self._is_asking = True
        return super().ask(operation, *args, **kwargs)

    def _borrow(self, key: int | str, *description: Any) -> Remote:
        stand_in = super()._borrow(key)
        vars(stand_in)["_claims_"] = self.claims
        if description:
            lineage, has_eq, own_hash = description
            vars(stand_in).update(_lineage_=tuple(map(str, lineage)), _has_eq_=has_eq is True, _hash_=own_hash)
            if not stand_in._is_class_:  # the program hands it out, perhaps in place of a number
                vars(stand_in)["_may_see_expected_"] = False
        return stand_in

    def _watched(self) -> Iterable[int]:
        return chain(self._imported, *self._fetched, *self._kept)

    def _watch(self, operation: str, args: tuple[Any, ...], result: Any, reached: list[int]) -> None:
        if operation not in ("fetch", "getattr", "call") or not (new := set(reached).difference(self._watched())):
            return
        if operation == "fetch":
            self._imported |= new
        elif operation == "getattr":
            self._fetched.append(new)
        elif isinstance(result, Guarded) or isinstance(args[0]._key_, int):  # a constructor or a method
            objects = [self._objects[number][0] for number in new]
            if sum(1 + len(each) if isinstance(each, list | dict | set) else 1 for each in objects) <= _SMALL:
                self._kept.append(new)

    def _send(self, line: bytes) -> None:
        self._reporter.program_ran, self._is_asking = True, False
        super()._send(line)

    def _note(self) -> Any:
        return self._watcher.news()

    def _take_note(self, note: Any) -> None:
        for stream, text in zip((sys.stdout, sys.stderr), note, strict=False):
            if text:
                stream.write(text)

    def _may_raise(self, error: Any, operation: str) -> bool:
        if isinstance(error, SystemExit) and not self._expects_exit:
            self._reporter.end("failed", "the program exited in the middle of a test")
        return isinstance(error, SystemExit) or super()._may_raise(error, operation)

    def _broken(self, error: BaseException) -> NoReturn:
        self._reporter.end("failed", PROGRAM_ENDED)

    def _perform(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], note: Any) -> Any:
        """Attributes are closed, but for a mock's and a file's: from a function's, the tests could be read."""
        self._take_note(note)
        subject = args[0]
        if id(subject) not in self._lent_keys:
            raise TypeError("the tests have not passed this object")
        if operation in PROTOCOLS:
            return PROTOCOLS[operation](*args, **kwargs)
        if operation in ("getattr", "setattr") and type(name := args[1]) is str:
            is_open = _is_mock(subject) and not _is_bookkeeping(name)
            is_read = isinstance(subject, IOBase) and operation == "getattr"
            is_description = operation == "getattr" and name in DESCRIPTIONS
            if ((is_open or is_read) and not name.startswith("_")) or is_description:
                return OPERATIONS[operation](*args)
        if id(subject) in self._closed:
            self._refuse(subject)
        raise AttributeError(f"the tests' object does not offer {args[1:2]}")

    def _special(self, value: Any) -> Any:
        return super()._other(value) if _is_mock(value) else super()._special(value)

    def _other(self, value: Any) -> Parts:
        is_ours = getattr(value, "__module__", None) == TESTS or hasattr(value, "__self__")
        if not (is_ours or isinstance(value, IOBase | Iterator)):
            with contextlib.suppress(Exception):  # pickle fails in many ways
                if TESTS.encode() not in (pickled := dumps(value)):
                    return self._seal(value, Parts("pickle", (pickled,)))
        is_usable = isroutine(value) or _is_mock(value) or isinstance(value, type | partial | IOBase | Iterator)
        if not (is_usable or self._reporter.program_ran):
            self._refuse(value)
        if not is_usable and self._is_asking:
            self._closed.add(id(value))
        return super()._other(value)

    def _refuse(self, argument: Any) -> NoReturn:
        self._reporter.end("inseparable", f"pass a {type(argument).__name__} to the program")

    def _is_record(self, kind: type) -> bool:
        return kind.__module__ == TESTS

    def _describe_class(self, kind: type) -> tuple[Any, ...]:
        is_new, self._classes[kind.__name__] = kind.__name__ not in self._classes, kind
        bases = [base for base in reversed(kind.__mro__) if is_new and base.__module__ == TESTS]
        members = {name: member for base in bases for name, member in vars(base).items() if name not in _NOT_LENT}
        return kind.__name__, *((name, member) for name, member in members.items() if type(member) is FunctionType)

    def _find_class(self, name: str, *description: Any) -> type:
        if name not in self._classes:
            if name not in self._records:
                raise TypeError(f"the tests have no class {name}")
            found = vars(sys.modules[TESTS]).get(name)
            self._classes[name] = found if isinstance(found, type) else type(name, (), {"__module__": TESTS})
        return self._classes[name]

    async def _awaited(self, coroutine: Guarded) -> Any:
        return self.ask("await", coroutine)


def _constant(module: str, kind: str, name: str, otherwise: Any) -> Any:
    """Returns a member of a library's enumeration, if the tests have loaded that library."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(kind)
    return found.__members__.get(name, otherwise) if isinstance(found, EnumType) else otherwise


def _is_mock(value: Any) -> bool:
    return "unittest.mock" in sys.modules and issubclass(type(value), sys.modules["unittest.mock"].NonCallableMock)


def _is_bookkeeping(name: str) -> bool:
    """What a mock has recorded, or is to return, is for the tests alone."""
    return name == "method_calls" or hasattr(sys.modules["unittest.mock"].NonCallableMock, name)
