"""Stops a run whose tools set alarms. Those work only on the main thread, and a tool may well turn that into text."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rlhf.episodes.environment import Unsupported

_attempts: ContextVar[list[str]] = ContextVar("alarms")


@contextmanager
def refusing_alarms(function: object) -> Iterator[None]:
    """Around a call of `function` on another thread. It raises even if the function has caught the error."""
    token = _attempts.set(attempts := list[str]())
    try:
        yield
    finally:
        _attempts.reset(token)
        if attempts:
            raise Unsupported(
                f"rollout.environment: {getattr(function, '__name__', 'a call')} sets an alarm with signal."
                f"{attempts[0]}, which works only on the main thread. Remove it, as rollout.environment.timeout limits "
                "each call, or do that work in a process of its own."
            )


@functools.cache
def watch_alarms() -> None:
    """Before a user's file is imported."""
    _watch("signal", lambda signalnum, handler: signalnum == signal.SIGALRM)
    _watch("alarm", bool)
    _watch("setitimer", lambda which, seconds, *_: bool(seconds))


def _watch(name: str, sets_one: Callable[..., bool]) -> None:
    original = getattr(signal, name)

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        attempts = _attempts.get(None)
        if attempts is None or threading.current_thread() is threading.main_thread():
            return original(*arguments, **keywords)
        if not sets_one(*arguments, **keywords):
            return original(*arguments, **keywords)
        attempts.append(name)
        raise ValueError("signal only works in the main thread")

    setattr(signal, name, watched)
