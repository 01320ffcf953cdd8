"""Reads and rewrites the syntax tree of a problem's tests. This runs in the worker, which never executes them.

It finds which names the tests need and whether they can run apart from the program. All of that is settled before the
program runs, so that no response can get its problem refused.
"""

import ast
import builtins
import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.verifiers.code.records import BEFORE, CASE, CLOSE, INSPECT, SOLUTION
from reward_server.verifiers.code.source import parse

BUILTINS = {*dir(builtins), "__file__"}


class ParsedCode:
    """Parsed Python source, with the names it binds, uses and imports. It is walked once, as tests can be megabytes."""

    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self.nodes = [node for node in ast.walk(self.tree) if not isinstance(node, ast.Constant | ast.expr_context)]

    def nodes_of(self, kind: Any) -> list[Any]:
        """Return all the nodes of a class, or of a union of classes. Constants are left out."""
        return [node for node in self.nodes if isinstance(node, kind)]

    @cached_property
    def bound(self) -> set[str]:
        """Return the names that are assigned, defined, imported or taken as parameters, in any scope."""
        names = set()
        for node in self.nodes:
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                    names.add(name)
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    names.add(name)
                case ast.alias(name, alias):
                    names.add(alias or name.partition(".")[0])
        return names

    @cached_property
    def used(self) -> set[str]:
        """Return every bare name that appears, whether it is read or assigned."""
        return {node.id for node in self.nodes_of(ast.Name)}

    @cached_property
    def owners(self) -> set[str]:
        """Return the names whose attributes are used: `a` for `a.b`."""
        return {node.value.id for node in self.nodes_of(ast.Attribute) if isinstance(node.value, ast.Name)}

    @cached_property
    def called(self) -> set[str]:
        """Return the last part of each called name: `c` for `a.b.c()`."""
        return {dotted(call.func).rpartition(".")[2] for call in self.nodes_of(ast.Call)}

    @cached_property
    def stubs(self) -> set[str]:
        """Return the names of the top-level functions that have no real body, such as only a docstring or `pass`."""
        functions = [node for node in self.tree.body if isinstance(node, ast.FunctionDef)]
        return {
            node.name for node in functions if all(isinstance(s, ast.Pass | ast.Expr | ast.Raise) for s in node.body)
        }

    @cached_property
    def imported(self) -> dict[str, str]:
        """Map each name that an import binds to its full dotted path. A star import maps `module.*` to itself."""
        found = {}
        for node in self.nodes_of(ast.Import | ast.ImportFrom):
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    path = f"{node.module}.{alias.name}"
                    found[path if alias.name == "*" else alias.asname or alias.name] = path
                else:
                    top = alias.name.partition(".")[0]
                    found[alias.asname or top] = alias.name if alias.asname else top
        return found

    def resolved(self, node: ast.AST) -> str:
        """Return an expression's dotted name with its import alias expanded: `numpy.sum` for `np.sum`."""
        first, dot, rest = dotted(node).partition(".")
        return self.imported.get(first, first) + dot + rest

    def from_solution(self) -> set[str]:
        """Return the names that the code takes from the module `solution`."""
        paths = [*self.imported.values(), *map(self.resolved, self.nodes_of(ast.Attribute))]
        return {path.split(".")[1] for path in paths if path.startswith(f"{SOLUTION}.")} - {"*"}

    def required_imports(self) -> Iterator[str]:
        """Yield the source of each import of a library, except those in a `try` block that has a handler.

        A call to `pytest.importorskip` counts as an import.
        """
        optional = {id(node) for attempt in self.nodes_of(ast.Try) if attempt.handlers for node in attempt.body}
        for node in self.nodes_of(ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            if id(node) not in optional and not {SOLUTION, "__future__"} & set(modules):
                yield ast.unparse(node)
        for call in self.nodes_of(ast.Call):
            match call:
                case ast.Call(ast.Attribute(attr="importorskip"), [ast.Constant(str(module)), *_]):
                    yield f"__import__({module!r})"


def dotted(node: ast.AST) -> str:
    """Return the text of an expression of the form `a.b.c`, or "" for any other expression."""
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


# Whether the tests can run apart from the program

_PROGRAM_MODULES = (SOLUTION, "__main__", "__name__")
_RELAYED_STREAMS = ("sys.stdout", "sys.stderr")
# Each thing that tests can do only in the program's own process, with the names that give it away.
_REASONS = {
    "read the program's source": "inspect.getsource inspect.signature inspect.getfullargspec importlib.reload runpy",
    "unpickle what the program may have written": "pickle.load pickle.loads joblib.load pandas.read_pickle shelve",
    "watch the program's logs or warnings": "self.assertLogs self.assertWarns self.assertWarnsRegex pytest.warns "
    "pytest.deprecated_call caplog recwarn",
    "look at the program's current figure": "matplotlib.pyplot.gca matplotlib.pyplot.gcf matplotlib.pyplot.get_fignums",
    "watch the program's objects being freed": "weakref.ref weakref.finalize gc.collect",
}
_FORBIDDEN = {
    "another process": ("subprocess", "multiprocessing", "concurrent.futures.ProcessPoolExecutor", "os.system"),
    "a package's data set": ("sklearn.datasets.load_", "seaborn.load_dataset", "nltk.corpus"),
}
_REASON_BY_NAME = {name: reason for reason, names in _REASONS.items() for name in names.split()}


def find_patches(tests: ParsedCode, imported: dict[str, str], targets: set[str]) -> tuple[list[str], str]:
    """Return the dotted library names that the tests patch, and why they need the program's own process, or "".

    They need it if they patch a name that is computed as they run, or one of the program's, such as the `targets` that
    it must define. The list is then empty. `imported` maps each imported name to its full dotted path.
    """
    found = set()
    for path, is_text in _patched_names(tests):
        first, dot, rest = path.partition(".")
        path = imported[first] + dot + rest if first in imported and not is_text else path
        if not path or first in targets or path.partition(".")[0] in _PROGRAM_MODULES:
            return [], f"patch the program's internals ({path or 'by a computed name'})"
        if (is_text or first in imported) and dot:
            found.add(path)
    return sorted(found.difference(_RELAYED_STREAMS)), ""


def _patched_names(tests: ParsedCode) -> Iterator[tuple[str, bool]]:
    """Yield each dotted name that the tests assign or patch ("" if computed), and whether it was given as a string."""
    for node in tests.nodes_of(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and dotted(node):
            yield dotted(node), False
    for call in tests.nodes_of(ast.Call):
        function = "." + tests.resolved(call.func)
        is_patch = function.endswith(("mock.patch", "mocker.patch")) or function == ".patch"
        if not (is_patch or function.endswith((".patch.object", ".setattr", ".patch.multiple"))):
            continue
        match call.args:
            case [ast.Constant(str(owner)), *_] if function.endswith(".multiple"):
                yield from ((f"{owner}.{keyword.arg}", True) for keyword in call.keywords)
            case [ast.Constant(str(path)), *_]:
                yield path, True
            case [owner, ast.Constant(str(attribute)), *_] if not is_patch and dotted(owner):
                yield f"{dotted(owner)}.{attribute}", False
            case _ if function != ".setattr":
                yield "", True


def inseparable_reason(tests: ParsedCode, imported: dict[str, str], targets: set[str], is_test_file: bool) -> str:
    """Return what the tests do, other than patching, that needs the program in their own process, or "" if nothing.

    `imported` maps each imported name to its full dotted path, and `targets` are the names that the program must
    define. `is_test_file` says that the tests are written for pytest or unittest.
    """
    for node in tests.nodes_of(ast.Attribute | ast.Name):
        first, dot, rest = dotted(node).partition(".")
        if reason := _REASON_BY_NAME.get(imported.get(first, first) + dot + rest):
            return reason
    for base in (base for node in tests.nodes_of(ast.ClassDef) for base in node.bases):
        if dotted(base) in targets or _is_from_solution(tests, base):
            return "derive a class from one of the program's"
    if any(dotted(node) in targets or _is_from_solution(tests, node) for node in _class_machinery(tests)):
        return "build a class with the program's decorators, descriptors or metaclass, or match on its classes"
    if {name for node in tests.nodes_of(ast.Global) for name in node.names} & targets:
        return "set the program's variables"
    if is_test_file and ({"eval", "exec"} & tests.used) - tests.bound:
        return "run text that the program may have written"
    return "read the program's source" if f"{SOLUTION}.py" in _constant_arguments(tests) else ""


def forbidden_need(tests: ParsedCode, starter: ParsedCode, patched: list[str]) -> str:
    """Return what the tests or starter code need that the sandbox forbids, such as "another process", or "".

    `patched` are the dotted names that the tests replace. A need does not count if one of its functions is among them.
    """
    calls = {tests.resolved(call.func) for call in tests.nodes_of(ast.Call)}
    used = {path for path in calls if not path.endswith(("Error", "Expired", "CompletedProcess"))}
    used.update(starter.imported.values())
    for need, prefixes in _FORBIDDEN.items():
        if any(path.startswith(prefixes) for path in used) and not any(path.startswith(prefixes) for path in patched):
            return need
    return ""


def _is_from_solution(tests: ParsedCode, node: ast.AST) -> bool:
    """Return True if an expression names something imported from the module `solution`."""
    return tests.resolved(node).startswith(f"{SOLUTION}.")


def _class_machinery(tests: ParsedCode) -> Iterator[ast.expr]:
    """Yield the decorators, descriptors and metaclasses of the tests' classes, and the classes in `match` patterns."""
    used = [node.cls for node in tests.nodes_of(ast.MatchClass)]
    for node in tests.nodes_of(ast.ClassDef):
        used += [*node.decorator_list, *(keyword.value for keyword in node.keywords)]
        if not any(getattr(member, "name", "").startswith("test") for member in node.body):
            for member in node.body:
                used += [member.value] if isinstance(member, ast.Assign) else getattr(member, "decorator_list", [])
    return (node.func if isinstance(node, ast.Call) else node for node in used)


def _constant_arguments(tests: ParsedCode) -> set[object]:
    """Return the constants that the tests pass as positional arguments."""
    return {given.value for call in tests.nodes_of(ast.Call) for given in call.args if isinstance(given, ast.Constant)}


# Rewriting the tests

_EQUALITY = re.compile(r"self\.assert(List|Dict|Set|Tuple|Sequence|Count|Almost)?Equal")
_INTROSPECTING_BUILTINS = {"type", "callable", "vars", "dir", "hash", "hasattr", "getattr", "issubclass"}
_INTROSPECTING_FUNCTIONS = {
    *(f"inspect.{name}" for name in dir(inspect) if name.startswith("is")),
    *(f"dataclasses.{name}" for name in dataclasses.__all__ if name.islower() and name not in ("dataclass", "field")),
    *("inspect.getdoc", "inspect.getmembers", "inspect.getmro", "asyncio.iscoroutinefunction", "typing.get_type_hints"),
    *("pickle.dumps", "json.dumps", "sys.getsizeof", "os.fspath"),
}


def evaluate_expected_first(tests: ParsedCode, targets: set[str]) -> None:
    """Rewrite each equality whose expected side reads an argument of the call, so that this side is evaluated first.

    Otherwise `f(xs) == sorted(xs)` would pass for a program that empties `xs`.
    """
    for node in tests.nodes_of(ast.Compare):
        if [type(operator) for operator in node.ops] == [ast.Eq]:
            node.left, node.comparators[0] = _expected_first(node.left, node.comparators[0], targets)
    for call in tests.nodes_of(ast.Call):
        if _EQUALITY.fullmatch(dotted(call.func)) and call.args[1:]:
            call.args[:2] = _expected_first(call.args[0], call.args[1], targets)


def _expected_first(first: ast.expr, second: ast.expr, targets: set[str]) -> tuple[ast.expr, ast.expr]:
    """Return an equality's two sides, as (snapshot of the expected side, call) if the call could change the former.

    That is so if the expected side reads an argument passed to one of the program's `targets`. Otherwise the sides are
    returned unchanged.
    """
    for result, expected in ((first, second), (second, first)):
        given = [
            value
            for call in _target_calls(result, targets)
            for value in (*call.args, *(k.value for k in call.keywords))
        ]
        passed = {dotted(value) for value in given} - {""}
        reads = {dotted(node) for node in ast.walk(expected) if isinstance(node, ast.expr)}
        if passed & reads and not _target_calls(expected, targets):
            return ast.Call(ast.Name(BEFORE), [expected], []), result
    return first, second


def _target_calls(side: ast.expr, targets: set[str]) -> list[ast.Call]:
    """Return the calls to the program's `targets` within an expression."""
    calls = (node for node in ast.walk(side) if isinstance(node, ast.Call))
    return [
        call
        for call in calls
        if (call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)) in targets
    ]


def redirect_introspection(tests: ParsedCode, targets: set[str]) -> None:
    """Rewrite `type(x)`, `x.__doc__`, `asdict(x)` and the like in the tests to go through `guarded.inspected`.

    Python answers most of these without calling a special method, so it would describe a proxy and not its object.
    """
    rewriter = _IntrospectionRewriter(tests, _INTROSPECTING_BUILTINS - tests.bound - targets)
    names_a_function = any(map(rewriter.function_name, tests.nodes_of(ast.Name | ast.Attribute)))
    if names_a_function or any(map(_reads_dunder, tests.nodes_of(ast.Attribute))):  # a visit is slow on large tests
        rewriter.visit(tests.tree)


def _reads_dunder(node: ast.Attribute) -> bool:
    """Return True if the node reads a dunder attribute, such as `x.__doc__`."""
    return node.attr.startswith("__") and node.attr.endswith("__") and isinstance(node.ctx, ast.Load)


class _IntrospectionRewriter(ast.NodeTransformer):
    """Wraps the tests' introspection functions, and their reads of dunder attributes, in calls to INSPECT."""

    def __init__(self, tests: ParsedCode, builtins: set[str]) -> None:
        self._tests, self._builtins = tests, builtins

    def function_name(self, function: ast.expr) -> str:
        """Return the full name of the introspection function that an expression names, or "" if it names none."""
        if dotted(function) in self._builtins:
            return f"builtins.{dotted(function)}"
        return name if (name := self._tests.resolved(function)) in _INTROSPECTING_FUNCTIONS else ""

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
        if not _reads_dunder(node):
            return node
        function = ast.Call(ast.Name(INSPECT), [ast.Constant("builtins.getattr"), ast.Name("getattr")], [])
        return ast.Call(function, [node.value, ast.Constant(node.attr)], [])

    def _redirected(self, function: ast.expr) -> ast.expr:
        name = self.function_name(function)
        return ast.Call(ast.Name(INSPECT), [ast.Constant(name), function], []) if name else function


def mark_cases(body: list[ast.stmt], source: str, asserting: set[str]) -> int:
    """In place, wrap each asserting statement of `body` in a `with` block that reports it. Return their number.

    `asserting` names the helper functions whose calls count as asserts. A case's label is its first line in `source`.
    """
    cases, lines = 0, source.split("\n")
    for index, statement in enumerate(body):
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and has_assert(statement, asserting):
            label = "".join(lines[statement.lineno - 1 : statement.lineno]).strip()[:120]
            report = ast.withitem(ast.Call(ast.Name(CASE), [ast.Constant(label)], []))
            body[index] = ast.With([report], [statement], lineno=statement.lineno)
            cases += 1
    return cases


def has_assert(statement: ast.AST, asserting: set[str]) -> bool:
    """Return True if a statement holds a non-constant `assert`, or calls a function named in `asserting`."""
    return any(
        (isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant))
        or (isinstance(node, ast.Call) and dotted(node.func) in asserting)
        for node in ast.walk(statement)
    )


def loosen_floats(tests: ParsedCode) -> None:
    """Rewrite `assert f(x) == value` to compare floats within the tolerance, for LeetCodeDataset's tests.

    Their expected values are what one solution returned, to the last bit, even when that was None. Raises
    InvalidReference if every test only expects None.
    """
    asserts, expect_none = tests.nodes_of(ast.Assert), 0
    for node in asserts:
        match node.test:
            case ast.Compare(ast.Call(args=args, keywords=keywords), [ast.Eq() | ast.Is()], [ast.Constant(None)]):
                expect_none += not any(isinstance(given, ast.Name) for given in [*args, *(k.value for k in keywords)])
            case ast.Compare(ast.Call() as call, [ast.Eq()], [expected]):
                node.test = ast.Call(ast.Name(CLOSE), [call, expected], [])
    if asserts and expect_none == len(asserts):
        raise InvalidReference("every test expects None and looks at nothing else, so an empty function would pass")
