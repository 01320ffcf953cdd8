"""The code that runs in a worker process: it loads a verifier, reads items from a socket and sends back results."""

import contextlib
import gc
import logging
import multiprocessing
import os
import pickle
import resource
import socket
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from reward_server.errors import InvalidReference, ServiceFault
from reward_server.forkserver import Child
from reward_server.protocol import Item, Result
from reward_server.registry import Spec, load
from reward_server.secrets import redact, remember
from reward_server.verifiers.base import Verifier

LENGTH = struct.Struct("!I")


class OverLimit(str):
    """A worker's reply that names the resource limit that an item exceeded. The pool then replaces the worker."""


@runtime_checkable
class Sandboxed(Protocol):
    """A verifier that does its work in the sandbox, which enforces time and memory limits itself."""

    def probe(self) -> None:
        """Raise ServiceFault if the sandbox cannot run a job now."""


def frame(message: Any) -> bytes:
    """Pickle a message and prefix it with its length, for sending between the pool and a worker."""
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


@contextlib.contextmanager
def setup(spec: Spec) -> Iterator[tuple[tuple[float, bool], Child]]:
    """Load and warm up the verifier in the fork server, once for all the workers that will be forked.

    Yields `(seconds allowed per item, whether the verifier is sandboxed)`, and the function that each worker runs.
    """
    log, handler = logging.getLogger("reward_server"), logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("reward-server: %(verifier)s: %(message)s", defaults={"verifier": spec.name})
    )
    log.addHandler(handler)
    log.propagate = False  # a user's verifier may set up the root logger
    remember(spec.options)
    verifier = load(spec)
    assert isinstance(verifier, Verifier)
    if not multiprocessing.get_start_method(allow_none=True):
        multiprocessing.set_start_method("fork")  # Python 3.14's default could not import a verifier's file by name
    log.setLevel(logging.ERROR)  # if the start fails, its error should be the only line printed
    verifier.prepare()
    log.setLevel(logging.WARNING)
    gc.freeze()  # keeps the collector from copying the shared pages into every worker
    yield (verifier.item_seconds, isinstance(verifier, Sandboxed)), partial(_serve, verifier)


def _serve(verifier: Verifier, _: None, fds: list[int]) -> None:
    """Score the items that arrive on the socket `fds[0]`, one at a time, until it closes."""
    os.set_inheritable(fds[0], False)
    _limit_memory(verifier.memory_mb * 2**20)
    # The original descriptor stays open until exit. If the pool saw the socket close earlier, it would kill the worker
    # and lose the real exit code.
    channel = socket.socket(fileno=os.dup(fds[0]))
    with contextlib.suppress(ConnectionError), channel, channel.makefile("rb") as inbox:
        while inbox.read(LENGTH.size):
            channel.sendall(frame(_judge(verifier, pickle.load(inbox))))


def _limit_memory(allowance: int) -> None:
    """Limit this process to `allowance` more bytes of memory than it uses now, and turn off core dumps."""
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or in_use + allowance < hard:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + allowance, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _judge(verifier: Verifier, item: Item | None) -> Result | OverLimit:
    """Score an item, and turn any exception into an error result, or a MemoryError into OverLimit.

    An item of None is a health probe.
    """
    try:
        if item is not None:
            return verifier.judge(item)
        if isinstance(verifier, Sandboxed):
            verifier.probe()
        return Result.ok(1)
    # Secrets are masked here, before Result truncates the detail, which could leave half a secret unmasked.
    except ServiceFault as fault:
        return Result.error(redact(str(fault)))
    except InvalidReference as error:
        return Result.invalid_reference(redact(str(error)))
    except MemoryError:
        return OverLimit("over the memory limit")
    except OSError as error:  # of the network or the disk
        return Result.error(redact(f"{type(error).__name__}: {error}"))
    except Exception as error:
        return Result.failed_on_response(redact(f"{type(error).__name__}: {error}"))
