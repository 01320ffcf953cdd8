"""Runs the parts on every rank, each rank in a worker process, and prints a line for each."""

import shutil
import signal
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from reward_server.secrets import redact
from rlhf.config.recipe import AnyRecipe
from rlhf.doctor import parts
from rlhf.doctor.findings import Finding, Status, Visit
from rlhf.doctor.out_of_memory import explain_out_of_memory
from rlhf.doctor.peers import Peers
from rlhf.doctor.worker import Worker
from rlhf.runtime.errors import InputError, Stopped
from rlhf.runtime.launcher import stop_signals
from rlhf.runtime.network import free_ports
from rlhf.runtime.text import printable

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2  # for a rank to report its own cause, once another has broken off
_LABELS = {
    Status.SKIPPED: ("skipped", "dim"),
    Status.OK: ("ok", "green"),
    Status.WARNING: ("warning", "yellow"),
    Status.FAILED: ("FAILED", "bold red"),
}


def run_doctor(recipe: AnyRecipe | None) -> int:
    """Every rank calls this. Returns 1 if a part failed, and else 0."""
    started, peers = time.monotonic(), Peers()
    terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=peers.rank > 0)
    statuses: dict[str, Status] = {}
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        scratch = peers.gather(None if peers.rank else _scratch(recipe, peers))[0]
        assert scratch
        if peers.rank == 0:
            stack.callback(_tidy, scratch, statuses)
        monitor = _Monitor(peers)
        stack.callback(monitor.dismiss)
        for part in (part for part in parts.PARTS if recipe or not part.needs_recipe):
            began = time.monotonic()
            if part.needs_devices and statuses.get("devices") == Status.FAILED:
                finding = Finding(Status.SKIPPED, "it needs the devices")
            else:
                finding = explain_out_of_memory(monitor.examine(part, Visit(recipe, scratch / part.name)))
            statuses[part.name] = finding.status
            _print_line(terminal, part, finding, time.monotonic() - began)

    failed, warned = ([name for name in statuses if statuses[name] == kind] for kind in (Status.FAILED, Status.WARNING))
    verdict = f"Failed: {', '.join(failed)}." if failed else "No part failed."
    warnings = f" Warnings: {', '.join(warned)}." if warned else ""
    if failed and scratch.exists():
        terminal.print(f"The failed parts' models and logs are in {scratch}")
    terminal.print(f"{verdict}{warnings} It took {time.monotonic() - started:.0f} s.", style="bold")
    peers.leave()
    return 1 if failed else 0


class _Monitor:
    """Workers serve part after part. After one breaks off on any rank, all are replaced."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._worker: Worker | None = None

    def examine(self, part: parts.Part, visit: Visit) -> Finding:
        peers = self._peers
        worker = self._worker = self._worker or Worker(peers.gather(free_ports(1)[0])[0])
        worker.begin(part.check, visit)
        own = self._await(worker, part)
        reports = peers.gather((own, worker.broken, worker.died), part.seconds)
        if any(broken for _, broken, _ in reports):
            self.dismiss()
        return _merge([(finding, died) for finding, _, died in reports])

    def dismiss(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _await(self, worker: Worker, part: parts.Part) -> Finding | None:
        """None if this rank was still waiting for one that broke off."""
        flag, deadline = f"broken/{part.name}", time.monotonic() + part.seconds
        while (finding := worker.wait(_POLL_SECONDS)) is None:
            if self._peers.sees_flag(flag):
                return worker.wait(_GRACE_SECONDS)
            if time.monotonic() > deadline:
                finding, worker.broken = Finding(Status.FAILED, f"it did not end within {part.seconds:g} s"), True
                break
        if worker.broken:
            self._peers.raise_flag(flag)
        return finding


def _merge(reports: list[tuple[Finding | None, bool]]) -> Finding:
    """The worst rank's finding. A death is the cause of the other ranks' errors, if it left any words."""

    def weight(rank: int) -> tuple[int, bool, bool]:
        finding, died = reports[rank]
        if finding is None:
            return -1, False, False
        return finding.status, died, not finding.text.startswith(("the process exited", "another rank died"))

    rank = max(range(len(reports)), key=weight)
    finding = reports[rank][0]
    assert finding
    return replace(finding, text=f"on rank {rank}, {finding.text}") if rank else finding


def _print_line(terminal: Console, part: parts.Part, finding: Finding, seconds: float) -> None:
    label, style = _LABELS[finding.status]
    first, *rest = printable(redact(finding.text)).splitlines()
    terminal.print(f"{label:8}", style=style, end="")
    terminal.print(f"{part.name:12}{seconds:6.1f} s  {first}")
    way_out = part.way_out if finding.way_out is None and finding.status == Status.FAILED else finding.way_out or ""
    for line in (*rest, *printable(way_out).splitlines()):
        terminal.print(f"{'':30}{line}")
    if finding.traceback and not terminal.quiet:
        print(
            textwrap.indent(printable(redact(finding.traceback)), "    | ", lambda _: True), file=sys.stderr, flush=True
        )


def _scratch(recipe: AnyRecipe | None, peers: Peers) -> Path:
    """Several machines need a folder that they share, as a run does."""
    parent = None
    if not peers.on_one_machine:
        wanted = Path(recipe.output_dir if recipe else ".").expanduser().absolute()
        parent = next(place for place in (wanted, *wanted.parents) if place.exists())
    try:
        return Path(tempfile.mkdtemp(prefix=".rlhf-doctor-", dir=parent))
    except OSError as error:
        raise InputError(f"the doctor needs a folder to write in: {error}") from None


def _tidy(scratch: Path, statuses: dict[str, Status]) -> None:
    for folder in list(scratch.iterdir()):
        if statuses.get(folder.name) != Status.FAILED:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        scratch.rmdir()


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(number)
