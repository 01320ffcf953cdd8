"""Loading of the Python objects that a recipe names as `file.py:name` or `package.module:name`.

A process such as a notebook may start many runs, so files that were edited in between are run again. Changes that user
code makes to the working directory or to PyTorch's defaults apply only while that code runs.
"""

import ast
import functools
import importlib
import importlib.util
import os
import signal
import struct
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import OWN_PACKAGES, callable_fingerprint, code_objects, file_fingerprint, is_installed

PASSED = "<passed>"  # replaces the file name in the address of an object that was passed to the Python API
MAX_FILES = 200  # of an import graph, nearest first; a library that is checked out for editing may have thousands

Imports = dict[str, Path]  # source files, by module name
ImportGraph = dict[Path, Imports]


class _LoadedFile(NamedTuple):
    """A file of user code, as it was when it last ran."""

    fingerprint: str | None
    imports: Imports


_passed: dict[str, Any] = {}
_loaded: dict[Path, _LoadedFile] = {}
_stale: set[Path] = set()  # files that must run again before they are used
_recipe_modules: dict[Path, ModuleType] = {}  # of the files that recipes named
_added_folders: set[str] = set()  # to sys.path
_settings_from_import: WeakKeyDictionary[ModuleType, dict[str, Any]] = WeakKeyDictionary()


@contextmanager
def passing(objects: dict[str, Any]) -> Iterator[None]:
    """Register Python objects by address inside the block, so that `load_object` and `passed_object` find them."""
    outer = _passed.copy()  # a callback may start a nested evaluation
    _passed.update(objects)
    try:
        yield
    finally:
        _passed.clear()
        _passed.update(outer)


def passed_object(address: str, argument: str) -> Any:
    """Return the object that `passing` registered under `address`, or raise an InputError that names `argument`."""
    if address not in _passed:
        raise InputError(f"{argument} was passed by a Python program. Run that program, or name a file of those rows.")
    return _passed[address]


def load_object(address: str, key: str) -> Any:
    """Import and return the object at `file.py:name` or `package.module:name`. Errors name the recipe key `key`."""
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
    """Import `file.py` or `package.module`, and run it again if it or a file that it imports was edited since."""
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise InputError(f"{key}: there is no file {source}")
    importlib.invalidate_caches()
    try:
        _prefer_sibling_files(source)
        _reload_edited(_import_graph(source))
        if source.endswith(".py"):
            return _import_file(Path(source).expanduser().resolve())
        if source in sys.modules:
            return sys.modules[source]
        with _isolating_import(source):
            return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error
    finally:
        for path, imports in _import_graph(source).items():  # found again, as the code may have extended sys.path
            _loaded.setdefault(path, _LoadedFile(file_fingerprint(path), imports))


def code_fingerprints(address: str) -> dict[str, str]:
    """Return a hash, by path, of each user file that a module or object address depends on."""
    if address in _passed:
        return {address: callable_fingerprint(_passed[address])}
    source = address.rpartition(":")[0] or address
    return {str(path): value for path in _import_graph(source) if (value := file_fingerprint(path))}


def _import_file(path: Path) -> ModuleType:
    """Return the module of a source file, and execute the file first unless it is already loaded."""
    if path in _recipe_modules:
        return _recipe_modules[path]
    if path in _loaded and _file_of(sys.modules.get(path.stem)) == path:  # a sibling file has imported it
        return sys.modules[path.stem]
    # Under its own name, a process that it spawns can import it. But a user's `math.py` must not replace `math`.
    found = PathFinder.find_spec(path.stem)
    is_free = path.stem.isidentifier() and path.stem not in sys.modules and path.stem not in sys.stdlib_module_names
    keeps_name = is_free and found is not None and found.origin == str(path)
    name = path.stem if keeps_name else f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _isolating_import(name):
            exec(_compile(path), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _recipe_modules[path] = module
    return module


def _prefer_sibling_files(source: str) -> None:
    """Put a file's folder on `sys.path`, and unload same-named modules that came from an earlier recipe's folder."""
    if not (folder := _folder_of(source)):
        return
    search_path = _search_path(source)
    if folder not in sys.path:
        _added_folders.add(folder)
    sys.path[:] = search_path
    for imports in _import_graph(source).values():
        for name, file in imports.items():
            current = _file_of(sys.modules.get(name))
            if current in _loaded and current != file:
                _unload(name)


def _search_path(source: str) -> list[str]:
    """Return the `sys.path` for `source`: the program's own entries, the file's folder, then other recipes' folders."""
    folder = _folder_of(source)
    if not folder or (folder in sys.path and folder not in _added_folders):
        return list(sys.path)
    programs = [entry for entry in sys.path if entry not in _added_folders]
    others = [entry for entry in sys.path if entry in _added_folders and entry != folder]
    return [*programs, folder, *others]


def _folder_of(source: str) -> str | None:
    return str(Path(source).expanduser().resolve().parent) if source.endswith(".py") else None


def _import_graph(source: str) -> ImportGraph:
    """Map the file of `source`, and each user file that it imports directly or not, to the user files that it imports.

    The files are parsed and not run. Installed libraries are not followed.
    """
    folders = _search_path(source)
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        queue = [("", path)] if path.is_file() else []
    else:
        queue = list(reversed(_find_files(source, folders).items()))
    graph: ImportGraph = {}
    for name, path in queue:
        if path in graph or len(graph) >= MAX_FILES:
            continue
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        graph[path] = {
            module: file
            for imported in _imported_names(path.read_bytes(), package)
            for module, file in _find_files(imported, folders).items()
            if not is_installed(file)
        }
        queue += graph[path].items()
    return graph


def _find_files(name: str, folders: list[str]) -> Imports:
    """Return the source files of a dotted module and of the packages above it, as far as they exist."""
    parts, found = name.split("."), {}
    if parts[0] in OWN_PACKAGES or parts[0] in sys.stdlib_module_names:
        return {}
    for depth, part in enumerate(parts, 1):
        if not part or not (spec := PathFinder.find_spec(part, folders)):
            break
        if spec.origin and spec.origin.endswith(".py"):
            found[".".join(parts[:depth])] = Path(spec.origin).resolve()
        if spec.submodule_search_locations is None:
            break
        folders = [str(Path(folder, part)) for folder in folders]
    return found


@functools.lru_cache(MAX_FILES)
def _imported_names(code: bytes, package: str) -> list[str]:
    """Return every dotted name that `code` may import, also inside its functions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError):
        return []  # importing the file reports the error
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += (".".join(filter(None, (parent, node.module, alias.name))) for alias in node.names)
    return list(dict.fromkeys(names))


def _reload_edited(graph: ImportGraph) -> None:
    """Run again the files in `graph` that were edited since they last ran, and the files that import them."""
    edited = {path for path, file in _loaded.items() if file_fingerprint(path) != file.fingerprint}
    if not edited and not _stale and graph.keys() <= _loaded.keys():
        return
    modules = [
        (path, name)
        for name, module in list(sys.modules.items())
        if name not in ("__main__", "__mp_main__") and (path := _file_of(module)) and path in graph
    ]
    edited |= {path for path, name in modules if path not in _loaded and _is_outdated(sys.modules[name], path)}
    _mark_stale(edited, {path: file.imports for path, file in _loaded.items()} | graph)
    for path in _stale & graph.keys():
        with suppress(OSError):  # cached bytecode would look current after an edit within the same second
            Path(importlib.util.cache_from_source(str(path))).unlink()
    imported = {file for imports in graph.values() for file in imports.values()}
    for path in _in_import_order(graph):
        if path not in _stale:
            continue
        recipe_module = _recipe_modules.pop(path, None)
        for name in (name for file, name in modules if file == path):
            if sys.modules[name] is recipe_module and path not in imported:
                _unload(name)  # `_import_file` makes a new module
            else:
                _run_in_place(sys.modules[name], path)
        _loaded[path] = _LoadedFile(file_fingerprint(path), graph[path])
        _stale.remove(path)


def _mark_stale(edited: set[Path], graph: ImportGraph) -> None:
    """Add the edited files to `_stale`, with every file that imports a stale one, directly or not."""
    new = edited - _stale
    while new:
        _stale.update(new)
        new = {path for path, imports in graph.items() if not _stale.isdisjoint(imports.values())} - _stale


def _in_import_order(graph: ImportGraph) -> Iterator[Path]:
    """Yield each file after those that it imports, as far as cycles allow."""
    unvisited = dict(graph)

    def visit(path: Path) -> Iterator[Path]:
        if path in unvisited:
            for file in unvisited.pop(path).values():
                yield from visit(file)
            yield path

    for path in graph:
        yield from visit(path)


def _is_outdated(module: ModuleType, path: Path) -> bool:
    """Return whether the file of a module that the program imported itself was edited since, going by its bytecode."""
    if is_installed(path) or not isinstance(vars(module).get("__loader__"), SourceFileLoader):
        return False  # another loader, such as pytest's, may rewrite the code
    cached = Path(importlib.util.cache_from_source(str(path)))
    if not sys.dont_write_bytecode and os.access(cached.parent, os.W_OK):  # the import recorded the file's time there
        with suppress(OSError, struct.error):
            flags, *stamp = struct.unpack_from("<3I", cached.read_bytes(), 4)  # PEP 552
            if not flags and stamp != [int(path.stat().st_mtime) % 2**32, path.stat().st_size]:
                return True
    current = set(code_objects(_compile(path)))
    codes = [one.__code__ for one in vars(module).values() if isinstance(one, FunctionType)]
    return any(code not in current for code in codes if _resolve(code.co_filename) == path)


def _run_in_place(module: ModuleType, path: Path) -> None:
    """Run a file again in its existing module object, since the program may hold a reference to that."""
    code, names = _compile(path), vars(module)
    for name in list(names):  # a function that was removed from the file must disappear
        if not name.startswith("__") and f"{module.__name__}.{name}" not in sys.modules:
            del names[name]
    with _isolating_import(module.__name__):
        exec(code, names)


def _compile(path: Path) -> CodeType:
    return compile(path.read_bytes(), path, "exec", dont_inherit=True)  # never from stale bytecode


def _unload(name: str) -> None:
    module = sys.modules.pop(name)
    package, _, child = name.rpartition(".")
    if getattr(sys.modules.get(package), child, None) is module:  # `from package import module` would find it there
        delattr(sys.modules[package], child)


def _file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return _resolve(file) if isinstance(file, str) else None


@functools.cache
def _resolve(file: str) -> Path:
    return Path(file).resolve()


class UserSettings:
    """One user function's private view of the working directory and of PyTorch's global defaults.

    It starts with the changes that the function's `module` made when it was imported.
    """

    def __init__(self, module: str | None = None) -> None:
        loaded = sys.modules.get(module or "")
        self.changes = dict(_settings_from_import.get(loaded, {})) if loaded else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Run the block with the user function's own working directory and PyTorch defaults, and keep its changes.

        Afterwards restore the trainer's, and cancel the block's alarm unless one was already running.
        """
        settings = _process_settings()
        before = {name: setting.read() for name, setting in settings.items()}
        had_alarm = any(signal.getitimer(signal.ITIMER_REAL))
        try:
            for name, value in self.changes.items():
                settings[name].write(value)
            yield
        finally:
            if not had_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)  # an alarm that was left running would go off in the trainer
            if "grad" not in before and (torch := sys.modules.get("torch")):  # the block was the first to import it
                settings = _process_settings()
                before |= {"grad": True, "dtype": torch.float32, "device": torch.device("cpu")}
                before["threads"] = torch.get_num_threads()
            after = {name: setting.read() for name, setting in settings.items()}
            self.changes = {name: value for name, value in after.items() if value != before[name]}
            for name in self.changes:
                settings[name].write(before[name])


@contextmanager
def _isolating_import(module: str) -> Iterator[None]:
    """Undo the process settings that importing a user's module changes, and keep them for calls of its functions."""
    settings = UserSettings()
    with settings.applied():
        yield
    _settings_from_import.setdefault(sys.modules[module], settings.changes)


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _process_settings() -> dict[str, _Setting]:
    """Return the getter and setter of each process-wide setting that user code is kept from changing."""
    settings = {"folder": _Setting(_working_directory, _change_directory)}
    if torch := sys.modules.get("torch"):  # a command that does without torch must not wait for its import

        def set_device(device: Any) -> None:
            torch.set_default_device(None if device.type == "cpu" else device)  # any other value slows every call

        settings |= {
            "grad": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
            "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
            "device": _Setting(torch.get_default_device, set_device),
            "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
        }
    return settings


def _working_directory() -> str:
    """Return the working directory, or "" if it was deleted, as a function's temporary folder may be."""
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        return ""


def _change_directory(folder: str) -> None:
    if folder and Path(folder).is_dir():
        os.chdir(folder)
