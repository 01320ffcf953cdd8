"""The inside of a worker process: it takes items from a socket and answers them one by one."""

import contextlib
import gc
import os
import pickle
import resource
import socket
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from reward_server.errors import InvalidReference
from reward_server.forkserver import Child
from reward_server.protocol import Item, Result
from reward_server.registry import Spec, load
from reward_server.verifiers.base import Verifier

LENGTH = struct.Struct("!I")


class OverLimit(str):
    """Says which limit an item broke. Its worker is not used again."""


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


@contextlib.contextmanager
def setup(spec: Spec) -> Iterator[tuple[float, Child]]:
    """Loads and warms the verifier once, for all the workers that will be forked. Greets with an item's time limit."""
    verifier = load(spec)
    assert isinstance(verifier, Verifier)
    verifier.prepare()
    gc.freeze()  # keeps the collector from copying the shared pages into every worker
    yield verifier.item_seconds, partial(_serve, verifier)


def _serve(verifier: Verifier, _: None, fds: list[int]) -> None:
    os.set_inheritable(fds[0], False)
    _limit_growth(verifier.memory_mb * 2**20)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=fds[0]) as channel, channel.makefile("rb") as inbox:
        while inbox.read(LENGTH.size):
            channel.sendall(frame(_judge(verifier, pickle.load(inbox))))


def _limit_growth(allowance: int) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or in_use + allowance < hard:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + allowance, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _judge(verifier: Verifier, item: Item) -> Result | OverLimit:
    try:
        return verifier.judge(item)
    except InvalidReference as error:
        return Result.invalid_reference(str(error))
    except MemoryError:
        return OverLimit("over the memory limit")
    except Exception as error:
        return Result.error(f"{type(error).__name__}: {error}")
