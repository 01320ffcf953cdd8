"""A sandbox job: load the response's program, then answer calls to its functions. It never sees the tests."""

import contextlib
import os
from typing import Any

from reward_server.sandbox.launcher import CHANNEL_IN, CHANNEL_OUT
from reward_server.sandbox.script import OUT_OF_MEMORY, execute, new_module
from reward_server.verifiers.code import plain


def serve_calls(prelude: str, source: str, targets: list[str]) -> None:
    """`prelude` is the problem's own code: its imports and helpers serve the program, its stubs do not."""
    namespace = new_module("program")  # not __main__, so that a demonstration under that guard stays out of it
    with contextlib.suppress(Exception):
        execute(prelude, namespace)
    for name in (*targets, "Solution"):
        namespace.pop(name, None)
    # They close only as the process ends, so by the time that the tests notice, its exit code is settled.
    calls, replies = os.fdopen(CHANNEL_IN, "rb", closefd=False), os.fdopen(CHANNEL_OUT, "wb", closefd=False)
    try:
        execute(source, namespace)
        for line in calls:
            replies.write(_reply(namespace, *plain.loads(line)))
            replies.flush()
    except MemoryError:
        os._exit(OUT_OF_MEMORY)


def _reply(namespace: dict[str, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        result = _function(namespace, name)(*args, **kwargs)
        # A function that returns nothing may have done its work on its arguments.
        return plain.dumps(("returned", result, args if result is None else ()))
    except MemoryError:
        raise
    except Exception as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return plain.dumps(("raised", kind.__name__, str(error)[:200]))


def _function(namespace: dict[str, Any], name: str) -> Any:
    if hasattr(namespace.get("Solution"), name):
        return getattr(namespace["Solution"](), name)
    if name not in namespace:
        raise SystemExit(f"the program does not define {name}")
    return namespace[name]
