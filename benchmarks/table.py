"""Times every feature on this machine's CPU, beside TRL, another peer or a floor, and prints one Markdown table.

The models and data are made from a seed. A second call measures only what is missing from the results file.
"""

import argparse
import dataclasses
import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before PyTorch is imported; gpu.py is for GPUs

# isort: split
import torch
from runner import SideProcess, make_parser, measure, names_among, pending, recorded, why_no_figure
from table_inputs import count_parameters, llama_settings
from table_rows import ROWS
from workloads import hardware

LIMIT = 240  # seconds for one side
SIZES, SIDES = ("small", "large"), ("rlhf", "peer")
LIBRARIES = ("torch", "transformers", "deepspeed", "trl", "math-verify")
# glibc then keeps freed memory, which takes a quarter off TRL's step. rlhf sets up its allocator itself.
PEER_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
MARKED = re.compile(r"(?<=<!-- table begins -->\n).*(?=<!-- table ends -->)", re.DOTALL)
HEADER = ["Row", "Input", "rlhf", "Memory", "Peer", "Peer's time", "Peer's memory", "Peer's time ÷ rlhf's"]


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, ROWS, "runs/benchmark.jsonl", steps=2)
    parser.add_argument("--sizes", type=names_among(SIZES), default=",".join(SIZES), help="by default %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the models and the data")
    parser.add_argument("--layers", type=int, choices=range(1, 31), default=3, metavar="N", help="of SmolLM2's 30")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny models and inputs")
    parser.add_argument("--page", type=Path, help="also write the whole table between this Markdown file's markers")
    parser.add_argument("--vllm", default=os.environ.get("RLHF_VLLM", ".venv-vllm/bin/vllm"), help="a CPU build")
    options = parser.parse_args()
    if options.page and not (options.page.is_file() and MARKED.search(options.page.read_text())):
        parser.error(f"{options.page} needs the lines <!-- table begins --> and <!-- table ends -->.")
    options.machine = f"{hardware()}, threads: {torch.get_num_threads()}"
    return options


def make_job(row: str, size: str, side: str, options: argparse.Namespace) -> dict:
    """Return all that a result depends on, apart from the code."""
    sized = getattr(ROWS[row], size)
    return {
        "row": row, "size": size, "side": side, "input": dataclasses.asdict(sized.shrunk() if options.tiny else sized),
        "machine": options.machine, "tiny": options.tiny, "layers": options.layers, "seed": options.seed,
        "timed_steps": options.steps,
    }  # fmt: skip


def measure_in_forks(jobs: list[dict], options: argparse.Namespace) -> None:
    """Measure the jobs with one process for each side, which forks for each job and is replaced if one fails."""
    options.results.parent.mkdir(parents=True, exist_ok=True)
    # The scratch folder is beside the results, since /tmp may be in memory and some rows time the disk.
    with tempfile.TemporaryDirectory(dir=options.results.parent.absolute()) as scratch, ExitStack() as stack:
        processes: dict[str, SideProcess] = {}

        def run(job: dict, limit: float) -> dict:
            side = job["side"]
            if side not in processes or not processes[side].is_running:
                variables = {"RLHF_VLLM": options.vllm} if side == "rlhf" else PEER_VARIABLES
                processes[side] = SideProcess("table_side.py", job, options.results, Path(scratch), variables)
                stack.callback(processes[side].stop)
            return processes[side].measure(job, limit)

        measure(jobs, options, run, lambda _: LIMIT, describe)


def describe(job: dict, result: dict) -> str:
    return f"{job['row']:20}{job['size']:6}{job['side']:5} {'  '.join(cells_of(result))}"


def cells_of(result: dict) -> list[str]:
    """Return a side's time and memory, or why it has none."""
    if reason := why_no_figure(result):
        return [reason.replace("|", r"\|"), ""]
    seconds = result["seconds"]
    time = f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"
    return [time, f"{1024 * result['peak_gib']:,.0f} MiB" if "peak_gib" in result else ""]


def table_line(name: str, size: str, options: argparse.Namespace) -> list[str]:
    row, jobs = ROWS[name], [make_job(name, size, side, options) for side in SIDES]
    ours, theirs = (recorded(job, options.results) for job in jobs)
    parameters = count_parameters(llama_settings(options.layers * jobs[0]["input"]["scale"], options.tiny))
    described = row.input.format(**jobs[0]["input"], megabytes=round(4 * parameters / 1e6))
    return [row.title, described, *cells_of(ours), row.peer_name, *cells_of(theirs), ratio_cell(ours, theirs)]


def ratio_cell(ours: dict, theirs: dict) -> str:
    if "seconds" not in ours or "seconds" not in theirs:
        return ""
    ratio = theirs["seconds"] / ours["seconds"]
    return f"{ratio:.2f}×" if ratio >= 0.1 else f"{ratio:.2g}×"


def markdown(names: list[str], sizes: list[str], options: argparse.Namespace) -> str:
    """Return the table of these rows and sizes, under a caption that names the machine, the model and the versions."""
    versions = []
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    settings = llama_settings(options.layers, options.tiny)
    caption = (
        f"{options.machine}. {', '.join(versions)}.\n"
        f"Seed {options.seed}, and a model of {count_parameters(settings) / 1e6:.1f}M parameters: {options.layers} "
        f"layers of width {settings['hidden_size']}, with a vocabulary of {settings['vocab_size']:,}.\n\n"
    )
    lines = [HEADER, ["---"] * len(HEADER), *(table_line(name, size, options) for name in names for size in sizes)]
    return caption + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def main() -> int:
    options = parse_options()
    jobs = [make_job(row, size, side, options) for row in options.rows for size in options.sizes for side in SIDES]
    missing = pending(jobs, options)
    print(f"{options.machine}: measuring {len(missing)} of {len(jobs)} sides, into {options.results}", flush=True)
    measure_in_forks(missing, options)
    print(f"\n{markdown(options.rows, options.sizes, options)}", end="")
    if options.page:
        table = markdown(list(ROWS), list(SIZES), options)
        options.page.write_text(MARKED.sub(lambda _: f"\n{table}\n", options.page.read_text()))
    return int(any("failed" in recorded(job, options.results) for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
