"""Lets the tests ask what one of the program's objects is: `type(x)`, `isinstance`, `x.__doc__`, `asdict(x)`.

Python answers most of these without a special method, so it would describe the stand-in. The tests' text is therefore
edited to ask the program's process.
"""

import ast
import dataclasses
import inspect
from abc import ABCMeta
from collections.abc import Callable
from types import UnionType
from typing import Any, Union, get_args, get_origin

from reward_server.verifiers.code.guarded import Guarded
from reward_server.verifiers.code.names import Code, dotted
from reward_server.verifiers.code.remote import OPERATIONS, full_name
from reward_server.verifiers.code.suite import INSPECT, TESTS

_BUILTINS = {"type", "callable", "vars", "dir", "hash", "hasattr", "getattr", "issubclass"}
_LIBRARIES = {
    *(f"inspect.{name}" for name in dir(inspect) if name.startswith("is")),
    *(f"dataclasses.{name}" for name in dataclasses.__all__ if name.islower() and name not in ("dataclass", "field")),
    *("inspect.getdoc", "inspect.getmembers", "inspect.getmro", "asyncio.iscoroutinefunction", "typing.get_type_hints"),
    *("pickle.dumps", "json.dumps", "sys.getsizeof", "os.fspath"),
}
# Called by name, these must be as guarded as their operators are.
_GUARDED = {f"__{name}__" for name in (*OPERATIONS, "ne")} & set(vars(Guarded)) | {"__ne__"}


def redirect(tests: Code, targets: set[str]) -> None:
    """Edits the tests' tree, so that each such question passes through `inspected`."""
    editor = _Editor(tests, _BUILTINS - tests.bound - targets)
    if any(map(editor.question, tests.every(ast.Name | ast.Attribute))) or any(
        map(_is_special, tests.every(ast.Attribute))
    ):
        editor.visit(tests.tree)


def _is_special(node: ast.Attribute) -> bool:
    return node.attr.startswith("__") and node.attr.endswith("__") and isinstance(node.ctx, ast.Load)


class _Editor(ast.NodeTransformer):
    def __init__(self, tests: Code, builtins: set[str]) -> None:
        self._tests, self._builtins = tests, builtins

    def question(self, function: ast.expr) -> str:
        """Returns the full name of a function that looks into its first argument, or "" for any other."""
        if dotted(function) in self._builtins:
            return f"builtins.{dotted(function)}"
        return name if (name := self._tests.resolved(function)) in _LIBRARIES else ""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        # Without arguments `vars` and `dir` read their caller's frame, and so does `type` with three.
        reads_frame = not node.args or (dotted(node.func) == "type" and len(node.args) == 3)
        self.generic_visit(node)
        if dotted(node.func) in ("map", "filter") and node.args:
            node.args[0] = self._redirected(node.args[0])
        elif not reads_frame:
            node.func = self._redirected(node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not _is_special(node):
            return node
        function = ast.Call(ast.Name(INSPECT), [ast.Constant("builtins.getattr"), ast.Name("getattr")], [])
        return ast.Call(function, [node.value, ast.Constant(node.attr)], [])

    def _redirected(self, function: ast.expr) -> ast.expr:
        name = self.question(function)
        return ast.Call(ast.Name(INSPECT), [ast.Constant(name), function], []) if name else function


def inspected(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function, so that the program's process runs it if its first argument is one of the program's objects."""

    def call(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(subject, Guarded):
            return function(subject, *args, **kwargs)
        if function is type or (function is getattr and args[0] == "__class__"):
            return _class_of(subject)
        if function is issubclass:
            return _derives(subject, args[0])
        if function is getattr and (args[0] in _GUARDED or not args[0].startswith("__")):
            return getattr(subject, *args)
        return subject._ask_("apply", name, subject, *args, **kwargs)

    return call


def is_instance(value: Any, kinds: Any) -> bool:
    """The tests' `isinstance`. Libraries keep the real one, so that a stand-in never passes for one of their own."""
    if not isinstance(value, Guarded):
        return isinstance(value, kinds)
    if not value._lineage_:
        value._ask_("fetch", value)  # so far it is only a name
    return any(_is_named(kind, value._lineage_) or _admits(kind, "isinstance", value) for kind in _each(kinds))


def _derives(subclass: Guarded, kinds: Any) -> bool:
    lineage = subclass._ask_("lineage", subclass)
    return any(_is_named(kind, lineage) or _admits(kind, "issubclass", subclass) for kind in _each(kinds))


def _each(kinds: Any) -> list[Any]:
    if isinstance(kinds, Guarded):
        return [kinds]
    if isinstance(kinds, tuple) or get_origin(kinds) in (Union, UnionType):
        return [kind for inner in (kinds if isinstance(kinds, tuple) else get_args(kinds)) for kind in _each(inner)]
    return [get_origin(kinds) or kinds]


def _is_named(kind: Any, lineage: tuple[str, ...]) -> bool:
    """A class of the problem's own code exists on both sides, in a module of another name."""
    if not isinstance(kind, type):
        return False
    return full_name(kind) in lineage or (kind.__module__ == TESTS and f"program.{kind.__qualname__}" in lineage)


def _admits(kind: Any, question: str, subject: Guarded) -> bool:
    """Asks the program about one of its own classes, or about an abstract one such as `Iterable`."""
    if isinstance(kind, Guarded) or (isinstance(kind, ABCMeta) and kind.__module__ != TESTS):
        return subject._ask_(question, subject, kind) is True
    return False


def _class_of(subject: Guarded) -> Any:
    """Returns the class itself if it is a library's that is loaded here, else the program's."""
    theirs, classes = subject._ask_("apply", "builtins.type", subject), [object]
    if isinstance(theirs, Guarded) and subject._lineage_ and not subject._lineage_[0].startswith("program."):
        while classes:
            if full_name(kind := classes.pop()) == subject._lineage_[0]:
                return kind
            classes += type.__subclasses__(kind)
    return theirs
