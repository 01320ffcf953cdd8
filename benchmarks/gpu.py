"""rlhf on one GPU under default settings, beside a plain transformers loop and TRL, on random weights.

Each side of a row runs in a process of its own, and a second call measures only what is missing.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from gpu_rows import ROWS
from runner import SideProcess, make_parser, measure, pending, recorded, why_no_figure
from workloads import hardware

import rlhf

LIMIT, VLLM_LIMIT = 240, 360  # seconds for one side


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, ROWS, "runs/gpu-benchmark.jsonl", steps=3)
    parser.add_argument("--small", action="store_true", help="tiny models and a 32nd of the tokens, for a CPU")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels of one more step")
    parser.add_argument("--trl-path", help="a folder that TRL's side imports from first, such as one with vLLM")
    parser.add_argument("overrides", nargs="*", help="recipe keys for rlhf's side, such as train.zero_stage=3")
    options = parser.parse_intermixed_args()
    try:
        rlhf.load_recipe({"model": {"name": "unread"}, "data": {"train": "unread"}}, options.overrides)
    except rlhf.InputError as error:
        parser.error(str(error))
    return options


def make_job(row: str, side: str, machine: str, options: argparse.Namespace) -> dict:
    """Return all that a result depends on. A baseline's job has no overrides, so it serves every comparison."""
    job = {"row": row, "side": side, "machine": machine, "small": options.small, "timed_steps": options.steps}
    return job | {"overrides": options.overrides, "profiles": options.profile} if side == "rlhf" else job


def measure_on_device(jobs: list[dict], options: argparse.Namespace) -> None:
    """Measure each job in a new process. The next job's process makes its imports meanwhile."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes: list[SideProcess] = []

        def run(job: dict, limit: float) -> dict:
            index = jobs.index(job)
            for upcoming in jobs[len(processes) : index + 2]:
                variables = variables_of(upcoming, options)
                processes.append(SideProcess("gpu_side.py", upcoming, options.results, Path(scratch), variables))
                stack.callback(processes[-1].stop)
            result = processes[index].measure(job, limit)
            processes[index].stop()
            return result

        measure(jobs, options, run, lambda job: VLLM_LIMIT if ROWS[job["row"]].engine == "vllm" else LIMIT, describe)


def variables_of(job: dict, options: argparse.Namespace) -> dict[str, str]:
    if job["side"] == "trl" and options.trl_path:
        return {"PYTHONPATH": os.pathsep.join(filter(None, [options.trl_path, os.environ.get("PYTHONPATH")]))}
    return {}


def speed(result: dict) -> float | None:
    """Return the median tokens per second of the steps after the first, if the side has been measured."""
    return median(step["tokens"] / step["seconds"] for step in result["steps"][1:]) if "steps" in result else None


def describe(job: dict, result: dict) -> str:
    """Return one side's line: its speed, memory and seconds, or why it has none."""
    name = f"{job['row']:12}{job['side']:7}"
    if reason := why_no_figure(result):
        return name + reason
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
    options, machine = parse_options(), hardware()
    jobs = [make_job(name, side, machine, options) for name in options.rows for side in ROWS[name].sides]
    missing = pending(jobs, options)
    print(f"{machine}: measuring {len(missing)} of {len(jobs)} sides, into {options.results}", flush=True)
    measure_on_device(missing, options)

    results = [(job, recorded(job, options.results)) for job in jobs]
    print(f"\nrlhf has {' '.join(options.overrides) or 'default settings'}. The step in brackets warms up.")
    print(*(describe(job, result) for job, result in results), "", sep="\n")
    for name in options.rows:
        speeds = {job["side"]: speed(result) for job, result in results if job["row"] == name}
        print(compare(name, speeds, is_full_size=not options.small))
    return int(any("failed" in result for _, result in results))


if __name__ == "__main__":
    sys.exit(main())
