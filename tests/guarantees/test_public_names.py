"""The tests in this folder outlive any redesign, because they use nothing private."""

import ast
import re
from pathlib import Path

import pytest

import rlhf

ROOT = Path(__file__).parents[2]
PUBLIC = {"rlhf", "reward_server", *(f"rlhf.{name}" for name in rlhf.__all__)}


def imported(path, seen):
    """The dotted names that a file imports, with those of the test helpers among them."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        for name in [f"{node.module}.{name}" for name in names] if isinstance(node, ast.ImportFrom) else names:
            yield name
            for module in (name, name.rpartition(".")[0]):
                helper = ROOT / f"{module.replace('.', '/')}.py"
                if module.startswith("tests.") and helper.is_file() and helper not in seen:
                    seen.add(helper)
                    yield from imported(helper, seen)


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.rglob("*.py")), ids=lambda path: path.name)
def test_only_public_names_are_imported_and_nothing_is_patched(path):
    ours = {name for name in imported(path, set()) if name.partition(".")[0] in ("rlhf", "reward_server")}
    assert ours <= PUBLIC
    assert not re.search(r"(setattr|patch)\(\s*.?(rlhf|reward_server)\b", path.read_text())
