"""Loads the Python objects that a recipe names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.runtime.code_files import Imports, import_graph
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import callable_fingerprint, digest, file_fingerprint
from rlhf.runtime.process_settings import importing

PASSED = "<passed>"  # stands where a file would, for an object that a Python program handed over
_passed: dict[str, Any] = {}
_loaded: dict[Path, tuple[str | None, Imports]] = {}  # each file of users' code: its fingerprint, and its imports
_modules: dict[Path, ModuleType] = {}  # of the files that recipes named
_folders: set[str] = set()  # those that were added to sys.path


@contextmanager
def passing(objects: dict[str, Any]) -> Iterator[None]:
    """Inside the block, each key is an address that `load_object` knows."""
    outer = _passed.copy()  # a callback may evaluate something itself
    _passed.update(objects)
    try:
        yield
    finally:
        _passed.clear()
        _passed.update(outer)


def passed_object(address: str, argument: str) -> Any:
    if address not in _passed:
        raise InputError(f"{argument} was passed by a Python program. Run that program, or name a file of those rows.")
    return _passed[address]


def load_object(address: str, key: str) -> Any:
    """`key` is the recipe key that holds `address`, for messages."""
    source, _, name = address.rpartition(":")
    if address in _passed:
        return _passed[address]
    if source == PASSED:
        raise InputError(f"{key}: {name} was passed by a Python program. Run that program, or give it as file.py:name")
    if not source:
        raise InputError(f"{key}: {address!r} should look like file.py:name or package.module:name")
    module = load_module(source, key)
    if not hasattr(module, name):
        raise InputError(f"{key}: {source} defines no {name!r}")
    return getattr(module, name)


def load_module(source: str, key: str) -> ModuleType:
    """Import `file.py` or `package.module`. It runs again if it, or a file that it imports, has been edited since."""
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise InputError(f"{key}: there is no file {source}")
    _forget_edited()
    try:
        if source.endswith(".py"):
            return _run_file(Path(source).expanduser().resolve())
        if source in sys.modules:
            return sys.modules[source]
        with importing(source):
            return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error
    finally:
        for path, imports in import_graph(source).items():  # only now, as the code may have extended sys.path
            _loaded.setdefault(path, (file_fingerprint(path), imports))


def code_fingerprints(address: str) -> dict[str, str]:
    """Hash the user's code behind `file.py`, `package.module` or an object in either, by each file's path."""
    if address in _passed:
        return {address: callable_fingerprint(_passed[address])}
    source = address.rpartition(":")[0] or address
    return {str(path): value for path in import_graph(source) if (value := file_fingerprint(path))}


def code_fingerprint(address: str) -> str | None:
    """Hash all the user's code behind `address`, wherever it lies. None if there is none, as for `rlhf.tools`."""
    found = code_fingerprints(address)
    return digest(found.values()) if found else None


def _forget_edited() -> None:
    """Unload each edited file, and each file that imports one."""
    importlib.invalidate_caches()
    stale = {path for path, (fingerprint, _) in _loaded.items() if file_fingerprint(path) != fingerprint}
    while stale:
        for path in stale:
            del _loaded[path]
            _modules.pop(path, None)
            with suppress(OSError):  # bytecode would pass for current after an edit within the same second
                Path(importlib.util.cache_from_source(str(path))).unlink()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and _file_of(module) in stale:
                _unload(name)
        stale = {path for path, (_, imports) in _loaded.items() if not stale.isdisjoint(imports.values())}


def _run_file(path: Path) -> ModuleType:
    _prefer_neighbours(path)
    if path in _modules:
        return _modules[path]
    if path in _loaded and _file_of(sys.modules.get(path.stem)) == path:  # a neighbour has imported it
        return sys.modules[path.stem]
    # Under its own name, a process that it spawns can import it. But a user's `math.py` must not replace `math`.
    found = PathFinder.find_spec(path.stem)
    is_free = path.stem.isidentifier() and path.stem not in sys.modules and path.stem not in sys.stdlib_module_names
    is_own = is_free and found is not None and found.origin == str(path)
    name = path.stem if is_own else f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with importing(name):
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # never from stale bytecode
    except BaseException:
        del sys.modules[name]
        raise
    _modules[path] = module
    return module


def _prefer_neighbours(path: Path) -> None:
    """Let the file import its own neighbours, though an earlier recipe's folder had files of the same names."""
    folder = str(path.parent)
    if folder not in sys.path or folder in _folders:
        _folders.add(folder)
        others = [entry for entry in sys.path if entry in _folders and entry != folder]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), folder, *others]
    for name, file in (item for imports in import_graph(str(path)).values() for item in imports.items()):
        if (other := _file_of(sys.modules.get(name))) in _loaded and other != file:
            _unload(name)


def _unload(name: str) -> None:
    module = sys.modules.pop(name)
    package, _, own = name.rpartition(".")
    if getattr(sys.modules.get(package), own, None) is module:  # `from package import module` would find it there
        delattr(sys.modules[package], own)


def _file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return _resolved(file) if isinstance(file, str) else None


@functools.cache
def _resolved(file: str) -> Path:
    return Path(file).resolve()
