"""Temporary changes to the process that environments, tools and agents need. All are undone when the run ends.

- `random` and `numpy.random` can draw from per-episode generators, so that a group's episodes get the same task.
- `signal` reports an alarm that is set off the main thread, where it cannot work.
- `NO_PROXY` includes loopback, so that an agent's requests reach its gateway.
"""

import functools
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

from rlhf.config.environment import EnvironmentConfig
from rlhf.episodes.environment import Unsupported
from rlhf.runtime.network import LOOPBACK

_generators: ContextVar[Callable[[type], Any]] = ContextVar("generators")  # by the generator's class
_alarm_attempts: ContextVar[list[str]] = ContextVar("alarm_attempts")


@contextmanager
def patched_process(config: EnvironmentConfig | None) -> Iterator[None]:
    """Patch `signal`, `random` or `NO_PROXY` for the whole process inside the block, as this environment needs.

    Enter it before the user's files are imported, so that `from random import choice` gets the patched function too.
    """
    with ExitStack() as stack:
        if config and not config.openenv:
            stack.enter_context(_ALARMS.applied())
        if config and config.factory:
            stack.enter_context(_RANDOM.applied())
        if config and config.agent:
            stack.enter_context(_NO_PROXY.applied())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make `random` and `numpy.random` draw from private generators with this seed, in calls made from the block.

    Seeding the global generators would not work, as other episodes draw from them at the same time. It has an effect
    only inside `patched_process`, for an environment with a `factory`.
    """
    token = _generators.set(functools.cache(lambda kind: kind(seed)))
    try:
        yield
    finally:
        _generators.reset(token)


@contextmanager
def refusing_alarms(function: object) -> Iterator[None]:
    """Raise Unsupported after the block if `function`, called from it on another thread, tried to set an alarm.

    The function itself gets a ValueError, but a tool may well catch that and return it to the model as text.
    """
    attempts: list[str] = []
    token = _alarm_attempts.set(attempts)
    try:
        yield
    finally:
        _alarm_attempts.reset(token)
        if attempts:
            raise Unsupported(
                f"rollout.environment: {getattr(function, '__name__', 'a call')} sets an alarm with signal."
                f"{attempts[0]}, which works only on the main thread. Remove it, as rollout.environment.timeout limits "
                "each call, or do that work in a process of its own."
            )


class _SharedPatch:
    """A change to the process that stays in place until the last of several overlapping runs has ended.

    `install` makes the change, and registers its undoing on the stack that it is given.
    """

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install = install
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._install(self._undo)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()


def _replace(module: ModuleType, name: str, replacement: Any, undo: ExitStack) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, replacement)


def _patch_random(undo: ExitStack) -> None:
    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in module.__all__:
            if not name.startswith("_") and callable(getattr(kind, name, None)):
                _replace(module, name, _redirected(module.__name__, getattr(module, name), name, kind), undo)


@functools.cache  # a user's module keeps the wrapper from its first run, and pickle needs the module to have the same
def _redirected(module: str, function: Callable[..., Any], name: str, kind: type) -> Callable[..., Any]:
    """Wrap a module-level random function, so that inside `seeded` it calls the private generator's method instead."""

    @functools.wraps(function)
    def draw(*arguments: Any, **keywords: Any) -> Any:
        generators = _generators.get(None)
        if generators is None:
            return function(*arguments, **keywords)
        return getattr(generators(kind), name)(*arguments, **keywords)

    draw.__module__, draw.__qualname__ = module, name  # so that it can be pickled
    return draw


def _patch_signal(undo: ExitStack) -> None:
    _watch_for_alarm("signal", lambda signalnum, handler: signalnum == signal.SIGALRM, undo)
    _watch_for_alarm("alarm", bool, undo)
    _watch_for_alarm("setitimer", lambda which, seconds, *_: bool(seconds), undo)


def _watch_for_alarm(name: str, sets_alarm: Callable[..., bool], undo: ExitStack) -> None:
    """Wrap `signal.<name>`, so that inside `refusing_alarms` it records and rejects an attempt to set an alarm."""
    original = getattr(signal, name)

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        attempts = _alarm_attempts.get(None)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if attempts is None or is_main_thread or not sets_alarm(*arguments, **keywords):
            return original(*arguments, **keywords)
        attempts.append(name)
        raise ValueError("signal only works in the main thread")

    _replace(signal, name, watched, undo)


def _bypass_proxies(undo: ExitStack) -> None:
    """Add loopback to `NO_PROXY`, since HTTP clients would send even a loopback request to `HTTP_PROXY`."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts == "*" or LOOPBACK in hosts.split(","):
        return
    for name in ("no_proxy", "NO_PROXY"):
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = f"{hosts},{LOOPBACK}".lstrip(",")


_RANDOM = _SharedPatch(_patch_random)
_ALARMS = _SharedPatch(_patch_signal)
_NO_PROXY = _SharedPatch(_bypass_proxies)
