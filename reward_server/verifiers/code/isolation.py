"""Reads from the tests' text whether they can run apart from the program, and what they patch.

It is settled before the program runs, so that no response can have its problem refused.
"""

import ast
from collections.abc import Iterator

from reward_server.verifiers.code.names import Code, dotted
from reward_server.verifiers.code.suite import SOLUTION

_PROGRAM = (SOLUTION, "__main__", "__name__")
_RELAYED = ("sys.stdout", "sys.stderr")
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


def patches(tests: Code, imported: dict[str, str], targets: set[str]) -> tuple[list[str], str]:
    """The libraries' names that the tests replace; and if one is the program's instead, a reason to refuse them."""
    found = set()
    for path, is_text in _replaced(tests):
        first, dot, rest = path.partition(".")
        path = imported[first] + dot + rest if first in imported and not is_text else path
        if not path or first in targets or path.partition(".")[0] in _PROGRAM:
            return [], f"patch the program's internals ({path or 'by a computed name'})"
        if (is_text or first in imported) and dot:
            found.add(path)
    return sorted(found.difference(_RELAYED)), ""


def _replaced(tests: Code) -> Iterator[tuple[str, bool]]:
    """Each dotted name, and whether it was given as text. It is empty if only running the tests would tell."""
    for node in tests.every(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and dotted(node):
            yield dotted(node), False
    for call in tests.every(ast.Call):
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


def obstacle(tests: Code, imported: dict[str, str], targets: set[str], is_test_file: bool) -> str:
    for node in tests.every(ast.Attribute | ast.Name):
        first, dot, rest = dotted(node).partition(".")
        if reason := _REASON_BY_NAME.get(imported.get(first, first) + dot + rest):
            return reason
    for base in (base for node in tests.every(ast.ClassDef) for base in node.bases):
        if dotted(base) in targets or _is_imported(tests, base):
            return "derive a class from one of the program's"
    if any(dotted(node) in targets or _is_imported(tests, node) for node in _class_machinery(tests)):
        return "build a class with the program's decorators, descriptors or metaclass, or match on its classes"
    if {name for node in tests.every(ast.Global) for name in node.names} & targets:
        return "set the program's variables"
    if is_test_file and ({"eval", "exec"} & tests.used) - tests.bound:
        return "run text that the program may have written"
    return "read the program's source" if f"{SOLUTION}.py" in _texts(tests) else ""


def beyond_the_sandbox(tests: Code, starter: Code, patched: list[str]) -> str:
    """Returns what the tests call or the row's own code imports, if no program may use it and no test replaces it."""
    calls = {tests.resolved(call.func) for call in tests.every(ast.Call)}
    used = {path for path in calls if not path.endswith(("Error", "Expired", "CompletedProcess"))}
    used.update(starter.imported.values())
    for need, prefixes in _FORBIDDEN.items():
        if any(path.startswith(prefixes) for path in used) and not any(path.startswith(prefixes) for path in patched):
            return need
    return ""


def _is_imported(tests: Code, node: ast.AST) -> bool:
    return tests.resolved(node).startswith(f"{SOLUTION}.")


def _class_machinery(tests: Code) -> Iterator[ast.expr]:
    """Yields the functions and classes that Python itself applies to the tests' classes, or matches against."""
    used = [node.cls for node in tests.every(ast.MatchClass)]
    for node in tests.every(ast.ClassDef):
        used += [*node.decorator_list, *(keyword.value for keyword in node.keywords)]
        if not any(getattr(member, "name", "").startswith("test") for member in node.body):
            for member in node.body:
                used += [member.value] if isinstance(member, ast.Assign) else getattr(member, "decorator_list", [])
    return (node.func if isinstance(node, ast.Call) else node for node in used)


def _texts(tests: Code) -> set[object]:
    return {given.value for call in tests.every(ast.Call) for given in call.args if isinstance(given, ast.Constant)}
