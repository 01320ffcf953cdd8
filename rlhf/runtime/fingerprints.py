"""Short hashes of files and of Python functions, by which a run knows that they have changed."""

import dis
import functools
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from rlhf.runtime.code_files import is_installed


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str | None:
    """Hash a file's bytes. None if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def callable_fingerprint(function: Any) -> str:
    """Hash a function's code, the user's functions that it calls, and the constants that they read.

    Lists, dicts and variables that the code assigns are left out: they may be counters or caches, which a run changes.
    """
    return digest(_describe(function, set()))


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | Path | None):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        yield repr((value.pattern, value.flags))
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _describe(item, seen))
    elif isinstance(value, frozenset):
        yield from sorted(digest(_describe(item, seen)) for item in value)
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names, *value.co_varnames, *_describe(value.co_consts, seen))
    elif isinstance(value, functools.partial):
        yield from _describe((value.func, value.args, tuple(sorted(value.keywords.items()))), seen)
    elif isinstance(value, MethodType):
        yield from _describe((value.__func__, value.__self__), seen)
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _describe(_contents(value), seen)


def _contents(value: Any) -> tuple[Any, ...]:
    """Return what decides the behaviour of a function, a class or an instance, if it is the user's own."""
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # a cached or decorated function
        return (wrapped, *(_function_contents(value) if isinstance(value, FunctionType) else ()))
    if isinstance(value, FunctionType):
        return _function_contents(value)
    kind = value if isinstance(value, type) else type(value)
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    methods = {name: getattr(member, "__func__", member) for name, member in members.items()}
    own = {name: one for name, one in methods.items() if isinstance(one, FunctionType) and _is_users(one)}
    if not own:
        return ()
    assigned = {name for key, one in own.items() if not key.endswith("init__") for name in _assigned(one.__code__)}
    fields = methods | ({} if value is kind else getattr(value, "__dict__", {}))
    return tuple(
        (name, field) for name, field in fields.items() if name in own or not (name in assigned or "__" in name)
    )


def _function_contents(function: FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    read = {name: function.__globals__[name] for name in _globals_read(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            read[name] = cell.cell_contents
    constants = tuple((name, value) for name, value in read.items() if name not in _assigned(code))
    if not _is_users(function):  # a library's factory keeps its arguments in the closure
        return (function.__qualname__, *(item for item in constants if item[0] in code.co_freevars))
    return (code, constants, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))


def _is_users(function: FunctionType) -> bool:
    return not is_installed(Path(function.__code__.co_filename).resolve())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _globals_read(code: CodeType) -> list[str]:
    return [one.argval for one in _instructions(code) if one.opname == "LOAD_GLOBAL"]


def _assigned(code: CodeType) -> set[str]:
    return {one.argval for one in _instructions(code) if one.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
