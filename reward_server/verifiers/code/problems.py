"""Reads a reference into one of two kinds of problem: functions to call, or a script to feed."""

import ast
import builtins
import json
import sys
from dataclasses import dataclass
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.verifiers.code.examiner import CASE, SAME_JSON
from reward_server.verifiers.code.source import parse

# Solutions in the style of LeetCode use these without importing them.
_USUAL_IMPORTS = "".join(
    f"import {module}\nfrom {module} import *\n"
    for module in ("string", "math", "bisect", "heapq", "itertools", "functools", "typing", "collections", "builtins")
)


@dataclass(frozen=True)
class FunctionProblem:
    setup: str
    tests: str  # each case stands in a `with` block that reports it
    cases: int
    targets: list[str]  # the only names that come from the response
    imports: str  # for the program
    helpers: str = ""  # the prompt's code, if the tests use any of it


@dataclass(frozen=True)
class ScriptProblem:
    cases: list[tuple[str, str | None]]  # input, and expected output (None: any)


def read_problem(fields: dict[str, Any], prompt_code: str) -> FunctionProblem | ScriptProblem:
    try:
        if asserts := fields.get("asserts") or fields.get("test_list") or fields.get("assert_case"):
            setup = "\n".join(_lines(fields.get(key, "")) for key in ("setup", "test_imports", "test_setup_code"))
            return _from_asserts(_texts(asserts), setup, prompt_code, fields.get("entry_point"))
        if fields.get("test") and "entry_point" in fields:
            return _from_check(_lines(fields["test"]), str(fields["entry_point"]), prompt_code)
        if fields.get("inputs"):
            return _from_pairs(fields["inputs"], fields.get("outputs"), fields.get("fn_name"))
    except SyntaxError as error:
        raise InvalidReference(f"the tests are not Python: {error}") from error
    raise InvalidReference("no tests: give `test` and `entry_point`, `asserts`, or `inputs` and `outputs`")


def _texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidReference("tests and their setup must be text")
    return texts


def _lines(value: Any) -> str:
    return "\n".join(_texts(value))


def _name(text: Any) -> str:
    name = str(text).removeprefix("Solution().")
    if not name.isidentifier():
        raise InvalidReference(f"{text!r} is not a function's name")
    return name


def _from_check(test: str, entry_point: str, prompt_code: str) -> FunctionProblem:
    target, tree = _name(entry_point), parse(test)
    check = next((node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check:
        cases = _mark_cases(check.body, test)
        tree.body += parse(f"check({target})").body
    else:
        cases = _mark_cases(tree.body, test)
    imports, names = _unknown_names(tree, parse(""))
    if unknown := names - {target} - _bound(parse(prompt_code)):
        raise InvalidReference(f"the tests use {', '.join(sorted(unknown))}, which the prompt does not define")
    usual, helpers = _USUAL_IMPORTS if "." in entry_point else "", prompt_code if names - {target} else ""
    return FunctionProblem(imports, ast.unparse(tree), cases, [target], usual, helpers)


def _from_asserts(asserts: list[str], setup: str, prompt_code: str, entry_point: Any) -> FunctionProblem:
    source = "\n".join(asserts)
    tree, given = parse(source), parse(setup)
    imports, names = _unknown_names(tree, given)
    prompt = parse(prompt_code)
    # A stand-in can only be called, so `np.pi` without its import fails whatever the program is.
    undefined = (names & _owners(tree)) - _bound(prompt) - {call.func.id for call in _calls(tree, names)}
    if undefined and "*" not in _bound(tree) | _bound(given) | _bound(prompt):
        raise InvalidReference(f"the tests use {min(undefined)}, which the prompt or the setup must import or define")
    stubs = {node.name for node in prompt.body if isinstance(node, ast.FunctionDef) and _is_stub(node)}
    targets = {_name(entry_point)} if entry_point else (names - (_bound(prompt) - stubs)) or names or _shadowed(tree)
    for call in _calls(tree, names - (_bound(prompt) - stubs) | targets):
        if inner := {other.func.id for other in _calls(call, targets)} - {call.func.id}:
            raise InvalidReference(f"{call.func.id} judges {inner.pop()}, so the prompt or the setup must define it")
    cases = _mark_cases(tree.body, source)
    if not cases:
        raise InvalidReference("the tests assert nothing")
    usual = _USUAL_IMPORTS if "Solution()" in source else ""
    helpers = prompt_code if names - targets else ""
    return FunctionProblem(
        f"{imports}\n{setup}", ast.unparse(tree), cases, sorted(targets), usual + _imports(given), helpers
    )


def _from_pairs(inputs: Any, outputs: Any, function: Any) -> FunctionProblem | ScriptProblem:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise InvalidReference("`inputs` and `outputs` must be lists of one length")
    if all(output is None for output in outputs):
        raise InvalidReference("no case expects an output")
    pairs = list(zip(inputs, outputs, strict=True))
    if not function:
        return ScriptProblem([(_stream(given), None if wanted is None else _stream(wanted)) for given, wanted in pairs])
    name = _name(function)
    tests = [
        f"with {CASE}('case {number}'): assert {SAME_JSON}({name}(*{_arguments(given)!r}), {wanted!r})"
        for number, (given, wanted) in enumerate(pairs, 1)
    ]
    return FunctionProblem("from math import inf, nan", "\n".join(tests), len(tests), [name], _USUAL_IMPORTS)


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


def _mark_cases(body: list[ast.stmt], source: str) -> int:
    """Wraps each statement that asserts something, so that its verdict is reported. Returns their number."""
    cases, lines = 0, source.split("\n")
    for index, statement in enumerate(body):
        asserts = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if not is_definition and any(not isinstance(node.test, ast.Constant) for node in asserts):
            label = "".join(lines[statement.lineno - 1 : statement.lineno]).strip()[:120]
            wrapper = parse(f"with {CASE}({label!r}): pass").body[0]
            assert isinstance(wrapper, ast.With)
            wrapper.body, body[index] = [statement], wrapper
            cases += 1
    return cases


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
    return names


def _unknown_names(tree: ast.Module, given: ast.Module) -> tuple[str, set[str]]:
    """Imports for the standard modules that the tests use without importing, and the other names nothing defines."""
    nodes, bound = list(ast.walk(tree)), _bound(tree) | _bound(given)
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - bound - {*dir(builtins), CASE, "Solution"}
    modules = names & _owners(tree) & sys.stdlib_module_names
    return "".join(f"import {module}\n" for module in modules), names - modules


def _owners(tree: ast.AST) -> set[str]:
    """The names that stand before a dot."""
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.value.id for node in attributes if isinstance(node.value, ast.Name)}


def _calls(tree: ast.AST, names: set[str]) -> list[Any]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id in names]


def _shadowed(tree: ast.Module) -> set[str]:
    """Where the tests call only built-in names, the innermost call is to the program: a task may be to write `sum`."""
    calls = _calls(tree.body[0], set(dir(builtins))) if tree.body and "Solution" not in ast.dump(tree) else []
    return {call.func.id for call in calls[-1:]}


def _is_stub(function: ast.FunctionDef) -> bool:
    return all(isinstance(statement, ast.Pass | ast.Expr | ast.Raise) for statement in function.body)


def _imports(tree: ast.Module) -> str:
    return "".join(f"{ast.unparse(node)}\n" for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
