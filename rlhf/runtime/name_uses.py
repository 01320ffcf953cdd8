"""Finds in a function's bytecode which variables and attributes it reads, and which it changes."""

import dis
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_CHANGING_METHODS = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault",
    "sort", "update",
}  # fmt: skip
_CHANGING_FUNCTIONS = {"heappop", "heappush", "heappushpop", "heapreplace", "insort", "shuffle"}


@dataclass
class NameUses:
    """The names that some functions use. An attribute's has a dot before it."""

    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # in place
    changes_an_argument: bool = False  # then any list, dict or set may change, under another name

    def add(self, function: CodeType) -> None:
        for code in code_objects(function):
            instructions = list(dis.get_instructions(code))
            self.read |= {_name(one) for one in instructions if one.opname in ("LOAD_GLOBAL", *_ATTRIBUTES)}
            if not function.co_name.endswith("init__"):  # which has run before the run begins
                changed = _changed_in_place(instructions)
                self.changes_an_argument |= bool(changed & set(inspect.getargs(code).args) - {"self", "cls"})
                own = {*code.co_varnames, *code.co_cellvars}
                self.changed |= changed - own
                self.assigned |= _assigned(instructions) - own


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all that is nested in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from code_objects(inner)


def _name(instruction: dis.Instruction) -> str:
    return f"{'.' * instruction.opname.endswith(('_ATTR', '_METHOD'))}{instruction.argval}"


def _assigned(instructions: list[dis.Instruction]) -> set[str]:
    return {_name(one) for one in instructions if one.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}


def _changed_in_place(instructions: list[dis.Instruction]) -> set[str]:
    """Return the names that lead to a changed container: `self` and `.seen`, but not `x`, in `self.seen.add(x)`."""
    changed: set[str] = set()
    aliases = []
    for _, group in itertools.groupby(instructions, lambda one: one.positions and one.positions.lineno):
        line, by_column = list(group), defaultdict(set)  # the parts of `a.b[c].d` all start at the column of `a`
        for one in line:
            if one.opname.startswith("LOAD_") and one.opname != "LOAD_CONST":
                by_column[one.positions and one.positions.col_offset].add(_name(one))
        for one in line:
            if one.opname in _STORES or (one.opname in _ATTRIBUTES and one.argval in _CHANGING_METHODS):
                changed |= by_column[one.positions and one.positions.col_offset]
        loaded = set().union(*by_column.values())
        if any(name.lstrip(".") in _CHANGING_FUNCTIONS for name in loaded):
            changed |= loaded
        if not any(one.opname.startswith("BUILD_") for one in line):  # or what it stores is a new container
            sources = next(iter(by_column.values()), set())
            aliases.append((sources, {one.argval for one in line if one.opname == "STORE_FAST"}))
    for sources, stored in reversed(aliases):  # `bucket = BUCKETS[key]`, and later `bucket.append(x)`
        if stored & changed:
            changed |= sources
    return changed
