"""A process that is set up once and then forks a child on request, so that a new child costs milliseconds.

Nothing outlives its owner: the fork server ends its children when its control socket closes, and the kernel ends
them if the fork server is killed. Only the standard library is imported, as sandboxed programs inherit this memory.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from reward_server.errors import SetupError
from reward_server.linux import set_parent_death_signal

_MESSAGE_BYTES = 2**17
_MAX_FDS = 8
# The package is found by its location, so that the working directory never shadows a module.
_BOOT = "import sys; sys.path.append({root!r}); from reward_server.forkserver import boot; boot()"

Child = Callable[[Any, list[int]], None]
Setup = Callable[[Any], contextlib.AbstractContextManager[tuple[Any, Child]]]


class ForkServer:
    """The owner's end. Methods raise ConnectionError once the fork server has died.

    `setup(settings)` is entered in the new process. It yields a greeting for the owner and the children's function.
    """

    def __init__(self, setup: Setup, settings: Any, env: Mapping[str, str]) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        command = [sys.executable, "-P", "-c", _BOOT.format(root=str(Path(__file__).parents[1])), str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=env, start_new_session=True
            )
        self._control.send(pickle.dumps((setup, settings)))

    def greeting(self) -> Any:
        """Waits for the set-up to end."""
        return self._receive()

    def fork(self, argument: Any, fds: Sequence[int]) -> int:
        """Starts a child in a process group of its own, and returns its id.

        Raises OSError if the kernel refuses. The fork server and its other children then carry on.
        """
        return self._ask("fork", argument, fds)

    def reap(self, pid: int) -> int:
        """Kills what is left of a child's process group, and returns the child's exit code."""
        return self._ask("reap", pid, [])

    def close(self) -> None:
        self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:  # still in its set-up
            self._process.kill()
            self._process.wait()

    def _ask(self, verb: str, argument: Any, fds: Sequence[int]) -> int:
        with self._lock:
            socket.send_fds(self._control, [pickle.dumps((verb, argument))], fds)
            return self._receive()

    def _receive(self) -> Any:
        if not (message := self._control.recv(_MESSAGE_BYTES)):
            raise ConnectionError("the process that starts workers has died")
        if isinstance(reply := pickle.loads(message), Exception):
            raise reply
        return reply


def boot() -> None:
    """The fork server's main function."""
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    set_parent_death_signal(signal.SIGKILL)  # nobody watches the socket during the set-up
    with contextlib.suppress(ConnectionError):
        setup, settings = pickle.loads(control.recv(_MESSAGE_BYTES))
        try:
            with setup(settings) as (greeting, child):
                set_parent_death_signal(0)
                control.send(pickle.dumps(greeting))
                _serve(control, child)
        except SetupError as error:
            control.send(pickle.dumps(error))
    os._exit(0)


def _serve(control: socket.socket, child: Child) -> None:
    children: set[int] = set()
    try:
        while True:
            message, fds, _, _ = socket.recv_fds(control, _MESSAGE_BYTES, _MAX_FDS)
            if not message:
                return
            verb, argument = pickle.loads(message)
            if verb == "reap":
                children.remove(argument)
                control.send(pickle.dumps(_reap(argument)))
                continue
            try:
                pid = _fork(control, child, argument, fds)
            except OSError as error:
                control.send(pickle.dumps(OSError(error.errno, f"cannot fork: {error.strerror}")))
            else:
                children.add(pid)
                control.send(pickle.dumps(pid))
    finally:
        for pid in children:
            _reap(pid)


def _fork(control: socket.socket, child: Child, argument: Any, fds: list[int]) -> int:
    parent = os.getpid()
    try:
        if (pid := os.fork()) == 0:
            control.close()
            _become(child, argument, fds, parent)
    finally:
        for fd in fds:
            os.close(fd)
    os.setpgid(pid, pid)
    return pid


def _become(child: Child, argument: Any, fds: list[int], parent: int) -> NoReturn:
    try:
        set_parent_death_signal(signal.SIGKILL)
        if os.getppid() == parent:
            child(argument, fds)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)  # it may have left its group
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
