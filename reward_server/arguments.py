"""Keeps secrets out of a process's arguments, which every user of the machine can read."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reward_server.errors import SetupError
from reward_server.secrets import REFERENCE

_ARG_START = 45  # field 48 of /proc/PID/stat, counted from the one after the program's name


def with_variables(option: str) -> str:
    """Replace each `${env:NAME}` in an `--option` by that variable's value."""
    for name in REFERENCE.findall(option):
        if name not in os.environ:
            raise SetupError(f"--option {option.partition('=')[0]} reads the variable {name}, which is not set")
    return REFERENCE.sub(lambda match: os.environ[match[1]], option)


def rewrite_arguments(rewrite: Callable[[list[str]], list[str]]) -> None:
    """Change, word for word, the arguments that `ps` shows. A word cannot grow, and `sys.argv` stays as it is."""
    with suppress(OSError):  # without /proc, the arguments stay
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]
        shown = map(os.fsencode, rewrite(list(map(os.fsdecode, words))))
        padded = [new[: len(old)].ljust(len(old)) for old, new in zip(words, shown, strict=True)]
        if start and padded != words:
            line = b"\0".join(padded)
            ctypes.memmove(start, line, len(line))
