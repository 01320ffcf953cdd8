"""Runs the jobs of `table.py` and `gpu.py`. A job is one side of one row: rlhf, or what it is compared with.

Each job runs in a process of its own under a time limit, and one that fails does not stop the rest. Results are
appended to a JSONL file as they come, and a second call measures only what is missing there.
"""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from workloads import read_rows, write_rows

from rlhf.runtime.processes import ChildProcess

RESULT = "result.json"


def make_parser(description: str, rows: Collection[str], results: str, steps: int) -> argparse.ArgumentParser:
    """Return a parser of the flags that both scripts take."""

    def at_least_one(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("should be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rows", type=names_among(rows), default=",".join(rows), help="by default %(default)s")
    parser.add_argument("--results", type=Path, default=Path(results), help="logs go beside it")
    parser.add_argument("--steps", type=at_least_one, default=steps, help="timed, after one that warms up")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end by then, and leave the rest for later")
    parser.add_argument("--limit", type=float, help="seconds for one side")
    parser.add_argument("--again", action="store_true", help="measure rlhf even if the file has its result")
    parser.add_argument("--no-baselines", action="store_true", help="measure only rlhf")
    return parser


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    """Return an argparse type for some of the `known` names, joined by commas."""

    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}. Choose among {', '.join(known)}.")
        return chosen

    return names


def recorded(job: dict, path: Path) -> dict:
    """Return the job's newest result in the file, or an empty one."""
    results = read_rows(path) if path.exists() else []
    return next((result for result in reversed(results) if result["job"] == job), {})


def pending(jobs: list[dict], options: argparse.Namespace) -> list[dict]:
    """Return the jobs to measure. Those that have failed before come last, as they may well fail again."""
    fresh, failed = [], []
    for job in jobs:
        result, is_ours = recorded(job, options.results), job["side"] == "rlhf"
        if options.no_baselines and not is_ours:
            continue
        if not result or (options.again and is_ours):
            fresh.append(job)
        elif "failed" in result:
            failed.append(job)
    return fresh + failed


def measure(
    jobs: list[dict],
    options: argparse.Namespace,
    run: Callable[[dict, float], dict],
    default_limit: Callable[[dict], float],
    describe: Callable[[dict, dict], str],
) -> None:
    """Run the jobs in turn, and record and print each result. `run` takes a job and its time limit in seconds."""
    deadline = time.monotonic() + 60 * options.minutes
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for index, job in enumerate(jobs):
        limit, started = options.limit or default_limit(job), time.monotonic()
        if deadline - started < limit / 2:
            print(f"{len(jobs) - index} sides are left for another call: the next needs {limit / 2:.0f} s to spare.")
            return
        result = run(job, min(limit, deadline - started))
        result |= {"job": job, "process_seconds": time.monotonic() - started}
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(f"[{result['process_seconds']:3.0f} s] {describe(job, result)}", flush=True)
        if "profile" in result:
            print(result["profile"], flush=True)


def why_no_figure(result: dict) -> str | None:
    """Return why a side has no figure, or None if it has one."""
    if "failed" in result:
        return f"failed: {result['failed']}"
    if "skipped" in result:
        return f"left out: {result['skipped']}"
    return None if result else "not measured"


def log_of(job: dict, results: Path) -> Path:
    name = "-".join(job[key] for key in ("row", "size", "side") if key in job)
    return results.with_name(f"{results.stem}-{name}.log")


class SideProcess:
    """A script that imports the libraries of `job`'s side at once, and then measures the jobs that it is sent.

    The script reads them with `received_jobs`, and answers each with `report`. It ends if a job fails.
    """

    def __init__(self, script: str, job: dict, results: Path, scratch: Path, variables: dict[str, str]) -> None:
        self._results, self._scratch = results, scratch
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "PYTHONUNBUFFERED": "1"} | variables
        reader, self._writer = os.pipe()
        command = [sys.executable, str(Path(__file__).with_name(script)), job["side"], str(reader)]
        with log_of(job, results).open("w") as log:
            self._child = ChildProcess(command, env=environment, stdout=log, stderr=log, pass_fds=[reader])
        os.close(reader)

    @property
    def is_running(self) -> bool:
        return self._child.process.poll() is None

    def measure(self, job: dict, limit: float) -> dict:
        """Let the job run for at most `limit` seconds, and return its result, or why it `failed`."""
        work, log = Path(tempfile.mkdtemp(dir=self._scratch)), log_of(job, self._results)
        deadline = time.monotonic() + limit
        with suppress(BrokenPipeError):  # an import has failed, as the log will say
            os.write(self._writer, f"{json.dumps([job, str(work), str(log)])}\n".encode())
        while self.is_running and not (work / RESULT).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        result = read_rows(work / RESULT)[0] if (work / RESULT).exists() else self._give_up(limit, log)
        shutil.rmtree(work, ignore_errors=True)  # checkpoints could fill the disk
        return result

    def _give_up(self, limit: float, log: Path) -> dict:
        """End the process, and return the result of a job that gave none."""
        status = self._child.process.poll()
        self.stop()
        if status is None:
            return {"failed": f"not done after {limit:.0f} s; see {log}"}
        lines = log.read_text(errors="replace").splitlines()
        cause = next((line for line in reversed(lines) if "error: " in line.lower()), lines[-1] if lines else "")
        return {"failed": f"exit status {status}, {cause[:300]}; see {log}"}

    def stop(self) -> None:
        self._child.stop(grace_seconds=10)  # so that it ends its vLLM server before the next side starts
        if self._writer is not None:
            os.close(self._writer)
            self._writer = None


def received_jobs() -> Iterator[tuple[dict, Path]]:
    """In a `SideProcess`, yield each job with an empty folder to work in, and send all output to that job's log."""
    with os.fdopen(int(sys.argv[2])) as lines:
        for job, work, log in map(json.loads, lines):
            with Path(log).open("w") as file:
                os.dup2(file.fileno(), sys.stdout.fileno())
                os.dup2(file.fileno(), sys.stderr.fileno())
            yield job, Path(work)


def report(work: Path, result: dict) -> None:
    """In a `SideProcess`, hand back the result of the job whose folder is `work`."""
    write_rows(work / "result.draft", [result])
    (work / "result.draft").rename(work / RESULT)
