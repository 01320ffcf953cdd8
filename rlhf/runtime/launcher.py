"""Starts a machine's ranks, and ties them to the process that started them. It does not import torch.

With `--gpus N`, the `rlhf` command becomes the ranks' *supervisor*. It takes the place of the `deepspeed` command,
which drops SIGTERM and overrides CUDA_VISIBLE_DEVICES, and starts the same launcher, `deepspeed.launcher.launch`.
"""

import base64
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import psutil

from reward_server.secrets import masked_arguments
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import LOOPBACK, free_ports
from rlhf.runtime.processes import ChildProcess

_LAUNCHER = "deepspeed.launcher.launch"
_ARGUMENTS = "RLHF_ARGUMENTS"  # a variable with the unmasked arguments, as any user can read a command line
_RANK_VARIABLES = {"RANK", "LOCAL_RANK"}
_POLL_SECONDS = 0.2
_FROM_THE_KERNEL = 0x80  # SI_KERNEL


@dataclass(frozen=True)
class Nodes:
    """The machines of a run: how many there are, which of them this one is, and where they meet."""

    count: int = 1
    rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None


def stop_signals() -> set[signal.Signals]:
    """Return the signals that stop a run: SIGINT, SIGTERM, and SIGHUP unless it is ignored, as under nohup."""
    hangup = set() if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else {signal.SIGHUP}
    return {signal.SIGINT, signal.SIGTERM, *hangup}


def launch(arguments: Sequence[str], gpus: int, nodes: Nodes) -> int:
    """Run `rlhf ARGUMENTS` on this machine's ranks, and return their exit status once all are gone."""
    if os.environ.keys() >= _RANK_VARIABLES:
        raise InputError("--gpus starts the launcher, and this process already runs under one. Leave it out.")
    accelerator, devices = _choose_devices(gpus)
    world = json.dumps({f"node-{rank}": devices for rank in range(nodes.count)})
    port = nodes.master_port or (29500 if nodes.count > 1 else free_ports(1)[0])
    command = [
        sys.executable, "-P", "-m", _LAUNCHER, f"--world_info={base64.urlsafe_b64encode(world.encode()).decode()}",
        f"--node_rank={nodes.rank}", f"--master_addr={nodes.master_addr}", f"--master_port={port}",
        "--log_level=critical", "--no_python", "--no_local_rank",
        sys.executable, "-u", "-P", "-m", "rlhf", *masked_arguments(arguments),
    ]  # fmt: skip
    # The launcher inherits the mask. If a signal reached it, it would kill the ranks 30 s into their checkpoint.
    with holding_signals():
        variables = {"DS_ACCELERATOR": accelerator, _ARGUMENTS: json.dumps(list(arguments))}
        return _supervise(psutil.Popen(command, env=os.environ | variables))


@contextmanager
def holding_signals() -> Iterator[None]:
    """Block stop signals inside the block, and in the threads that it starts, so that none can end the supervisor."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def supervisor_arguments() -> list[str] | None:
    """Return the arguments of the `rlhf --gpus` command that started this rank, or None if no such command did."""
    return json.loads(os.environ.pop(_ARGUMENTS)) if _ARGUMENTS in os.environ else None


def is_supervised() -> bool:
    return supervisor_arguments() is not None


@functools.cache
def follow_launcher() -> None:
    """Start a thread that sends this rank SIGTERM once DeepSpeed's launcher, or the command that started it, exits.

    No thread starts if that launcher is not this process's parent.
    """
    if is_supervised():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP, *stop_signals()})
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        words = launcher.cmdline()
        if _LAUNCHER in words:
            # Only those two pass this flag. On the other nodes of a hostfile, the launcher's parent is a shell.
            has_starter = any(word.startswith("--log_level=") for word in words)
            threading.Thread(target=_stop_when_orphaned, args=(launcher, has_starter), daemon=True).start()


class WorkerProcesses:
    """Ranks 1 and up on this machine, started by the Python program that is rank 0. Each runs `code`."""

    def __init__(self, gpus: int, code: str) -> None:
        self._gpus, self._port = gpus, free_ports(1)[0]
        # The user's functions are sent by their modules' names, so a worker must find the same modules.
        search_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._children: list[ChildProcess] = []
        self._readiness: list[BinaryIO] = []
        for rank in range(1, gpus):
            ours, theirs = os.pipe()
            self._readiness.append(os.fdopen(ours, "rb"))
            with os.fdopen(theirs, "wb"):
                command = [sys.executable, "-u", "-P", "-c", code, str(theirs)]
                variables = os.environ | search_path | self.variables(rank)
                self._children.append(ChildProcess(command, env=variables, pass_fds=[theirs]))

    def __len__(self) -> int:
        return len(self._children)

    def variables(self, rank: int) -> dict[str, str]:
        """Return the environment variables that a launcher would give this rank."""
        sizes = {"WORLD_SIZE": self._gpus, "LOCAL_SIZE": self._gpus, "RANK": rank, "LOCAL_RANK": rank}
        address = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": self._port}
        return {name: str(value) for name, value in (sizes | address).items()}

    def wait_until_ready(self) -> None:
        """Wait for every worker to finish its imports. Raise RunError if one exits first."""
        for rank, (child, readiness) in enumerate(zip(self._children, self._readiness, strict=True), 1):
            if not readiness.read(1):
                raise RunError(f"rank {rank} exited with status {child.process.wait()} as it started.")

    @staticmethod
    def report_ready() -> None:
        """Tell rank 0, from within a worker, that its imports are done."""
        with os.fdopen(int(sys.argv[1]), "wb") as readiness:
            readiness.write(b"\n")

    def kill(self) -> None:
        """Kill the workers, from any thread."""
        for child in self._children:
            child.process.kill()

    def close(self) -> None:
        """End the workers, and wait until they are gone. They hold nothing that must be saved."""
        for child, readiness in zip(self._children, self._readiness, strict=True):
            readiness.close()
            child.stop()


@contextmanager
def setting_variables(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables inside the block, and put back what they were."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _stop_when_orphaned(launcher: psutil.Process, has_starter: bool) -> None:
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        starter = launcher.ppid()
        # It may have gone before this rank began. Whoever adopted the launcher then is in another process group.
        adopted = has_starter and os.getpgid(starter) != os.getpgid(launcher.pid)
        while not adopted and os.getppid() == launcher.pid and (not has_starter or launcher.ppid() == starter):
            time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _supervise(launcher: psutil.Popen) -> int:
    """Pass stop signals on to the launcher's ranks until all have exited, and return the run's exit status."""
    ranks: set[psutil.Process] = set()
    signalled: set[psutil.Process] = set()
    frozen: set[psutil.Process] = set()
    stop_signal = None
    while launcher.poll() is None or any(map(_is_running, ranks)):
        time.sleep(_POLL_SECONDS)  # not sigtimedwait, which can return garbage after Ctrl-Z
        with suppress(psutil.NoSuchProcess):
            ranks.update([child for child in launcher.children() if child not in ranks and _is_rank(child)])
        if pending := signal.sigpending() & stop_signals():
            sender = signal.sigwaitinfo(pending)
            arrival = sender.si_signo
            if arrival == signal.SIGINT and sender.si_code == _FROM_THE_KERNEL:  # the terminal told the ranks too
                signalled |= ranks
            # Before the first rank there is nothing to save, and a second Ctrl-C does not wait for the checkpoint.
            if not any(map(_is_running, ranks)) or arrival == stop_signal == signal.SIGINT:
                _send(signal.SIGKILL, {launcher, *ranks})
            stop_signal = stop_signal or arrival
        if not all(map(_is_running, ranks)):  # the launcher would give a frozen rank 30 s to follow
            frozen |= {rank for rank in ranks if _status(rank) == psutil.STATUS_STOPPED}
            _send(signal.SIGKILL, frozen)
        if stop_signal:
            _send(stop_signal, ranks - signalled)
            signalled |= ranks
    status: int = 1 if frozen else launcher.returncode
    if status < 0:
        return 128 + (stop_signal or -status)
    if status > 256 - signal.NSIG:  # the launcher exits with -N, modulo 256, if signal N killed a rank
        return 128 + 256 - status
    return status


def _is_rank(child: psutil.Process) -> bool:
    """Return whether a child of the launcher is a rank, and not one of the short commands that its imports run."""
    with suppress(psutil.Error):
        return child.environ().keys() >= _RANK_VARIABLES
    return False


def _is_running(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


def _send(number: int, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _choose_devices(gpus: int) -> tuple[str, list[str]]:
    """Return DeepSpeed's accelerator, "cuda" or "cpu", and each rank's entry in CUDA_VISIBLE_DEVICES."""
    accelerator, visible = os.environ.get("DS_ACCELERATOR"), os.environ.get("CUDA_VISIBLE_DEVICES")
    found = 0 if accelerator == "cpu" else _count_gpus()
    if not found and accelerator in (None, "cpu"):
        if not accelerator:
            print("PyTorch sees no GPU, so the ranks run on the CPU.", file=sys.stderr)
        return "cpu", ["-1"] * gpus  # hides any GPU
    if gpus > found:
        under = "" if visible is None else f" under CUDA_VISIBLE_DEVICES={visible}"
        raise InputError(f"--gpus {gpus}, but PyTorch sees {found} GPU{'s' * (found != 1)}{under}.")
    return "cuda", [name.strip() for name in visible.split(",")][:gpus] if visible else list(map(str, range(gpus)))


def _count_gpus() -> int:
    """Count the GPUs in a child process, so that the supervisor holds neither PyTorch nor a GPU."""
    code = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    probe = subprocess.run([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE, text=True, check=False)
    if probe.returncode:
        raise InputError("PyTorch could not count the GPUs, for the reason above.")
    return int(probe.stdout.split()[-1])
