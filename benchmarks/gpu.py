"""rlhf on one GPU under default settings, beside a plain transformers loop and TRL, on random weights.

Each side of a row runs in a process of its own, and one that fails does not stop the rest. Results are appended to a
file as they come, and a second call measures only what is missing there.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from gpu_rows import ROWS
from workloads import hardware, read_rows

import rlhf
from rlhf.runtime.processes import ChildProcess

LIMIT, VLLM_LIMIT = 240, 360  # seconds for one side


class SideProcess:
    """A process that imports its libraries at once, and measures a job when `finish` is called."""

    def __init__(self, job: dict, scratch: Path, options: argparse.Namespace) -> None:
        self._work = Path(tempfile.mkdtemp(dir=scratch))
        self._log = options.results.with_name(f"{options.results.stem}-{job['row']}-{job['side']}.log")
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "PYTHONUNBUFFERED": "1"}
        if job["side"] == "trl" and options.trl_path:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [options.trl_path, os.environ.get("PYTHONPATH")]))
        gate, self._gate = os.pipe()
        script = Path(__file__).with_name("gpu_side.py")
        command = [sys.executable, str(script), json.dumps(job), str(self._work), str(gate)]
        with self._log.open("w") as log:
            self._child = ChildProcess(command, env=environment, stdout=log, stderr=log, pass_fds=[gate])
        os.close(gate)

    def finish(self, limit: float) -> dict:
        """Let the job run for at most `limit` seconds, and return its result, or why it `failed`."""
        with suppress(BrokenPipeError):  # an import has failed, as the log will say
            os.write(self._gate, b"\n")
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(limit)
        status = self._child.process.poll()
        self._child.stop(grace_seconds=10)  # so that it ends its vLLM server before the next side starts
        if (self._work / "result.json").exists():
            return read_rows(self._work / "result.json")[0]
        shutil.rmtree(self._work, ignore_errors=True)  # a run that fails saves a checkpoint, which could fill the disk
        if status is None:
            return {"failed": f"not done after {limit:.0f} s; see {self._log}"}
        lines = self._log.read_text(errors="replace").splitlines()
        cause = next((line for line in reversed(lines) if "Error: " in line), lines[-1] if lines else "")
        return {"failed": f"exit status {status}, {cause[:300]}; see {self._log}"}

    def stop(self) -> None:
        self._child.stop()
        os.close(self._gate)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default=",".join(ROWS), help="joined by commas; all by default: %(default)s")
    parser.add_argument("--results", type=Path, default=Path("runs/gpu-benchmark.jsonl"), help="logs go beside it")
    parser.add_argument("--small", action="store_true", help="tiny models and a 32nd of the tokens, for a CPU")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end by then, and leave the rest for later")
    parser.add_argument("--limit", type=float, help=f"seconds for one side; {LIMIT}, or {VLLM_LIMIT} with vLLM")
    parser.add_argument("--again", action="store_true", help="measure rlhf even if the file has its result")
    parser.add_argument("--no-baselines", action="store_true", help="measure only rlhf")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels of one more step")
    parser.add_argument("--trl-path", help="a folder that TRL's side imports from first, such as one with vLLM")
    parser.add_argument("overrides", nargs="*", help="recipe keys for rlhf's side, such as train.zero_stage=3")
    options = parser.parse_intermixed_args()
    options.rows = list(dict.fromkeys(options.rows.split(",")))
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. The rows are {', '.join(ROWS)}.")
    if options.steps < 1:
        parser.error("--steps should be at least 1.")
    try:
        rlhf.load_recipe({"model": {"name": "unread"}, "data": {"train": "unread"}}, options.overrides)
    except rlhf.InputError as error:
        parser.error(str(error))
    return options


def make_job(row: str, side: str, machine: str, options: argparse.Namespace) -> dict:
    """Return all that a result depends on. A baseline's job has no overrides, so it serves every comparison."""
    job = {"row": row, "side": side, "machine": machine, "small": options.small, "timed_steps": options.steps}
    return job | {"overrides": options.overrides, "profiles": options.profile} if side == "rlhf" else job


def recorded(job: dict, path: Path) -> dict:
    """Return the job's newest result in the file, or an empty one."""
    return next((result for result in reversed(read_rows(path)) if result["job"] == job), {})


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


def measure(jobs: list[dict], options: argparse.Namespace, deadline: float) -> None:
    """Run the jobs in turn, and record each result. The next job's process makes its imports meanwhile."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes: list[SideProcess] = []
        for index, job in enumerate(jobs):
            limit = options.limit or (VLLM_LIMIT if ROWS[job["row"]].engine == "vllm" else LIMIT)
            started = time.monotonic()
            if deadline - started < limit / 2:
                print(
                    f"{len(jobs) - index} sides are left for another call: the next needs {limit / 2:.0f} s to spare."
                )
                return
            for upcoming in jobs[len(processes) : index + 2]:
                processes.append(SideProcess(upcoming, Path(scratch), options))
                stack.callback(processes[-1].stop)
            result = processes[index].finish(min(limit, deadline - started))
            result |= {"job": job, "process_seconds": time.monotonic() - started}
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
            print(f"[{result['process_seconds']:3.0f} s] {describe(job, result)}", flush=True)
            if "profile" in result:
                print(result["profile"], flush=True)


def speed(result: dict) -> float | None:
    """Return the median tokens per second of the steps after the first, if the side has been measured."""
    return median(step["tokens"] / step["seconds"] for step in result["steps"][1:]) if "steps" in result else None


def describe(job: dict, result: dict) -> str:
    """Return one side's line: its speed, memory and seconds, or why it has none."""
    name = f"{job['row']:12}{job['side']:7}"
    if "failed" in result:
        return f"{name}failed: {result['failed']}"
    if "skipped" in result:
        return f"{name}left out: {result['skipped']}"
    if not result:
        return f"{name}not measured"
    first, *timed = result["steps"]
    typical = {key: median(step.get(key, 0.0) for step in timed) for key in timed[-1]}
    parts = [f"{speed(result):9,.0f} tokens/s", f"peak {result['peak_gib']:.1f} GiB"]
    parts.append(f"steps of ({first['seconds']:.1f}) {' '.join(format(step['seconds'], '.2f') for step in timed)} s")
    parts += [f"{phase} {typical[phase]:.2f} s" for phase in ("generate", "train", "sync") if phase in typical]
    if "mfu" in typical:
        parts.append(f"MFU {typical['mfu']:.0%}")
    if "note" in result:
        parts.append(result["note"])
    return name + ", ".join(parts)


def compare(name: str, speeds: dict[str, float | None], is_full_size: bool) -> str:
    """Return a row's line: rlhf's speed over its baseline's, or alone if it has none, beside the goal."""
    row = ROWS[name]
    if None in speeds.values():
        return f"{name}: incomplete"
    if row.baseline:
        value, form = speeds["rlhf"] / speeds[row.baseline], "{:.2f}x"
        line = f"{name}: {form.format(value)} {'TRL' if row.baseline == 'trl' else 'the plain loop'}"
    else:
        value, form = speeds["rlhf"], "{:,.0f}"
        line = f"{name}: {form.format(value)} tokens/s"
    if row.goal is None:
        return line
    line += f"; the goal on an H100 is {form.format(row.goal)}"
    return f"{line}: {'met' if value >= row.goal else 'missed'}" if is_full_size else line


def main() -> int:
    options = parse_options()
    deadline, machine = time.monotonic() + 60 * options.minutes, hardware()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    jobs = [make_job(name, side, machine, options) for name in options.rows for side in ROWS[name].sides]
    missing = pending(jobs, options)
    print(f"{machine}: measuring {len(missing)} of {len(jobs)} sides, into {options.results}", flush=True)
    measure(missing, options, deadline)

    results = [(job, recorded(job, options.results)) for job in jobs]
    print(f"\nrlhf has {' '.join(options.overrides) or 'default settings'}. The step in brackets warms up.")
    print(*(describe(job, result) for job, result in results), "", sep="\n")
    for name in options.rows:
        speeds = {job["side"]: speed(result) for job, result in results if job["row"] == name}
        print(compare(name, speeds, is_full_size=not options.small))
    return int(any("failed" in result for _, result in results))


if __name__ == "__main__":
    sys.exit(main())
