"""The code that runs inside the sandbox: the launcher's set-up, a child's start, and the running of a script.

The launcher is a fork server. It starts with an empty environment and is never sent a test or a program, so a program
finds no secret in the memory that it inherits. A child reads its job from a file, after it is confined.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import linecache
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from reward_server.errors import SetupError
from reward_server.forkserver import Child

# A child's file descriptors after the standard three: its pickled job, and two optional pipes for the job's own use.
JOB, CHANNEL_IN, CHANNEL_OUT = 3, 4, 5
OUT_OF_MEMORY = 251  # the exit code of a child that met a MemoryError
# Standard modules that programs often use. The launcher imports them once, for all its children.
_COMMON_IMPORTS = (
    *("bisect", "calendar", "collections", "copy", "csv", "hashlib", "heapq", "itertools", "math", "re", "secrets"),
    *("string", "typing", "zipfile", "zoneinfo"),
)


@contextlib.contextmanager
def setup(settings: tuple[tuple[str, ...], bool, tuple[str, ...]]) -> Iterator[tuple[str, Child]]:
    """Set up the launcher: prepare the confinement, and import the modules that jobs need.

    Yields the folder in which the worker is to make working folders, and the function that each forked child runs.
    Raises SetupError if this machine cannot confine a process.
    """
    modules, with_packages, package_data = settings
    try:
        from reward_server.sandbox.confine import Confinement  # needs libseccomp

        scratch = tempfile.TemporaryDirectory(prefix="reward-sandbox-", ignore_cleanup_errors=True)
        confine = Confinement(scratch.name, with_packages, package_data).apply
    except (OSError, RuntimeError) as error:
        raise SetupError(str(error)) from error
    with scratch as root:
        for module in (*modules, *_COMMON_IMPORTS):
            importlib.import_module(module)
        gc.freeze()
        yield os.path.realpath(root), partial(_run_child, confine)


def _run_child(confine: Callable[..., None], limits: tuple[str, float, int, bool], fds: list[int]) -> None:
    """Confine this newly forked child, install `fds` as its descriptors 0, 1, 2 and so on, and run its pickled job.

    `limits` are the arguments of `confine`: the working folder, seconds, memory in MiB, and whether it may make
    subfolders.
    """
    os.dup2(fds[2], 2)  # first, so that the worker sees why any later step fails
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, 16) for fd in fds]
    folder = limits[0]
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    tempfile.tempdir = folder
    with contextlib.suppress(OSError):  # some hosts forbid it
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")  # short of memory, the kernel kills programs first
    confine(*limits)
    for number, fd in enumerate(copies):  # after `confine`, as its ruleset's descriptor may be among these
        os.dup2(fd, number)
    os.closerange(len(fds), 1024)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.argv = ["program.py"]
    sys.path.insert(0, folder)
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    random.seed(0)
    with os.fdopen(JOB, "rb") as file:
        job = pickle.load(file)
    job()


def new_module(name: str) -> dict[str, Any]:
    """Create an empty module and return its namespace.

    The module is put in `sys.modules`, as dataclasses and pickle look classes up there.
    """
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = "program.py"
    return vars(module)


def execute(source: str, namespace: dict[str, Any]) -> None:
    """Execute source text in `namespace`, so that tracebacks show it as the file program.py."""
    linecache.cache["program.py"] = (len(source), None, source.splitlines(keepends=True), "program.py")
    exec(compile(source, "program.py", "exec"), namespace)


def run_script(source: str) -> NoReturn:
    """Run source text as `python program.py` would, and exit the process with its exit code. This is a sandbox job."""
    code = 0
    atexit._clear()  # drop the exit handlers inherited from the launcher
    try:
        execute(source, new_module("__main__"))
    except SystemExit as stop:
        if isinstance(stop.code, int):
            code = stop.code & 0xFF
        elif stop.code is not None:
            code = 1
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        code = OUT_OF_MEMORY if isinstance(error, MemoryError) else 1
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != "program.py":
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
    # Do what the interpreter does at exit, except the slow teardown of every module.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with contextlib.suppress(ValueError, AttributeError):  # the program closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    sys.modules["__main__"].__dict__.clear()  # flushes the files that were left open
    os._exit(code)
