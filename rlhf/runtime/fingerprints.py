"""Short hashes of files and of Python functions, by which a run knows that they have changed."""

import argparse
import copy
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rlhf.runtime.code_files import is_users
from rlhf.runtime.name_uses import NameUses

_MAX_DEPTH = 100  # Python's stack would not hold a long chain of objects
_MAX_ITEMS = 100_000  # a larger container is known by its length
_CONTAINERS = (list, dict, set)  # not their subclasses: a defaultdict changes when it is read
_SECRET = re.compile(r"(?i)(api_?key|secret|password|(access|api|auth|hf)_token)$")  # it may be rotated


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str | None:
    """Hash a file's bytes. None if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def callable_fingerprint(function: Any) -> str:
    """Hash a function's code, the user's functions that it calls, and the values that they read.

    Values that this code changes are left out: they are counters or caches, which differ after a run.
    """
    uses = NameUses()
    while True:  # a function that is met late may change, or read more of, a value that was met early
        known = copy.deepcopy(uses)
        found = _Walk(uses).describe(function)
        if uses == known:
            return digest([found])


class _Walk:
    """One pass over all that a function leads to."""

    def __init__(self, uses: NameUses) -> None:
        self._uses = uses
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each value, so that its id stays its own
        self._folders: set[Path] = set()  # of the code, which may move

    def describe(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, str | Path):
            return repr(self._relative(str(value)))
        if isinstance(value, bytes | int | float | Enum | range | None):
            return repr(value)
        if depth > _MAX_DEPTH or (type(value) in _CONTAINERS and self._uses.changes_an_argument):
            return ""
        if id(value) not in self._seen:
            self._seen[id(value)] = value, ""  # for a value that leads back to itself
            parts = [self.describe(part, depth + 1) for part in self._parts(value)]
            self._seen[id(value)] = value, digest(sorted(parts) if _is_unordered(value) else parts) if parts else ""
        return self._seen[id(value)][1]

    def _relative(self, text: str) -> str:
        folders = [folder for folder in self._folders if text.startswith("/") and Path(text).is_relative_to(folder)]
        return str(Path(text).relative_to(max(folders))) if folders else text

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple | frozenset) or type(value) in _CONTAINERS:
            return [len(value)] if len(value) > _MAX_ITEMS else list(value.items() if type(value) is dict else value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_varnames, value.co_consts
        if isinstance(value, functools.partial):
            return value.func, value.args, *sorted(self._constants(value.keywords))
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # a cached function, or a static method
            return [value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped]
        if isinstance(value, ModuleType):
            return self._constants(self._read(vars(value)), ("", ".")) if _is_users_module(value) else ()
        return self._of_object(value)

    def _of_function(self, function: FunctionType) -> Iterable[Any]:
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        own = NameUses()
        own.add(code)
        if not _is_users_code(code):  # a library's factory keeps its arguments, and its caches, in the closure
            kept = {name: one for name, one in values.items() if name not in own.assigned}
            kept = {name: one for name, one in kept.items() if type(one) not in _CONTAINERS}
            return function.__qualname__, vars(function).get("__wrapped__"), *self._constants(kept)
        self._uses.add(code)
        if file := function.__globals__.get("__file__"):
            self._folders |= {Path(file).absolute().parent, Path(file).resolve().parent}
        values |= {name: function.__globals__[name] for name in sorted(own.read) if name in function.__globals__}
        return code, function.__defaults__, *self._constants(values | (function.__kwdefaults__ or {}))

    def _of_object(self, value: Any) -> Iterable[Any]:
        kind = value if isinstance(value, type) else type(value)
        bases = [base for base in reversed(kind.__mro__) if _is_users_class(base)]
        if not bases and kind not in (SimpleNamespace, argparse.Namespace):
            return ()
        members = {name: member for base in bases for name, member in vars(base).items()}
        methods = {name: member for name, member in members.items() if _is_method(member)}
        slots = {name: getattr(value, name, None) for name, one in members.items() if inspect.ismemberdescriptor(one)}
        fields = {} if value is kind else slots | getattr(value, "__dict__", {})
        # A record of settings may also hold the run's length or its folder, which no reward reads.
        fields = self._read(members) | (fields if "__init__" in methods else self._read(fields))
        fields = {name: field for name, field in fields.items() if name not in methods and not name.endswith("__")}
        return *methods.items(), *sorted(self._constants(fields, (".",)))

    def _read(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in attributes.items() if f".{name}" in self._uses.read}

    def _constants(self, values: dict[str, Any], prefixes: tuple[str, ...] = ("",)) -> list[tuple[str, Any]]:
        """Leave out secrets, and the variables and containers that the code changes."""

        def is_state(name: str, value: Any) -> bool:
            names = {prefix + name for prefix in prefixes}
            is_container = isinstance(value, (tuple, *_CONTAINERS))
            return bool(names & self._uses.assigned or (is_container and names & self._uses.changed))

        return [item for item in values.items() if not is_state(*item) and not _SECRET.search(item[0])]


def _is_unordered(value: Any) -> bool:
    """A list of strings may have been made from a set, whose order differs between processes."""
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, dict | set | frozenset)


def _is_method(member: Any) -> bool:
    if isinstance(member, FunctionType):
        code = getattr(inspect.unwrap(member), "__code__", member.__code__)
        return _is_users_code(code) and not code.co_qualname.startswith("__create_fn__")  # as a dataclass writes them
    is_wrapper = inspect.getattr_static(member, "__wrapped__", None) is not None
    return is_wrapper or isinstance(member, property | functools.cached_property)


def _is_users_code(code: CodeType) -> bool:
    return not code.co_filename.startswith("<frozen") and is_users(code.co_filename)


def _is_users_module(module: ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    return isinstance(file, str) and is_users(file)


def _is_users_class(kind: type) -> bool:
    """A notebook's classes have no file."""
    module = sys.modules.get(kind.__module__)
    return module is None or kind.__module__ == "__main__" or _is_users_module(module)
