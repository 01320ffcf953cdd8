"""Helpers for large_step.py and many_episodes.py, which time one step of this tree and of an earlier commit."""

import argparse
import json
import subprocess
from pathlib import Path

from workloads import write_rows

ROOT = Path(__file__).resolve().parents[1]
GROUP = 16
THIS = "this tree"


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", default="3647354", help="the commit to compare with, or none")


def source_trees(work: Path, baseline: str) -> dict[str, Path]:
    """Unpack the commit `baseline` into `work`, and return the root of each tree to time, by its name."""
    if baseline == "none":
        return {THIS: ROOT}
    archive = subprocess.run(["git", "archive", baseline], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    (work / "baseline").mkdir()
    subprocess.run(["tar", "x"], cwd=work / "baseline", input=archive, check=True)
    return {baseline: work / "baseline", THIS: ROOT}


def environment_for(tree: Path) -> dict[str, str]:
    """Return the variables under which a process imports rlhf from `tree`, and runs on one CPU thread."""
    return {"PYTHONPATH": str(tree), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}


def prepare_step(run: Path, model: str, samples: int, rollout: dict, **train: int) -> list[str]:
    """Write the recipes of a small warm-up step and of a step of `samples`, and return the script that runs both."""
    groups = samples // GROUP
    rows = [{"prompt": f"Problem {index}. " + "Think it through, step by step. " * 8} for index in range(groups + 2)]
    recipes = [
        {
            "output_dir": str(folder),
            "model": {"name": model},
            "data": {"train": write_rows(run.with_suffix(".jsonl"), rows)},
            "algorithm": {"name": "dr_grpo"},
            "rollout": {"engine": "vllm", "weight_sync": "folder", "prompts_per_step": prompts,
                        "samples_per_prompt": GROUP, **rollout},
            # watched_rank.py hooks DeepSpeed's engine, which one rank has only if it is asked for.
            "train": {"steps": 1, "micro_batch_tokens": 16_384, "zero_stage": 3, **train},
        }
        for folder, prompts in ((run.with_suffix(".warm-up"), 2), (run, groups))
    ]  # fmt: skip
    run.with_suffix(".json").write_text(json.dumps(recipes))
    return [str(Path(__file__).with_name("watched_rank.py")), str(run.with_suffix(".json"))]


def read_measurements(run: Path, tree: Path, ranks: int, tokens: int) -> list[dict]:
    """Return each rank's measurements. Fail unless the step ran the code of `tree`, and trained on all `tokens`."""
    measured = [json.loads((run / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    assert (tree / "rlhf" / "__init__.py").samefile(measured[0]["package"]), measured[0]["package"]
    trained = sum(rank["trained_tokens"] for rank in measured)
    assert trained == tokens, f"{trained} of {tokens} tokens trained"
    return measured
