"""Reads a data set's row into a `FunctionProblem` or a `ScriptProblem`, whichever layout its tests are stored in."""

import ast
import contextlib
import json
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeGuard

from reward_server.errors import InvalidReference
from reward_server.protocol import Item
from reward_server.verifiers.code.analysis import (
    BUILTINS,
    ParsedCode,
    dotted,
    evaluate_expected_first,
    find_patches,
    forbidden_need,
    has_assert,
    inseparable_reason,
    loosen_floats,
    mark_cases,
    redirect_introspection,
)
from reward_server.verifiers.code.program import ProgramSpec
from reward_server.verifiers.code.records import (
    CASE,
    CHECKER,
    SAME_JSON,
    SOLUTION,
    FunctionProblem,
    ScriptProblem,
)
from reward_server.verifiers.code.source import code_in_prompt, parse

# Solutions in the style of LeetCode use these without importing them.
_USUAL = ("string", "math", "bisect", "heapq", "itertools", "functools", "typing", "collections", "builtins")
_USUAL_IMPORTS = "".join(f"import {module}\nfrom {module} import *\n" for module in _USUAL)
_NUMBERS = {"inf", "nan"}  # as `repr` writes them into generated tests
_TEST_KEYS = ("test", "asserts", "test_list", "assert_case", "inputs")
_WRAPPER_KEYS = ("input_output", "test_cases", "tests")  # columns that hold a whole reference
_OUTPUT_KEYS = ("output", "expected_output", "expected", "stdout")


def read_fields(item: Item) -> dict[str, Any]:
    """Return an item's tests as one dictionary, with keys such as `test`, `asserts`, or `inputs` and `outputs`.

    They come from the reference, or from the row's columns if it is missing, or is text while the columns hold tests.
    In that case, text with an `assert` in it stands in for a missing `test` column.
    """
    columns = _present(item.metadata or {})
    reference = _decoded(item.reference)
    if isinstance(reference, dict):
        return _unwrapped(_present(reference))
    if reference is None or (
        isinstance(reference, str) and any(columns.get(key) for key in _TEST_KEYS + _WRAPPER_KEYS)
    ):
        is_the_test = isinstance(reference, str) and "test" not in columns and "assert" in reference
        return _unwrapped(columns | {"test": reference} if is_the_test else columns)
    others = {key: value for key, value in columns.items() if key not in _TEST_KEYS + _WRAPPER_KEYS}
    return _unwrapped(others | _as_fields(reference))


def starter_code(item: Item) -> str:
    """Return the code that a row gives both the program and its tests, as BigCodeBench does, or ""."""
    columns = item.metadata or {}
    keys = ("code_prompt", "prompt") if columns.get("entry_point") else ()
    return next((code_in_prompt(columns[key]) for key in keys if isinstance(columns.get(key), str)), "")


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}


def _decoded(value: Any) -> Any:
    """Parse text that holds a list or dictionary, as JSON or a Python literal. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return read(value.strip())
    return value


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields with any tests that are nested in one column, such as `input_output`, lifted to the top."""
    if isinstance(test := _decoded(fields.get("test")), dict | list):
        fields = {key: value for key, value in fields.items() if key != "test"} | _as_fields(test)
    elif not any(fields.get(key) for key in _TEST_KEYS) and (holder := next(filter(fields.get, _WRAPPER_KEYS), None)):
        fields = fields | _as_fields(_decoded(fields[holder]))
    if "stdin" in fields and "inputs" not in fields:
        fields = fields | {"inputs": fields["stdin"], "outputs": fields.get("stdout")}
    return fields


def _as_fields(tests: Any) -> dict[str, Any]:
    """Convert tests given as a dictionary, as source text, or as a list of asserts or cases, to fields."""
    if isinstance(tests, dict):
        return _present(tests)
    if isinstance(tests, str):
        return {"test": tests}
    if isinstance(tests, list) and all(isinstance(case, str) for case in tests):
        return {"test": "\n".join(tests)} if any("def test" in case for case in tests) else {"asserts": tests}
    if isinstance(tests, list) and all(isinstance(case, dict) for case in tests):
        return _from_cases(tests)
    raise InvalidReference(f"the tests must be an object, a list of cases or Python, not {tests!r:.60}")


def _from_cases(cases: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert a list of cases, each with an input and an output, to the fields `inputs`, `outputs` and `fn_name`."""
    fields: dict[str, Any] = {"inputs": [], "outputs": []}
    for number, case in enumerate(cases, 1):
        given = [case[key] for key in ("input", "stdin") if key in case]
        wanted = [case[key] for key in _OUTPUT_KEYS if key in case]
        if not (given and wanted):
            raise InvalidReference(f"case {number} needs `input` and `output`")
        fields["inputs"].append(given[0])
        fields["outputs"].append(wanted[0])
        notes = _decoded(case.get("metadata"))
        if name := case.get("fn_name") or (isinstance(notes, dict) and notes.get("func_name")):
            fields["fn_name"] = name
        fields["is_functional"] = (case.get("testtype") or case.get("type")) in ("functional", "function_call")
    return fields


def read_problem(fields: dict[str, Any], prompt_code: str, starter: str = "") -> FunctionProblem | ScriptProblem:
    """Build a problem from the fields that `read_fields` returned. Raise InvalidReference if they hold no valid tests.

    `prompt_code` is the Python found in the prompt, which may define helpers for the tests. `starter`, from a column of
    the row, replaces it. Unlike the prompt's code, it must run without error.
    """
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
    """Join a list of strings with newlines, or return a single string. Raise InvalidReference for anything else."""
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidReference("tests, their setup and a checker must be text")
    return "\n".join(texts)


def _function_name(text: Any) -> str:
    """Return the function name in an entry point such as `f` or `Solution().f`, or raise InvalidReference."""
    name = str(text).removeprefix("Solution().")
    if not name.isidentifier():
        raise InvalidReference(f"{text!r} is not a function's name")
    return name


@lru_cache(8)  # a group's responses share their tests, and long ones take longer to read than to run
def _from_python(asserts: str, test: str, setup: str, entry_point: str, prompt: str, starter: str) -> FunctionProblem:
    """Build a problem from tests that are Python source."""
    return _PythonTests(asserts, test, setup, starter or prompt).problem(entry_point, needs_given=bool(starter))


class _PythonTests:
    """Builds a `FunctionProblem` from asserts, a `check(candidate)`, a test script, or a pytest or unittest file.

    `given` is the problem's own code, from the prompt or the row. The main task is to tell which names the response
    must define (the targets) from those that the data should have supplied.
    """

    def __init__(self, asserts: str, test: str, setup: str, given: str) -> None:
        self._tests = ParsedCode(f"{asserts}\n{test}".lstrip("\n"))
        self._setup, self._given = ParsedCode(setup), ParsedCode(given)
        tests, self._has_test = self._tests, bool(test.strip())
        self._check = next(filter(_is_check, tests.tree.body), None) if self._has_test else None
        is_checked = self._check and "check" not in tests.called
        self._is_test_file = self._has_test and not is_checked and _is_test_file(tests)
        self._imported = self._given.imported | self._setup.imported | tests.imported
        # Find the names that the tests use and do not define. Standard modules, `inf` and `nan` are imported for them.
        free = (tests.used | self._setup.used) - tests.bound - self._setup.bound - BUILTINS
        if not self._is_test_file:
            free.discard("Solution")  # its methods may be written as functions
        self._modules = free & (tests.owners | self._setup.owners) & {*sys.stdlib_module_names, "pytest"}
        self._modules -= {name for name in self._given.bound if self._given.imported.get(name) != name}
        self._numbers = free & _NUMBERS - self._given.bound - tests.called
        self._free = free - self._modules - self._numbers
        self._is_assert_list = bool(asserts)

    def problem(self, entry_point: str, needs_given: bool) -> FunctionProblem:
        """Rewrite the tests to run in the harness, and return the problem. Raise InvalidReference if they cannot run.

        `entry_point` names the function under test, or is "". With `needs_given`, the problem's own code runs before
        the tests even if they use none of its names.
        """
        tests, given, setup = self._tests, self._given, self._setup
        entry = _function_name(entry_point) if entry_point else None
        unimported = self._unimported(entry)
        targets = unimported | tests.from_solution()
        is_leetcode = "." in entry_point
        evaluate_expected_first(tests, targets | ({self._check.args.args[0].arg} if self._check else set()))
        cases = self._finish_tests(entry, is_leetcode)

        patched, inseparable = find_patches(tests, self._imported, targets - self._assignable_classes(targets))
        inseparable = inseparable or inseparable_reason(tests, self._imported, targets, self._is_test_file)
        helpers = given.source if needs_given or self._free - unimported else ""
        imports = [*(f"import {name}" for name in self._modules), *(f"from math import {n}" for n in self._numbers)]
        paths = [*(self._imported if helpers else setup.imported | tests.imported).values(), *self._modules]
        libraries = {path.partition(".")[0] for path in paths + patched} | ({"pytest"} if self._is_test_file else set())
        prelude = f"{given.source}\n"
        if is_leetcode or ("Solution()" in tests.source and not self._is_test_file):
            # `from math import *` hides the built-in `pow`, which takes a modulus.
            prelude = f"{_USUAL_IMPORTS}{prelude}from builtins import pow\n"
        classes = [node for code in (given, setup, tests) for node in code.nodes_of(ast.ClassDef)]
        if lack := forbidden_need(tests, given if needs_given else ParsedCode(""), patched):
            raise InvalidReference(f"the problem needs {lack}, which the sandbox does not allow")

        known_callables = {entry} if self._is_test_file else unimported
        fetched = {name for name in targets - known_callables if self._is_value(name)}
        program_spec = ProgramSpec(
            prelude=_definitions(setup, ast.Import | ast.ImportFrom) + prelude + _definitions(setup, ast.ClassDef),
            targets=sorted(targets),
            records=sorted({node.name for node in classes if not _is_test_class(node)} - targets - {"Solution"}),
            attributes=frozenset(_attributes_used(tests)),
            keeps_numpy_scalars=bool(libraries & {"numpy", "pandas"}),
            keeps_sympy="sympy" in libraries,
            relays_output=self._is_test_file or "stdout" in tests.source,
        )
        redirect_introspection(tests, targets)  # last, as it hides the names that the steps above look for
        return FunctionProblem(
            program_spec,
            setup="\n".join([*imports, setup.source]),
            tests=ast.unparse(tests.tree),
            cases=cases,
            unimported=sorted(unimported),
            is_test_file=self._is_test_file,
            helpers=helpers,
            imports="\n".join([*setup.required_imports(), *tests.required_imports()]),
            libraries=libraries,
            fetched=fetched,
            patched=patched,
            inseparable=inseparable,
        )

    def _assignable_classes(self, targets: set[str]) -> set[str]:
        """Return the targets that are classes whose attributes a proxy can set, as in `Counter.total = 0`.

        There are none if the tests use `patch` or `setattr`.
        """
        if {"patch", "object", "setattr"} & self._tests.called:
            return set()
        return {name for name in targets if name[0].isupper()}

    def _is_value(self, name: str) -> bool:
        """Return True if a target is an exception class or a value that the tests use without calling it."""
        tests, setup = self._tests, self._setup
        aliases = {name} | {alias for alias, path in tests.imported.items() if path == f"{SOLUTION}.{name}"}
        is_used = aliases & (tests.used | setup.used) or name not in tests.imported
        return bool(is_used) and (name.endswith(("Error", "Exception")) or not aliases & (tests.called | setup.called))

    def _unimported(self, entry: str | None) -> set[str]:
        """Return the names that the response must define because the tests use them without defining or importing them.

        Raises InvalidReference if such a name is a helper, a module or an expected value, as the response could then
        choose how it is judged.
        """
        tests, free, given = self._tests, self._free, self._given
        called = tests.called | self._setup.called
        unknown = free - (given.bound - given.stubs)
        stars = [path for path in self._imported.values() if path.endswith("*") and path != f"{SOLUTION}.*"]
        if stars:  # the names that a star import brings are not the response's to define
            unknown -= {name for path in stars for name in _exports(path.removesuffix(".*"))}
        if entry and not self._is_assert_list:
            if (lacking := unknown - {entry}) and f"{SOLUTION}.*" not in self._imported:
                raise InvalidReference(f"the tests use {', '.join(sorted(lacking))}, which the prompt does not define")
            return unknown | {entry}
        # If the response supplied `np` for `np.isclose(...)`, it could make every test pass.
        if not stars and (modules := {name for name in (unknown & tests.owners) - called if name.islower()}):
            raise InvalidReference(f"the tests use {min(modules)}, which the prompt or the setup must import or define")
        if entry:
            targets = {entry}
        elif self._is_test_file or tests.from_solution():
            if unknown or tests.from_solution():
                return unknown
            return free & called
        elif self._check and not self._is_assert_list and "check" not in called:
            raise InvalidReference("`check(candidate)` needs an `entry_point`")
        else:
            targets = unknown or free or _redefined_builtin(tests)
            compared = {dotted(side) for node in tests.nodes_of(ast.Compare) for side in (node.left, *node.comparators)}
            if values := (targets & compared) - called:
                raise InvalidReference(f"the tests use {min(values)}, which the prompt or the setup must define")
        _refuse_judging_calls(tests, unknown | targets, targets)
        return targets

    def _finish_tests(self, entry: str | None, is_leetcode: bool) -> int:
        """Rewrite the tests' tree so that executing it runs and reports each case, and return the number of cases.

        A pytest or unittest file gives 0, as its tests are counted when they run. `entry` is the function to pass to
        `check(candidate)`. With `is_leetcode`, floats are compared within the tolerance. Raises InvalidReference if the
        tests assert nothing and are no test script for `entry`.
        """
        tests, body = self._tests, self._tests.tree.body
        if self._is_test_file:
            body[:] = [node for node in body if not _starts_a_runner(node)]
            return 0
        if is_leetcode:
            loosen_floats(tests)
        asserting = {node.name for node in tests.nodes_of(ast.FunctionDef) if has_assert(node, set())}
        cases = mark_cases(body, tests.source, asserting - {"check"} if self._check else asserting)
        if self._check:
            cases += mark_cases(self._check.body, tests.source, asserting)
            if entry and "check" not in tests.called:
                body += parse(f"check({entry})").body
        elif not (cases or (self._has_test and entry)):
            raise InvalidReference("the tests assert nothing")
        return cases


def _refuse_judging_calls(tests: ParsedCode, undefined: set[str], targets: set[str]) -> None:
    """Raise InvalidReference if an `undefined` function is called on a target's result, as in `is_right(add(1, 2))`.

    The response could define that function to accept anything. Capitalized names are taken for classes, and allowed.
    """
    for call in tests.nodes_of(ast.Call):
        if (outer := dotted(call.func)) in undefined and not outer[0].isupper():
            inside = {dotted(node.func) for node in ast.walk(call) if isinstance(node, ast.Call)}
            if inner := {name for name in inside & targets - {outer} if not name[0].isupper()}:
                raise InvalidReference(f"{outer} judges {min(inner)}, so the prompt or the setup must define it")


def _attributes_used(tests: ParsedCode) -> set[str]:
    """Return the attribute names that the tests use, including the methods behind `str`, `repr` and `format`."""
    shown = {"__str__", "__repr__", "__format__"} if tests.called & {"str", "repr", "format"} else set()
    return shown | {node.attr for node in tests.nodes_of(ast.Attribute)}


def _exports(module: str) -> list[str]:
    """Return the names that a common standard module defines, or none for any other module.

    The worker is not sandboxed, so it must not import whatever module the data names.
    """
    return dir(import_module(module)) if module in (*_USUAL, "operator", "random") else []


def _is_check(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    """Return True if a statement defines HumanEval's `check(candidate)`."""
    return isinstance(node, ast.FunctionDef) and node.name == "check" and len(node.args.args) == 1


def _is_test_class(node: ast.AST) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    has_tests = any(getattr(member, "name", "").startswith("test") for member in node.body)
    return any(dotted(base).endswith("TestCase") for base in node.bases) or (node.name.startswith("Test") and has_tests)


def _is_test_file(tests: ParsedCode) -> bool:
    """Return True if the code defines test functions or classes for pytest or unittest to collect."""
    functions = [node for node in tests.tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names = [node.name for node in functions if not (node.args.args and node.name in tests.called)]  # not helpers
    return any(name.startswith("test") for name in names) or any(map(_is_test_class, tests.tree.body))


def _starts_a_runner(node: ast.stmt) -> bool:
    """Return True if a statement is a call to `unittest.main` or `pytest.main`."""
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and dotted(call.func) in ("unittest.main", "pytest.main")


def _definitions(code: ParsedCode, kind: Any) -> str:
    """Return the source of the code's top-level statements that are of the node class `kind`."""
    return "".join(f"{ast.unparse(node)}\n" for node in code.tree.body if isinstance(node, kind))


def _redefined_builtin(tests: ParsedCode) -> set[str]:
    """Return the built-in name that the response is to define, for a task such as "write `sum`", as a set.

    It is the innermost built-in that the first test calls. The set is empty if there is none.
    """
    first = ast.walk(tests.tree.body[0]) if tests.tree.body and "Solution" not in tests.used else ()
    called = [name for node in first if isinstance(node, ast.Call) and (name := dotted(node.func)) in BUILTINS]
    return set(called[-1:])


def _from_pairs(fields: dict[str, Any]) -> FunctionProblem | ScriptProblem:
    """Build a problem from `inputs` and `outputs`: calls to a function if one is named, else runs of a script."""
    inputs, outputs, checker = fields["inputs"], fields.get("outputs"), _lines(fields.get("checker", ""))
    if checker and outputs is None and isinstance(inputs, list):
        outputs = [None] * len(inputs)
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise InvalidReference("`inputs` and `outputs` must be lists of one length")
    if not checker and all(output is None for output in outputs):
        raise InvalidReference("no case expects an output")
    pairs, imports = list(zip(inputs, outputs, strict=True)), "\n".join(ParsedCode(checker).required_imports())
    function = fields.get("fn_name") or fields.get("func_name")
    if not function and fields.get("is_functional"):
        function = fields.get("entry_point")
        if not function:
            raise InvalidReference("the cases call a function, but nothing names it: give `fn_name`")
    if not function:
        streams = [(_as_text(given), None if wanted is None else _as_text(wanted)) for given, wanted in pairs]
        return ScriptProblem(streams, checker, imports)
    name, tests = _function_name(function), []
    for number, (given, wanted) in enumerate(pairs, 1):
        call = f"{name}(*{_arguments(given)!r})"
        test = f"{CHECKER}({given!r}, {wanted!r}, {call})" if checker else f"{SAME_JSON}({call}, {wanted!r})"
        tests.append(f"with {CASE}('case {number}'): assert {test}")
    program_spec, setup = ProgramSpec(_USUAL_IMPORTS, [name], []), "from math import inf, nan"
    return FunctionProblem(program_spec, setup, "\n".join(tests), len(tests), [name], imports=imports, checker=checker)


def _as_text(value: Any) -> str:
    """Convert a case's input or output to text. A list gives one line for each element."""
    if isinstance(value, list):
        return "\n".join(map(str, value)) + "\n"
    return "" if value is None else str(value)


def _arguments(given: Any) -> list[Any]:
    """Return a case's input as a list of arguments. Text holds one JSON argument on each line."""
    if not isinstance(given, str):
        return given if isinstance(given, list) else [given]
    try:
        return [json.loads(line) for line in given.split("\n") if line.strip()]
    except ValueError as error:
        raise InvalidReference(f"an argument is not JSON: {error}") from error
