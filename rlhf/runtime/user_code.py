"""Loads the Python objects that a recipe names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.runtime.errors import InputError

PASSED = "<passed>"  # stands where a file would, for an object that a Python program handed over
_passed: dict[str, Any] = {}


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
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise InputError(f"{key}: there is no file {source}")
    try:
        if source.endswith(".py"):
            return _run_file(Path(source).expanduser().resolve())
        return importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error


@functools.cache
def _run_file(path: Path) -> ModuleType:
    # The checksum keeps a user's `math.py` from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import its neighbours
    spec.loader.exec_module(module)
    return module
