"""Trains GRPO and Dr. GRPO from one recipe, with the same seeds, and compares them in a table and a report.

The arms differ in algorithm.name alone. Run it again to resume.
"""

import argparse
import subprocess
from pathlib import Path
from statistics import fmean

from workloads import PROGRAMS, read_rows

import rlhf

ARMS = ("grpo", "dr_grpo")
LATE_METRICS = ("reward/mean", "response_len/Correct/mean", "response_len/Incorrect/mean", "kl", "grad_norm")


def figures(run: Path) -> dict[str, float]:
    """Return a run's held-out accuracy before and after training, and its mean metrics over the last quarter."""
    rows, evaluations = read_rows(run / "metrics.jsonl"), read_rows(run / "eval.jsonl")
    late = rows[-max(1, len(rows) // 4) :]
    held_out = {
        f"held-out {mode} accuracy, {when}": next(iter(row["sets"].values()))[mode]["accuracy"]
        for mode in ("greedy", "sampled")
        for when, row in (("before", evaluations[0]), ("after", evaluations[-1]))
    }
    series = {name: [row[name] for row in late if name in row] for name in LATE_METRICS}
    return held_out | {f"`{name}`, last quarter": fmean(values) for name, values in series.items() if values}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="comparison/laptop")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--gpus", type=int, help="launch on this many")
    options = parser.parse_args()
    folder = Path(rlhf.load_recipe(options.recipe, options.overrides).output_dir)
    runs = {(arm, seed): folder / f"{arm}-{seed}" for seed in range(options.seeds) for arm in ARMS}
    launcher = [PROGRAMS / "deepspeed", f"--num_gpus={options.gpus}", "--module", "rlhf.train"]
    for (arm, seed), run in runs.items():
        overrides = [*options.overrides, f"algorithm.name={arm}", f"seed={seed}", f"output_dir={run}"]
        subprocess.run(
            [*(launcher if options.gpus else [PROGRAMS / "rlhf", "train"]), options.recipe, *overrides], check=True
        )
    subprocess.run([PROGRAMS / "rlhf", "report", *runs.values(), "--out", folder / "report.html"], check=True)

    results = {key: figures(run) for key, run in runs.items()}
    print(f"| Mean (least to greatest) over seeds | {' | '.join(ARMS)} |\n|---|---|---|")
    for name in dict.fromkeys(name for result in results.values() for name in result):
        columns = (
            [result[name] for (own, _), result in results.items() if own == arm and name in result] for arm in ARMS
        )
        cells = (
            f"{fmean(values):.3g} ({min(values):.3g} to {max(values):.3g})" if values else "" for values in columns
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
