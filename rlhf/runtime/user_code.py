"""Loads the Python objects that a recipe names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import os
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rlhf.runtime.code_files import Imports, import_graph, is_installed
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import callable_fingerprint, file_fingerprint
from rlhf.runtime.name_uses import code_objects
from rlhf.runtime.process_settings import importing

PASSED = "<passed>"  # stands where a file would, for an object that a Python program handed over
_passed: dict[str, Any] = {}
_loaded: dict[Path, tuple[str | None, Imports]] = {}  # each file of users' code: its fingerprint, and its imports
_stale: set[Path] = set()  # those that must run again before they are used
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
    importlib.invalidate_caches()
    try:
        _prefer_neighbours(source)
        _run_edited(_graph(source))
        if source.endswith(".py"):
            return _run_file(Path(source).expanduser().resolve())
        if source in sys.modules:
            return sys.modules[source]
        with importing(source):
            return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error
    finally:
        for path, imports in _graph(source).items():  # only now, as the code may have extended sys.path
            _loaded.setdefault(path, (file_fingerprint(path), imports))


def code_fingerprints(address: str) -> dict[str, str]:
    """Hash the user's code behind `file.py`, `package.module` or an object in either, by each file's path."""
    if address in _passed:
        return {address: callable_fingerprint(_passed[address])}
    source = address.rpartition(":")[0] or address
    return {str(path): value for path in _graph(source) if (value := file_fingerprint(path))}


def _graph(source: str) -> dict[Path, Imports]:
    return import_graph(source, _search_path(source))


def _search_path(source: str) -> list[str]:
    """Return `sys.path` for `source`: a file's folder comes after the program's own, and before other files'."""
    folder = _folder_of(source)
    if not folder or (folder in sys.path and folder not in _folders):
        return list(sys.path)
    others = [entry for entry in sys.path if entry in _folders and entry != folder]
    return [*(entry for entry in sys.path if entry not in _folders), folder, *others]


def _folder_of(source: str) -> str | None:
    return str(Path(source).expanduser().resolve().parent) if source.endswith(".py") else None


def _run_edited(graph: dict[Path, Imports]) -> None:
    """Bring up to date the files in `graph` that were edited since they ran, and those that import them."""
    edited = {path for path, (fingerprint, _) in _loaded.items() if file_fingerprint(path) != fingerprint}
    if not edited and not _stale and graph.keys() <= _loaded.keys():
        return
    modules = [(path, name) for name, one in list(sys.modules.items()) if (path := _file_of(one)) in graph]
    modules = [(path, name) for path, name in modules if name not in ("__main__", "__mp_main__")]
    edited |= {path for path, name in modules if path not in _loaded and _is_outdated(sys.modules[name], path)}
    imports = {path: found for path, (_, found) in _loaded.items()} | graph
    while edited := edited - _stale:
        _stale.update(edited)
        edited = {path for path, found in imports.items() if not _stale.isdisjoint(found.values())}
    for path in _stale & graph.keys():
        with suppress(OSError):  # bytecode would pass for current after an edit within the same second
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for path in filter(_stale.__contains__, _imported_first(graph)):
        own = _modules.pop(path, None)
        for name in (name for file, name in modules if file == path):
            if sys.modules[name] is own and not any(path in found.values() for found in graph.values()):
                _unload(name)
            else:
                _run_again(sys.modules[name], path)
        _loaded[path] = (file_fingerprint(path), graph[path])
        _stale.remove(path)


def _imported_first(graph: dict[Path, Imports]) -> Iterator[Path]:
    """Yield each file after those that it imports, as far as cycles allow."""
    waiting = dict(graph)

    def after_imports(path: Path) -> Iterator[Path]:
        if path in waiting:
            for file in waiting.pop(path).values():
                yield from after_imports(file)
            yield path

    for path in graph:
        yield from after_imports(path)


def _is_outdated(module: ModuleType, path: Path) -> bool:
    """True if the program imported `module` itself, and its bytecode shows that the file was edited since."""
    if is_installed(path) or not isinstance(vars(module).get("__loader__"), SourceFileLoader):  # pytest's rewrites it
        return False
    cached = Path(importlib.util.cache_from_source(str(path)))
    if not sys.dont_write_bytecode and os.access(cached.parent, os.W_OK):  # then the import left its stamp there
        with suppress(OSError, struct.error):
            flags, *stamp = struct.unpack_from("<3I", cached.read_bytes(), 4)  # PEP 552
            if not flags and stamp != [int(path.stat().st_mtime) % 2**32, path.stat().st_size]:
                return True
    current = set(code_objects(_compiled(path)))
    codes = [one.__code__ for one in vars(module).values() if isinstance(one, FunctionType)]
    return any(code not in current for code in codes if _resolved(code.co_filename) == path)


def _run_again(module: ModuleType, path: Path) -> None:
    """Run the file in its old module, which the program may hold, and may pass to `importlib.reload`."""
    code, names = _compiled(path), vars(module)
    for name in list(names):  # a function that was removed must not be found
        if not name.startswith("__") and f"{module.__name__}.{name}" not in sys.modules:
            del names[name]
    with importing(module.__name__):
        exec(code, names)


def _compiled(path: Path) -> CodeType:
    return compile(path.read_bytes(), path, "exec", dont_inherit=True)  # never from stale bytecode


def _run_file(path: Path) -> ModuleType:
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
            exec(_compiled(path), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _modules[path] = module
    return module


def _prefer_neighbours(source: str) -> None:
    """Let a file import its own neighbours, though an earlier recipe's folder had files of the same names."""
    if not (folder := _folder_of(source)):
        return
    is_new, sys.path[:] = folder not in sys.path, _search_path(source)
    if is_new:
        _folders.add(folder)
    for name, file in (item for imports in _graph(source).values() for item in imports.items()):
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
