"""The fork server behind the sandbox.

It starts with an empty environment and is never sent a test or a program, so a program finds no secret in the memory
that it inherits. A child reads its job from a file, after it is confined.
"""

import contextlib
import fcntl
import gc
import importlib
import os
import pickle
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from reward_server.errors import SetupError
from reward_server.forkserver import Child

# A child's files, after standard input, output and error. What the channels carry is up to its job.
JOB, CHANNEL_IN, CHANNEL_OUT = 3, 4, 5
_COMMON_IMPORTS = ("bisect", "collections", "copy", "heapq", "itertools", "math", "re", "string", "typing")


@contextlib.contextmanager
def setup(settings: tuple[tuple[str, ...], bool, tuple[str, ...]]) -> Iterator[tuple[str, Child]]:
    """Imports the modules that jobs come from. Greets with the folder in which scratch folders are to be made."""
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
        yield os.path.realpath(root), partial(_enter, confine)


def _enter(confine: Callable[..., None], limits: tuple[str, float, int, bool], fds: list[int]) -> None:
    os.dup2(fds[2], 2)  # for the cause of a failure
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, 16) for fd in fds]
    folder = limits[0]
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    tempfile.tempdir = folder
    with contextlib.suppress(OSError):  # some hosts forbid it
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")  # short of memory, the kernel kills programs first
    confine(*limits)
    for number, fd in enumerate(copies):  # only now, as the rules' own file may have one of these numbers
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
