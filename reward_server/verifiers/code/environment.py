"""Mirrors the tests' patches, random seeds, environment variables and working folder in the program's process.

`EnvironmentTracker` records them in the test process, and `mirrored_environment` applies them in the program's.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from os import chdir, environ, getcwd  # by name, as the tests may patch them
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

_ABSENT = object()


class EnvironmentTracker:
    """Records how the tests change their process's environment, so that the program's process can do the same.

    `patched` are the dotted names of the library attributes that the tests may replace, such as `os.listdir`.
    """

    def __init__(self, patched: list[str]) -> None:
        self._originals = [(name, *_resolve(name)) for name in patched]
        self._sent: dict[str, Any] = {"environ": _variables(), "folder": getcwd()}  # noqa: PTH109
        self._seeded: dict[str, Callable[[], Any]] = {}
        self._watch_seed(random, random.getstate)
        if "numpy" in sys.modules:
            generator = import_module("numpy.random")
            self._watch_seed(generator, generator.get_state)

    def _watch_seed(self, module: Any, state: Callable[[], Any]) -> None:
        """Wrap `module.seed`, so that the generator's `state` is sent to the program after the tests seed it."""
        original = module.seed

        def seed(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._seeded[module.__name__] = state

        module.seed = seed

    def updates(self) -> tuple[Any, ...]:
        """Return the arguments for `mirrored_environment`: the changes since the last call, and all active patches."""
        now = {"environ": _variables()} | {name: state() for name, state in self._seeded.items()}
        with contextlib.suppress(FileNotFoundError):  # a test has removed it
            now["folder"] = getcwd()  # noqa: PTH109
        changes = tuple((key, value) for key, value in now.items() if key in self._seeded or value != self._sent[key])
        self._sent |= now
        self._seeded.clear()
        patches = tuple(
            (name, value, isinstance(value, FunctionType))
            for name, owner, attribute, original in self._originals
            if (value := vars(owner).get(attribute, original)) is not original
        )
        return changes, patches


def _variables() -> Any:
    """Return the environment variables as pairs, without pytest's, which would reveal the running test's parameters."""
    return tuple(pair for pair in environ.items() if not pair[0].startswith("PYTEST_"))


def _resolve(name: str) -> tuple[Any, str, Any]:
    """Resolve a dotted name to its owner, the attribute's name and its value, which is _ABSENT if it has none."""
    path, _, attribute = name.rpartition(".")
    owner = resolve_name(path)
    return owner, attribute, vars(owner).get(attribute, _ABSENT)


@contextlib.contextmanager
def mirrored_environment(
    changes: tuple[tuple[str, Any], ...], patches: tuple[tuple[str, Any, bool], ...]
) -> Iterator[None]:
    """Apply the tests' environment in the program's process: `changes` for good, and `patches` until exit.

    A change is a key and its new value. A patch is a dotted name, its replacement, and whether that is a function.
    """
    for key, value in changes:
        if key == "environ":
            environ.clear()
            environ.update(value)
        elif key == "folder":
            chdir(value)
        elif key == "random":
            random.setstate(value)
        else:
            import_module(key).set_state(value)
    places = [_resolve(name) for name, _, _ in patches]
    for (owner, attribute, _), (_, value, is_function) in zip(places, patches, strict=True):
        setattr(owner, attribute, as_function(value) if is_function else value)
    try:
        yield
    finally:
        for owner, attribute, original in places:
            if original is _ABSENT:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, original)


def as_function(proxy: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a proxy in a real function, as only that becomes a method when it is set on a class."""
    return lambda *args, **kwargs: proxy(*args, **kwargs)
