"""Reads a reference's fields into a problem."""

import ast
import json
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeGuard

from reward_server.errors import InvalidReference
from reward_server.verifiers.code import introspection, isolation
from reward_server.verifiers.code.expectations import expect_first
from reward_server.verifiers.code.names import BUILTINS, Code, dotted
from reward_server.verifiers.code.program import Brief
from reward_server.verifiers.code.source import parse
from reward_server.verifiers.code.suite import CASE, CHECKER, CLOSE, SAME_JSON, SOLUTION, FunctionProblem, ScriptProblem

# Solutions in the style of LeetCode use these without importing them.
_USUAL = ("string", "math", "bisect", "heapq", "itertools", "functools", "typing", "collections", "builtins")
_USUAL_IMPORTS = "".join(f"import {module}\nfrom {module} import *\n" for module in _USUAL)
_NUMBERS = {"inf", "nan"}  # as `repr` writes them into generated tests


def read_problem(fields: dict[str, Any], prompt_code: str, starter: str = "") -> FunctionProblem | ScriptProblem:
    """`starter`, from a column of the row, takes the place of the prompt's code, and must run."""
    try:
        asserts = fields.get("asserts") or fields.get("test_list") or fields.get("assert_case")
        if asserts or fields.get("test"):
            setup = "\n".join(_lines(fields.get(key, "")) for key in ("setup", "test_imports", "test_setup_code"))
            test, entry_point = _lines(fields.get("test", "")), str(fields.get("entry_point") or "")
            return _from_python(_lines(asserts or ""), test, setup, entry_point, prompt_code, starter)
        if fields.get("inputs"):
            return _from_pairs(fields)
    except SyntaxError as error:
        raise InvalidReference(f"the tests are not Python: {error}") from error
    raise InvalidReference("no tests: give `test`, `asserts`, `inputs` and `outputs`, or a list of cases")


def _lines(value: Any) -> str:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidReference("tests, their setup and a checker must be text")
    return "\n".join(texts)


def _name(text: Any) -> str:
    name = str(text).removeprefix("Solution().")
    if not name.isidentifier():
        raise InvalidReference(f"{text!r} is not a function's name")
    return name


@lru_cache(8)  # a group's responses share their tests, and long ones take longer to read than to run
def _from_python(asserts: str, test: str, setup: str, entry_point: str, prompt: str, starter: str) -> FunctionProblem:
    return _Reader(asserts, test, setup, starter or prompt).problem(entry_point, needs_given=bool(starter))


class _Reader:
    """Tests that are Python: asserts, a `check(candidate)`, a script, or a file for pytest or unittest."""

    def __init__(self, asserts: str, test: str, setup: str, given: str) -> None:
        self._tests, self._setup, self._given = Code(f"{asserts}\n{test}".lstrip("\n")), Code(setup), Code(given)
        tests, self._has_test = self._tests, bool(test.strip())
        self._check = next(filter(_is_check, tests.tree.body), None) if self._has_test else None
        is_checked = self._check and "check" not in tests.called
        self._is_test_file = self._has_test and not is_checked and _is_test_file(tests)
        self._imported = self._given.imported | self._setup.imported | tests.imported
        free = (tests.used | self._setup.used) - tests.bound - self._setup.bound - BUILTINS
        if not self._is_test_file:
            free.discard("Solution")  # its methods may be written as functions
        self._modules = free & (tests.owners | self._setup.owners) & {*sys.stdlib_module_names, "pytest"}
        self._modules -= {name for name in self._given.bound if self._given.imported.get(name) != name}
        self._numbers = free & _NUMBERS - self._given.bound - tests.called
        self._free = free - self._modules - self._numbers
        self._is_assert_list = bool(asserts)

    def problem(self, entry_point: str, needs_given: bool) -> FunctionProblem:
        tests, given, setup = self._tests, self._given, self._setup
        entry = _name(entry_point) if entry_point else None
        unimported = self._unimported(entry)
        targets = unimported | tests.from_solution()
        is_leetcode = "." in entry_point
        expect_first(tests, targets | ({self._check.args.args[0].arg} if self._check else set()))
        cases = self._finish_tests(entry, is_leetcode)
        patched, inseparable = isolation.patches(tests, self._imported, targets - self._classes_of(targets))
        inseparable = inseparable or isolation.obstacle(tests, self._imported, targets, self._is_test_file)
        helpers = given.source if needs_given or self._free - unimported else ""
        imports = [*(f"import {name}" for name in self._modules), *(f"from math import {n}" for n in self._numbers)]
        paths = [*(self._imported if helpers else setup.imported | tests.imported).values(), *self._modules]
        libraries = {path.partition(".")[0] for path in paths + patched} | ({"pytest"} if self._is_test_file else set())
        usual = is_leetcode or ("Solution()" in tests.source and not self._is_test_file)
        # A star from `math` hides the `pow` that takes a modulus.
        prelude = f"{_USUAL_IMPORTS}{given.source}\nfrom builtins import pow\n" if usual else f"{given.source}\n"
        classes = [node for code in (given, setup, tests) for node in code.every(ast.ClassDef)]
        if lack := isolation.beyond_the_sandbox(tests, given if needs_given else Code(""), patched):
            raise InvalidReference(f"the problem needs {lack}, which the sandbox does not allow")
        fetched = set(filter(self._is_value, targets - {entry} if self._is_test_file else targets - unimported))
        brief = Brief(
            prelude=_definitions(setup, ast.Import | ast.ImportFrom) + prelude + _definitions(setup, ast.ClassDef),
            targets=sorted(targets),
            records=sorted({node.name for node in classes if not _is_test_class(node)} - targets - {"Solution"}),
            attributes=frozenset(_looked_up(tests)),
            keeps_numpy_scalars=bool(libraries & {"numpy", "pandas"}),
            keeps_sympy="sympy" in libraries,
            relays_output=self._is_test_file or "stdout" in tests.source,
        )
        introspection.redirect(tests, targets)  # last, as it hides the names that the steps above look for
        return FunctionProblem(
            brief,
            setup="\n".join([*imports, setup.source]),
            tests=ast.unparse(tests.tree),
            cases=cases,
            unimported=sorted(unimported),
            is_test_file=self._is_test_file,
            helpers=helpers,
            needs="\n".join([*setup.needs(), *tests.needs()]),
            libraries=libraries,
            fetched=fetched,
            patched=patched,
            inseparable=inseparable,
        )

    def _classes_of(self, targets: set[str]) -> set[str]:
        """Those whose attributes the tests only assign, as in `Counter.total = 0`, which a stand-in passes on."""
        return set() if {"patch", "object", "setattr"} & self._tests.called else {n for n in targets if n[0].isupper()}

    def _is_value(self, name: str) -> bool:
        tests, setup = self._tests, self._setup
        aliases = {name} | {alias for alias, path in tests.imported.items() if path == f"{SOLUTION}.{name}"}
        is_used = aliases & (tests.used | setup.used) or name not in tests.imported
        return bool(is_used) and (name.endswith(("Error", "Exception")) or not aliases & (tests.called | setup.called))

    def _unimported(self, entry: str | None) -> set[str]:
        """The names that the tests use without defining or importing them, and that the response must supply."""
        tests, free, given = self._tests, self._free, self._given
        called = tests.called | self._setup.called
        unknown = free - (given.bound - given.stubs)
        stars = [path for path in self._imported.values() if path.endswith("*") and path != f"{SOLUTION}.*"]
        if stars:  # whatever they bring is not the program's to define
            unknown -= {name for path in stars for name in _exports(path.removesuffix(".*"))}
        if entry and not self._is_assert_list:
            if (lacking := unknown - {entry}) and f"{SOLUTION}.*" not in self._imported:
                raise InvalidReference(f"the tests use {', '.join(sorted(lacking))}, which the prompt does not define")
            return unknown | {entry}
        # A module that the program chose could pass anything, as `np.isclose` would.
        if not stars and (modules := {name for name in (unknown & tests.owners) - called if name.islower()}):
            raise InvalidReference(f"the tests use {min(modules)}, which the prompt or the setup must import or define")
        if entry:
            targets = {entry}
        elif self._is_test_file or tests.from_solution():
            return unknown or (set() if tests.from_solution() else free & called)
        elif self._check and not self._is_assert_list and "check" not in called:
            raise InvalidReference("`check(candidate)` needs an `entry_point`")
        else:
            targets = unknown or free or _shadowed(tests)
            compared = {dotted(side) for node in tests.every(ast.Compare) for side in (node.left, *node.comparators)}
            if values := (targets & compared) - called:
                raise InvalidReference(f"the tests use {min(values)}, which the prompt or the setup must define")
        for call in tests.every(ast.Call):
            if (outer := dotted(call.func)) in unknown | targets and not outer[0].isupper():
                inside = {dotted(node.func) for node in ast.walk(call) if isinstance(node, ast.Call)}
                if inner := {name for name in inside & targets - {outer} if not name[0].isupper()}:
                    raise InvalidReference(f"{outer} judges {min(inner)}, so the prompt or the setup must define it")
        return targets

    def _finish_tests(self, entry: str | None, is_leetcode: bool) -> int:
        """Edits their tree so that it can be run, and returns the number of its cases."""
        tests, body = self._tests, self._tests.tree.body
        if self._is_test_file:
            body[:] = [node for node in body if not _starts_a_runner(node)]
            return 0
        if is_leetcode:
            _loosen_floats(tests)
        asserting = {node.name for node in tests.every(ast.FunctionDef) if _asserts(node, set())}
        cases = _mark_cases(body, tests.source, asserting - {"check"} if self._check else asserting)
        if self._check:
            cases += _mark_cases(self._check.body, tests.source, asserting)
            if entry and "check" not in tests.called:
                body += parse(f"check({entry})").body
        elif not (cases or (self._has_test and entry)):
            raise InvalidReference("the tests assert nothing")
        return cases


def _looked_up(tests: Code) -> set[str]:
    """Returns the names of the attributes that the tests use, with the methods behind `str`, `repr` and `format`."""
    shown = {"__str__", "__repr__", "__format__"} if tests.called & {"str", "repr", "format"} else set()
    return shown | {node.attr for node in tests.every(ast.Attribute)}


def _exports(module: str) -> list[str]:
    """Only of the usual modules: outside the sandbox, nothing is imported on the data's word."""
    return dir(import_module(module)) if module in (*_USUAL, "operator", "random") else []


def _is_check(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    return isinstance(node, ast.FunctionDef) and node.name == "check" and len(node.args.args) == 1


def _is_test_class(node: ast.AST) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    has_tests = any(getattr(member, "name", "").startswith("test") for member in node.body)
    return any(dotted(base).endswith("TestCase") for base in node.bases) or (node.name.startswith("Test") and has_tests)


def _is_test_file(tests: Code) -> bool:
    functions = [node for node in tests.tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names = [node.name for node in functions if not (node.args.args and node.name in tests.called)]  # not helpers
    return any(name.startswith("test") for name in names) or any(map(_is_test_class, tests.tree.body))


def _starts_a_runner(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and dotted(call.func) in ("unittest.main", "pytest.main")


def _definitions(code: Code, kind: Any) -> str:
    return "".join(f"{ast.unparse(node)}\n" for node in code.tree.body if isinstance(node, kind))


def _shadowed(tests: Code) -> set[str]:
    """Where the tests call only built-in names, the innermost call is to the program: a task may be to write `sum`."""
    first = ast.walk(tests.tree.body[0]) if tests.tree.body and "Solution" not in tests.used else ()
    return set([name for node in first if isinstance(node, ast.Call) and (name := dotted(node.func)) in BUILTINS][-1:])


def _loosen_floats(tests: Code) -> None:
    """LeetCodeDataset's expected values are what one solution returned, to the last bit, even when that was None."""
    asserts, expect_none = tests.every(ast.Assert), 0
    for node in asserts:
        match node.test:
            case ast.Compare(ast.Call(args=args, keywords=keywords), [ast.Eq() | ast.Is()], [ast.Constant(None)]):
                expect_none += not any(isinstance(given, ast.Name) for given in [*args, *(k.value for k in keywords)])
            case ast.Compare(ast.Call() as call, [ast.Eq()], [expected]):
                node.test = ast.Call(ast.Name(CLOSE), [call, expected], [])
    if asserts and expect_none == len(asserts):
        raise InvalidReference("every test expects None and looks at nothing else, so an empty function would pass")


def _asserts(statement: ast.AST, asserting: set[str]) -> bool:
    return any(
        (isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant))
        or (isinstance(node, ast.Call) and dotted(node.func) in asserting)
        for node in ast.walk(statement)
    )


def _mark_cases(body: list[ast.stmt], source: str, asserting: set[str]) -> int:
    """Wraps each statement that asserts something, so that its verdict is reported. Returns their number."""
    cases, lines = 0, source.split("\n")
    for index, statement in enumerate(body):
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _asserts(statement, asserting):
            label = "".join(lines[statement.lineno - 1 : statement.lineno]).strip()[:120]
            report = ast.withitem(ast.Call(ast.Name(CASE), [ast.Constant(label)], []))
            body[index] = ast.With([report], [statement], lineno=statement.lineno)
            cases += 1
    return cases


def _from_pairs(fields: dict[str, Any]) -> FunctionProblem | ScriptProblem:
    inputs, outputs, checker = fields["inputs"], fields.get("outputs"), _lines(fields.get("checker", ""))
    if checker and outputs is None and isinstance(inputs, list):
        outputs = [None] * len(inputs)
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise InvalidReference("`inputs` and `outputs` must be lists of one length")
    if not checker and all(output is None for output in outputs):
        raise InvalidReference("no case expects an output")
    pairs, needs = list(zip(inputs, outputs, strict=True)), "\n".join(Code(checker).needs())
    function = (
        fields.get("fn_name") or fields.get("func_name") or (fields.get("is_functional") and fields.get("entry_point"))
    )
    if not function and fields.get("is_functional"):
        raise InvalidReference("the cases call a function, but nothing names it: give `fn_name`")
    if not function:
        streams = [(_stream(given), None if wanted is None else _stream(wanted)) for given, wanted in pairs]
        return ScriptProblem(streams, checker, needs)
    name, tests = _name(function), []
    for number, (given, wanted) in enumerate(pairs, 1):
        call = f"{name}(*{_arguments(given)!r})"
        test = f"{CHECKER}({given!r}, {wanted!r}, {call})" if checker else f"{SAME_JSON}({call}, {wanted!r})"
        tests.append(f"with {CASE}('case {number}'): assert {test}")
    brief, setup = Brief(_USUAL_IMPORTS, [name], []), "from math import inf, nan"
    return FunctionProblem(brief, setup, "\n".join(tests), len(tests), [name], needs=needs, checker=checker)


def _stream(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else "" if value is None else str(value)


def _arguments(given: Any) -> list[Any]:
    """A list of arguments, or text with one JSON argument a line."""
    if not isinstance(given, str):
        return given if isinstance(given, list) else [given]
    try:
        return [json.loads(line) for line in given.split("\n") if line.strip()]
    except ValueError as error:
        raise InvalidReference(f"an argument is not JSON: {error}") from error
