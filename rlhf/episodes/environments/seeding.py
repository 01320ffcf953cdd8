"""Gives a group's members one task, also in an environment that draws it from the global random generators."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_generators: ContextVar[Callable[[type], Any]] = ContextVar("generators")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """In calls made from this block, the functions of `random` and `numpy.random` draw from generators of their own.

    Seeding the global ones would not do, as other episodes draw from them at the same time.
    """
    token = _generators.set(functools.cache(lambda kind: kind(seed)))
    try:
        yield
    finally:
        _generators.reset(token)


@functools.cache
def prepare_seeding() -> None:
    """Before a user's file is imported, so that `from random import choice` is covered too."""
    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in module.__all__:
            if not name.startswith("_") and callable(getattr(kind, name, None)):
                setattr(module, name, _redirected(module.__name__, getattr(module, name), name, kind))


def _redirected(module: str, function: Callable[..., Any], name: str, kind: type) -> Callable[..., Any]:
    @functools.wraps(function)
    def draw(*arguments: Any, **keywords: Any) -> Any:
        own = _generators.get(None)
        return (getattr(own(kind), name) if own else function)(*arguments, **keywords)

    draw.__module__, draw.__qualname__ = module, name  # so that it can be pickled
    return draw
