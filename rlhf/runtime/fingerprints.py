"""Hashes by which a run notices changes: checksums of files, and fingerprints of files and of Python functions.

Checkpoints and evaluation logs store these values, so any change to how they are computed breaks old run folders.
"""

import argparse
import copy
import dis
import functools
import hashlib
import inspect
import itertools
import re
import site
import sys
import sysconfig
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

OWN_PACKAGES = ("rlhf", "reward_server")

_BLOCK_BYTES = 2**22
_MAX_DEPTH = 100  # a longer chain of objects would overflow Python's stack
_MAX_ITEMS = 100_000  # of a larger container, only the length is hashed
_CONTAINERS = (list, dict, set)  # not their subclasses: a defaultdict changes when it is read
_SECRET_NAME = re.compile(r"(?i)(api_?key|secret|password|(access|api|auth|hf)_token)$")  # secrets get rotated

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_NAME_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_MUTATING_METHODS = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault",
    "sort", "update",
}  # fmt: skip
_MUTATING_FUNCTIONS = {"heappop", "heappush", "heappushpop", "heapreplace", "insort", "shuffle"}


def checksum(content: bytes) -> str:
    """Return the CRC-32 of `content` in hex. It detects damage, not tampering, and is faster than most disks."""
    return f"{zlib.crc32(content):08x}"


def file_checksum(path: Path) -> str:
    """Return the CRC-32 of a file's bytes in hex."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def digest(parts: Iterable[str]) -> str:
    """Return a hash of a sequence of strings, as 16 hex digits."""
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str | None:
    """Return a hash of a file's bytes as 16 hex digits, or None if the file cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def callable_fingerprint(function: Any) -> str:
    """Return a hash of a function's code, of the user's functions that it calls, and of the values that they read.

    Values that this code mutates are left out: they are counters or caches, which differ after a run.
    """
    uses = _NameUses()
    # A function that is reached late may mutate, or read more of, a value that was hashed early. So repeat the walk
    # until it learns nothing new.
    while True:
        known = copy.deepcopy(uses)
        description = _ObjectWalk(uses).describe(function)
        if uses == known:
            return digest([description])


class _ObjectWalk:
    """One traversal of all the objects that a function can reach. It adds the names that it meets to `uses`."""

    def __init__(self, uses: "_NameUses") -> None:
        self._uses = uses
        self._seen: dict[int, tuple[Any, str]] = {}  # keeps each value alive, so that its id is not reused
        self._code_folders: set[Path] = set()

    def describe(self, value: Any, depth: int = 0) -> str:
        """Return a string that stands for `value`: the repr of a scalar, or else a digest of its parts."""
        if isinstance(value, str | Path):
            return repr(self._relative_to_code(str(value)))
        if isinstance(value, bytes | int | float | Enum | range | None):
            return repr(value)
        if depth > _MAX_DEPTH or (type(value) in _CONTAINERS and self._uses.mutates_an_argument):
            return ""
        if id(value) not in self._seen:
            self._seen[id(value)] = value, ""  # ends a reference cycle
            parts = [self.describe(part, depth + 1) for part in self._parts(value)]
            if parts:
                self._seen[id(value)] = value, digest(sorted(parts) if _is_unordered(value) else parts)
        return self._seen[id(value)][1]

    def _relative_to_code(self, text: str) -> str:
        """Strip the code's own folder from an absolute path, so that moving the project keeps the fingerprint."""
        if not text.startswith("/"):
            return text
        folders = [folder for folder in self._code_folders if Path(text).is_relative_to(folder)]
        return str(Path(text).relative_to(max(folders))) if folders else text

    def _parts(self, value: Any) -> Iterable[Any]:
        """Return the objects whose descriptions make up that of `value`."""
        if isinstance(value, tuple | frozenset) or type(value) in _CONTAINERS:
            if len(value) > _MAX_ITEMS:
                return [len(value)]
            return list(value.items() if type(value) is dict else value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_varnames, value.co_consts
        if isinstance(value, functools.partial):
            return value.func, value.args, *sorted(self._constants(value.keywords))
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # a cached function, or a static method
            return [value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped]
        if isinstance(value, ModuleType):
            if not _is_user_module(value):
                return ()
            return self._constants(self._attributes_in_use(vars(value)), prefixes=("", "."))
        return self._object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterable[Any]:
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not assigned yet
                values[name] = cell.cell_contents
        own = _NameUses()
        own.add(code)
        if not _is_user_code(code):  # a library's factory keeps both its arguments and its caches in the closure
            arguments = {
                name: value
                for name, value in values.items()
                if name not in own.assigned and type(value) not in _CONTAINERS
            }
            return function.__qualname__, vars(function).get("__wrapped__"), *self._constants(arguments)
        self._uses.add(code)
        if file := function.__globals__.get("__file__"):
            self._code_folders |= {Path(file).absolute().parent, Path(file).resolve().parent}
        values |= {name: function.__globals__[name] for name in sorted(own.read) if name in function.__globals__}
        return code, function.__defaults__, *self._constants(values | (function.__kwdefaults__ or {}))

    def _object_parts(self, value: Any) -> Iterable[Any]:
        """Return the methods and fields of a user's class or instance. Objects of libraries have no parts."""
        kind = value if isinstance(value, type) else type(value)
        bases = [base for base in reversed(kind.__mro__) if _is_user_class(base)]
        if not bases and kind not in (SimpleNamespace, argparse.Namespace):
            return ()
        members = {name: member for base in bases for name, member in vars(base).items()}
        methods = {name: member for name, member in members.items() if _is_method(member)}
        slots = {name: getattr(value, name, None) for name, one in members.items() if inspect.ismemberdescriptor(one)}
        fields = {} if value is kind else slots | getattr(value, "__dict__", {})
        if "__init__" not in methods:  # a record of settings may also hold the run's length, which no reward reads
            fields = self._attributes_in_use(fields)
        fields = self._attributes_in_use(members) | fields
        fields = {name: one for name, one in fields.items() if name not in methods and not name.endswith("__")}
        return *methods.items(), *sorted(self._constants(fields, prefixes=(".",)))

    def _attributes_in_use(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in attributes.items() if f".{name}" in self._uses.read}

    def _constants(self, values: dict[str, Any], prefixes: tuple[str, ...] = ("",)) -> list[tuple[str, Any]]:
        """Return the items of `values` that are not secrets, and that the code neither reassigns nor mutates.

        `prefixes` says how the code refers to them: "" as variables, and "." as attributes.
        """

        def is_state(name: str, value: Any) -> bool:
            names = {prefix + name for prefix in prefixes}
            is_container = isinstance(value, (tuple, *_CONTAINERS))
            return bool(names & self._uses.assigned or (is_container and names & self._uses.mutated))

        return [
            (name, one) for name, one in values.items() if not is_state(name, one) and not _SECRET_NAME.search(name)
        ]


def _is_unordered(value: Any) -> bool:
    """Return whether the order of a container's items must not affect its hash.

    That includes a list of strings, which may have been made from a set, whose order differs between processes.
    """
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, dict | set | frozenset)


def _is_method(member: Any) -> bool:
    """Return whether a class member is a method or property that the user wrote, and no dataclass generated."""
    if isinstance(member, FunctionType):
        code = getattr(inspect.unwrap(member), "__code__", member.__code__)
        return _is_user_code(code) and not code.co_qualname.startswith("__create_fn__")
    is_wrapper = inspect.getattr_static(member, "__wrapped__", None) is not None
    return is_wrapper or isinstance(member, property | functools.cached_property)


def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to a package in site-packages."""
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return any(path.is_relative_to(Path(folder).resolve()) for folder in folders)


@functools.cache
def _is_user_file(file: str) -> bool:
    """Return whether `file` belongs neither to Python, nor to an installed library, nor to this toolkit."""
    path, root = Path(file).resolve(), Path(__file__).resolve().parents[2]
    return not is_installed(path) and not any(path.is_relative_to(root / name) for name in OWN_PACKAGES)


def _is_user_code(code: CodeType) -> bool:
    return not code.co_filename.startswith("<frozen") and _is_user_file(code.co_filename)


def _is_user_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and _is_user_file(file)


def _is_user_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or kind.__module__ == "__main__" or _is_user_module(module)  # a notebook has no file


@dataclass
class _NameUses:
    """The variables and attributes that some functions read, assign or mutate. An attribute is written ".name"."""

    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    mutated: set[str] = field(default_factory=set)
    mutates_an_argument: bool = False  # then any list, dict or set may be mutated under another name

    def add(self, function: CodeType) -> None:
        """Record the names in a function's bytecode, and in that of its nested functions."""
        for code in code_objects(function):
            instructions = list(dis.get_instructions(code))
            self.read |= {_name(one) for one in instructions if one.opname in ("LOAD_GLOBAL", *_ATTRIBUTE_LOADS)}
            if function.co_name.endswith("init__"):  # a constructor has finished before the run begins
                continue
            mutated = _mutated_names(instructions)
            arguments = set(inspect.getargs(code).args) - {"self", "cls"}
            local_names = {*code.co_varnames, *code.co_cellvars}
            self.mutates_an_argument |= bool(mutated & arguments)
            self.mutated |= mutated - local_names
            self.assigned |= {_name(one) for one in instructions if one.opname in _NAME_STORES} - local_names


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function, class and comprehension nested in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from code_objects(inner)


def _name(instruction: dis.Instruction) -> str:
    prefix = "." if instruction.opname.endswith(("_ATTR", "_METHOD")) else ""
    return f"{prefix}{instruction.argval}"


def _mutated_names(instructions: list[dis.Instruction]) -> set[str]:
    """Return the names that lead to a mutated container: in `self.seen.add(x)`, `self` and `.seen` but not `x`."""
    mutated: set[str] = set()
    aliases = []
    for _, group in itertools.groupby(instructions, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        by_column = defaultdict(set)  # the parts of `a.b[c].d` all start at the column of `a`
        for one in line:
            if one.opname.startswith("LOAD_") and one.opname != "LOAD_CONST":
                by_column[one.positions and one.positions.col_offset].add(_name(one))
        for one in line:
            if one.opname in _ITEM_STORES or (one.opname in _ATTRIBUTE_LOADS and one.argval in _MUTATING_METHODS):
                mutated |= by_column[one.positions and one.positions.col_offset]
        loaded = set().union(*by_column.values())
        if any(name.lstrip(".") in _MUTATING_FUNCTIONS for name in loaded):
            mutated |= loaded
        if not any(one.opname.startswith("BUILD_") for one in line):  # a newly built container is no alias
            sources = next(iter(by_column.values()), set())
            aliases.append((sources, {one.argval for one in line if one.opname == "STORE_FAST"}))
    for sources, stored in reversed(aliases):  # `bucket = BUCKETS[key]`, and later `bucket.append(x)`
        if stored & mutated:
            mutated |= sources
    return mutated
