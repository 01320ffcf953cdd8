"""The process in which a rank's parts run. A crash, a hang or a poisoned GPU context then costs one part, not all."""

import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from rlhf.doctor.findings import Finding, Status, Visit
from rlhf.runtime.errors import InputError, RunError

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
_LAST_LINES = 40


class Worker:
    """The ranks' workers meet at `port`."""

    def __init__(self, port: int) -> None:
        self.broken = False  # its part did not come to an end, so its peers may be waiting in a collective
        self.died = False
        self._log = tempfile.NamedTemporaryFile(prefix="rlhf-doctor-")  # noqa: SIM115
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log.name, port))
        with theirs:
            self._process.start()

    def begin(self, check: str, visit: Visit) -> None:
        self._log.truncate(0)
        self._pipe.send((check, visit))

    def wait(self, seconds: float) -> Finding | None:
        try:
            if self._pipe.poll(seconds):
                finding, self.broken = self._pipe.recv()
                return finding if self.broken else self._with_warnings(finding)
            if self._process.is_alive():  # a child of its own may hold the pipe open
                return None
        except (EOFError, ConnectionError):
            self._process.join()
        self.broken = self.died = True
        return self._last_words()

    def close(self) -> None:
        self._process.kill()  # servers and sandboxes that it started end with it
        self._process.join()
        self._pipe.close()
        self._log.close()

    def _output(self) -> list[str]:
        return Path(self._log.name).read_text(errors="replace").splitlines()

    def _with_warnings(self, finding: Finding) -> Finding:
        """Kernels that give way to plain PyTorch leave the result right, and the run slower."""
        warned = [line for line in self._output() if "train.compile" in line or "Recurrent layers run in" in line]
        return Finding(Status.WARNING, finding.text, warned[0]) if warned and finding.status == Status.OK else finding

    def _last_words(self) -> Finding:
        """With several ranks, the trainer ends its process after it has printed an error."""
        code, lines = self._process.exitcode or 0, self._output()
        errors = [at for at, line in enumerate(lines) if line.startswith("error: ")]
        if code < 0:
            cause = f"the process was ended by {signal.Signals(-code).name}"
        elif errors:
            message = "\n".join(lines[errors[-1] :]).removeprefix("error: ")
            return Finding(Status.FAILED, message, way_out="" if code == 2 else None)
        elif any(line.startswith("Traceback") for line in lines):
            cause = lines[-1]
        else:
            return Finding(Status.FAILED, f"the process exited with status {code}")
        return Finding(Status.FAILED, cause, traceback="\n".join(lines[-_LAST_LINES:]))


def _serve(pipe: Connection, log: str, port: int) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the monitor
    multiprocessing.set_start_method("fork", force=True)  # or libraries' locks get names, which a kill leaves behind
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(_ENVIRONMENT, MASTER_PORT=str(port))
    while True:
        outcome = _run(*pipe.recv())
        sys.stdout.flush()
        pipe.send(outcome)


def _run(check: str, visit: Visit) -> tuple[Finding, bool]:
    """The finding, and whether the part broke off."""
    try:
        gc.disable()  # the libraries make a million objects that never become garbage
        function = pkgutil.resolve_name(f"{__package__}.{check}")
        gc.enable()
        return function(visit), False
    except InputError as error:
        return Finding(Status.FAILED, str(error), way_out=""), True  # its text has one
    except RunError as error:
        return Finding(Status.FAILED, str(error)), True
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        return Finding(Status.FAILED, cause, traceback=traceback.format_exc().rstrip()), True


def end_with_parent() -> None:
    """Wait for the process that started this one to end, however it does, and then exit."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
