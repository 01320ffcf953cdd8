"""Checks the libraries' versions and the code sandbox. It imports no PyTorch, so it works even where that is broken."""

import importlib
import os
import platform
import re
import socket
import tempfile
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path

from reward_server.errors import ServiceFault
from reward_server.sandbox.launcher import run_script
from reward_server.sandbox.runner import Process, Sandbox
from rlhf.config.recipe import Recipe
from rlhf.doctor.parts import Finding, PartContext, Status

# The oldest supported release and the first unsupported one, as in requirements/trainer.txt.
SUPPORTED = {"torch": ("2.11", "2.15"), "transformers": ("5.17", "5.28"), "deepspeed": ("0.20.3", "0.21")}
_ALSO_SHOWN = ("triton", "peft", "vllm")
_SANDBOX_SECONDS, _SANDBOX_MEGABYTES = 20.0, 512


def installed_versions() -> dict[str, str]:
    """Return the versions of Python and of the main libraries that are installed, without importing them."""
    versions = {"Python": platform.python_version()}
    for name in (*SUPPORTED, *_ALSO_SHOWN):
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def check_versions(context: PartContext) -> Finding:
    """Fail if a required library is missing or too old, and warn if one is newer than any that was tested."""
    versions = installed_versions()
    listing = ", ".join(f"{name} {version}" for name, version in versions.items())
    findings = [Finding(Status.OK, listing)]
    for name, (oldest, too_new) in SUPPORTED.items():
        advice = f'Run `pip install "{name}>={oldest},<{too_new}"`.'
        if name not in versions:
            findings.append(Finding(Status.FAILED, f"{name} is not installed ({listing})", advice))
        elif _release(versions[name]) < _release(oldest):
            findings.append(Finding(Status.FAILED, f"{name} is too old ({listing})", advice))
        elif _release(versions[name]) >= _release(too_new):
            findings.append(Finding(Status.WARNING, f"{name} is newer than any that was tested ({listing})", advice))
    return max(findings, key=lambda finding: finding.status)


def _release(version: str) -> list[int]:
    """Return a version's first three numbers, so that a vendor's build such as 2.11.0a0+eb65b36 counts as 2.11.0."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def check_sandbox(context: PartContext) -> Finding:
    """Check that the code verifier's sandbox runs a program, and confines it."""
    if os.environ.get("RANK", "0") != "0":
        return Finding(Status.SKIPPED, "only rank 0 scores")
    try:
        importlib.import_module("reward_server.sandbox.confine")  # imported here, the error names a missing library
    except (ImportError, OSError, RuntimeError) as error:
        return _no_sandbox(str(error), context)
    with closing(Sandbox((run_script.__module__,))) as sandbox:
        try:
            trial = _run(sandbox, "print(6 * 7)")
        except ServiceFault as fault:
            return _no_sandbox(str(fault), context)
        if trial.stdout != "42\n":
            return _no_sandbox(trial.failure_reason, context)
        if allowed := _wrongly_allowed(sandbox):
            advice = "Run no model's code on this machine. Serve the code verifier elsewhere, and report this output."
            return Finding(Status.FAILED, f"a program could {', and '.join(allowed)}", advice)
    return Finding(Status.OK, "a program runs; files, sockets and processes are refused; time and memory are limited")


def _wrongly_allowed(sandbox: Sandbox) -> list[str]:
    """Try each forbidden action in the sandbox, on a file and a socket made here, and list those that succeed."""
    with tempfile.TemporaryDirectory() as outside, socket.create_server(("127.0.0.1", 0)) as listener:
        file = Path(outside, "file")
        file.touch()
        attempts = {
            "read a file outside its folder": f"open({str(file)!r})",
            "write outside its folder": f"open({str(file.with_name('new'))!r}, 'w')",
            "open a connection": f"import socket; socket.socket().connect({listener.getsockname()!r})",
            "start a process": "import os; os.fork()",
            "pass its memory limit": f"bytes({2 * _SANDBOX_MEGABYTES} * 2**20)",
        }
        allowed = [action for action, code in attempts.items() if _run(sandbox, f"{code}; print('done')").stdout]
    sleeper = _run(sandbox, "import time; time.sleep(10); print('done')", seconds=0.2)
    if sleeper.stdout or not sleeper.limit:
        allowed.append("pass its time limit")
    return allowed


def _run(sandbox: Sandbox, code: str, seconds: float = _SANDBOX_SECONDS) -> Process:
    return sandbox.run(partial(run_script, code), seconds, _SANDBOX_MEGABYTES)


def _no_sandbox(cause: str, context: PartContext) -> Finding:
    """Report a missing sandbox: as a failure if the recipe runs code on this machine, and else as a warning."""
    if isinstance(context.recipe, Recipe) and _runs_code_here(context.recipe):
        return Finding(Status.FAILED, f"the recipe runs code, and there is no sandbox: {cause}")
    advice = "Only the code verifier and the python tool use it. It needs Linux 6.2 with Landlock, and libseccomp."
    return Finding(Status.WARNING, f"there is no sandbox: {cause}", advice)


def _runs_code_here(recipe: Recipe) -> bool:
    tools = [tool for environment in recipe.environments.values() for tool in environment.tools]
    verifiers = [(reward.verifier or "").split("=")[-1] for reward in recipe.rewards if not reward.url]
    return recipe.rollout.engine != "replay" and ("code" in verifiers or "rlhf.tools:python" in tools)
