"""A fork server: a process that is set up once and then forks children on request, each in milliseconds.

Nothing outlives the owner. The fork server kills its children when its control socket closes, and the kernel kills them
if the fork server dies. Only the standard library is imported, as sandboxed programs inherit this memory.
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
    """A handle that starts and controls a fork server. Its methods raise ConnectionError once that has died.

    The new process enters the context manager `setup(settings)`, which yields a pair: a value for `greeting` to return,
    and the function `child(argument, fds)` that each forked child runs.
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
        """Wait until the fork server is set up, and return the first value that its `setup` yielded."""
        return self._receive()

    def fork(self, argument: Any, fds: Sequence[int]) -> int:
        """Fork a child that runs `child(argument, fds)` in its own process group, and return its pid.

        Raises OSError if the kernel refuses to fork. The fork server and its other children then carry on.
        """
        return self._request("fork", argument, fds)

    def reap(self, pid: int) -> int:
        """Kill a child and its process group, and return the child's exit code."""
        return self._request("reap", pid, [])

    def close(self) -> None:
        """Stop the fork server and all its children."""
        self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:  # still in its set-up
            self._process.kill()
            self._process.wait()

    def _request(self, verb: str, argument: Any, fds: Sequence[int]) -> int:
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
    """Run the fork server: set it up, then serve requests until the owner closes the control socket."""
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
    """Answer "fork" and "reap" requests until the control socket closes, then kill the remaining children."""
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
            _run_child(child, argument, fds, parent)
    finally:
        for fd in fds:
            os.close(fd)
    os.setpgid(pid, pid)
    return pid


def _run_child(child: Child, argument: Any, fds: list[int], parent: int) -> NoReturn:
    """Run `child` in the newly forked process and exit, with code 1 if it raised."""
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
