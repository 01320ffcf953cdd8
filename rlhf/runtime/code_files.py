"""Finds the files that make up a user's code, by reading their imports and without running them."""

import ast
import functools
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

MAX_FILES = 200  # the nearest ones, as a library that is checked out for editing may have thousands
_OWN_PACKAGES = ("rlhf", "reward_server")

Imports = dict[str, Path]  # files by their module's name


def import_graph(source: str, folders: list[str]) -> dict[Path, Imports]:
    """Map the file of `source`, and each file of the user's that it leads to, to the ones that it imports.

    `source` is `file.py` or `package.module`, and `folders` its `sys.path`. Installed libraries are not followed.
    """
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        waiting = [("", path)] if path.is_file() else []
    else:
        waiting = list(reversed(_find(source, folders).items()))
    graph: dict[Path, Imports] = {}
    for name, path in waiting:
        if path not in graph and len(graph) < MAX_FILES:
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            found = (item for each in _imported(path.read_bytes(), package) for item in _find(each, folders).items())
            graph[path] = {module: file for module, file in found if not is_installed(file)}
            waiting += graph[path].items()
    return graph


@functools.cache
def is_users(file: str) -> bool:
    """True if `file` belongs neither to Python, nor to an installed library, nor to this toolkit."""
    path, root = Path(file).resolve(), Path(__file__).resolve().parents[2]
    return not is_installed(path) and not any(path.is_relative_to(root / name) for name in _OWN_PACKAGES)


def is_installed(path: Path) -> bool:
    """True if `path` belongs to Python or to a library in site-packages."""
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return any(path.is_relative_to(Path(folder).resolve()) for folder in folders)


def _find(name: str, folders: list[str]) -> Imports:
    """Return the source files of a dotted module and of the packages above it, as far as they exist."""
    parts, found = name.split("."), {}
    if parts[0] in _OWN_PACKAGES or parts[0] in sys.stdlib_module_names:
        return {}
    for depth, part in enumerate(parts, 1):
        if not part or not (spec := PathFinder.find_spec(part, folders)):
            break
        if spec.origin and spec.origin.endswith(".py"):
            found[".".join(parts[:depth])] = Path(spec.origin).resolve()
        folders = [str(Path(folder, part)) for folder in folders if spec.submodule_search_locations is not None]
    return found


@functools.lru_cache(MAX_FILES)
def _imported(code: bytes, package: str) -> list[str]:
    """Return every dotted name that `code` may import, also inside its functions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(dict.fromkeys(_names(ast.parse(code), package)))
    except (SyntaxError, ValueError):
        return []  # importing the file reports it


def _names(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (parent, node.module, alias.name))) for alias in node.names)
