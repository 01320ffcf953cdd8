"""The code verifier's sandbox: a program runs, and reaches nothing that is laid out for it."""

import importlib
import os
import socket
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from reward_server.errors import ServiceFault
from reward_server.sandbox.launcher import run_script
from reward_server.sandbox.runner import Process, Sandbox
from rlhf.config.recipe import Recipe
from rlhf.doctor.findings import Finding, Status, Visit

_SECONDS, _MEMORY_MB = 20.0, 512


def check_sandbox(visit: Visit) -> Finding:
    if os.environ.get("RANK", "0") != "0":
        return Finding(Status.SKIPPED, "only rank 0 scores")
    try:
        importlib.import_module("reward_server.sandbox.confine")  # here a missing library has a name
    except (ImportError, OSError, RuntimeError) as error:
        return _unavailable(str(error), visit)
    with closing(Sandbox((run_script.__module__,))) as sandbox:
        try:
            trial = _run(sandbox, "print(6 * 7)")
        except ServiceFault as fault:
            return _unavailable(str(fault), visit)
        if trial.stdout != "42\n":
            return _unavailable(trial.failure_reason, visit)
        if escapes := _escapes(sandbox):
            way_out = "Run no model's code on this machine. Serve the code verifier elsewhere, and report this output."
            return Finding(Status.FAILED, f"a program could {', and '.join(escapes)}", way_out)
    return Finding(Status.OK, "a program runs; files, sockets and processes are refused; time and memory are limited")


def _escapes(sandbox: Sandbox) -> list[str]:
    with tempfile.TemporaryDirectory() as outside, socket.create_server(("127.0.0.1", 0)) as listener:
        file = Path(outside, "file")
        file.touch()
        attempts = {
            "read a file outside its folder": f"open({str(file)!r})",
            "write outside its folder": f"open({str(file.with_name('new'))!r}, 'w')",
            "open a connection": f"import socket; socket.socket().connect({listener.getsockname()!r})",
            "start a process": "import os; os.fork()",
            "pass its memory limit": f"bytes({2 * _MEMORY_MB} * 2**20)",
        }
        escapes = [what for what, code in attempts.items() if _run(sandbox, f"{code}; print('done')").stdout]
    endless = _run(sandbox, "import time; time.sleep(10); print('done')", seconds=0.2)
    return escapes + ["pass its time limit"] * (not endless.limit or bool(endless.stdout))


def _run(sandbox: Sandbox, code: str, seconds: float = _SECONDS) -> Process:
    return sandbox.run(partial(run_script, code), seconds, _MEMORY_MB)


def _unavailable(cause: str, visit: Visit) -> Finding:
    recipe = visit.recipe if isinstance(visit.recipe, Recipe) else None
    if recipe and _runs_code_here(recipe):
        return Finding(Status.FAILED, f"the recipe runs code, and there is no sandbox: {cause}")
    way_out = "Only the code verifier and the python tool use it. It needs Linux 6.2 with Landlock, and libseccomp."
    return Finding(Status.WARNING, f"there is no sandbox: {cause}", way_out)


def _runs_code_here(recipe: Recipe) -> bool:
    tools = recipe.rollout.environment.tools if recipe.rollout.environment else []
    verifiers = [(reward.verifier or "").split("=")[-1] for reward in recipe.rewards if not reward.url]
    return recipe.rollout.engine != "replay" and ("code" in verifiers or "rlhf.tools:python" in tools)
