"""A sandbox job: run source text as `python program.py` would."""

import atexit
import contextlib
import linecache
import os
import sys
import threading
import traceback
import types
from typing import Any, NoReturn

OUT_OF_MEMORY = 251  # an exit code


def new_module(name: str) -> dict[str, Any]:
    """A registered module's namespace, as dataclasses and pickle look their classes up by module."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = "program.py"
    return vars(module)


def execute(source: str, namespace: dict[str, Any]) -> None:
    linecache.cache["program.py"] = (len(source), None, source.splitlines(keepends=True), "program.py")
    exec(compile(source, "program.py", "exec"), namespace)


def run_script(source: str) -> NoReturn:
    code = 0
    atexit._clear()  # the launcher's
    try:
        execute(source, new_module("__main__"))
    except SystemExit as stop:
        code = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        code = OUT_OF_MEMORY if isinstance(error, MemoryError) else 1
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != "program.py":
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
    # What the interpreter does on its way out, less the slow teardown of every module.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with contextlib.suppress(ValueError, AttributeError):  # the program closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    sys.modules["__main__"].__dict__.clear()  # flushes the files that were left open
    os._exit(code)
