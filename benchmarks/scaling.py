"""Measures how time and memory scale with ranks, sequence length and batch size, on small random models and CPUs."""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

from workloads import hardware, launch, rollouts, small_model, train, typical, word_prompts, write_rows


def replay(work: Path, name: str, model: str, rows: list[dict], **train_keys: int) -> dict:
    return {
        "output_dir": str(work / name),
        "model": {"name": model},
        "algorithm": {"name": "reinforce_plus_plus"},  # it takes groups of one
        "rollout": {"engine": "replay", "replay_path": write_rows(work / f"{name}.jsonl", rows)},
        "train": {"steps": rows[-1]["step"], **train_keys},
    }


def on_ranks(work: Path, ranks: int, recipes: list[dict]) -> None:
    (work / "recipes.json").write_text(json.dumps(recipes))
    launch(ranks, [__file__, "--as-rank", str(work / "recipes.json")], threads=1)


def as_rank(recipes: Path) -> None:
    import rlhf

    for settings in json.loads(recipes.read_text()):
        run = rlhf.train(rlhf.load_recipe(settings))
        (run / f"peak-{os.environ['RANK']}").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10))


def ranks(work: Path) -> None:
    model, rows = small_model(work / "model", 384, 4), rollouts(4, 8, 8, 64, 120)
    on_ranks(work, 1, [replay(work, "one", model, rows)])
    on_ranks(
        work,
        2,
        [
            replay(work, "DP", model, rows),
            replay(work, "SP", model, rows, sequence_parallel=2, micro_batch_tokens=8192),
        ],
    )
    one = typical(work / "one", "time/step")
    for name in ("DP", "SP"):
        print(f"2 ranks by {name}: {one / typical(work / name, 'time/step'):.2f}x as fast as one ({one:.1f} s)")


def length(work: Path) -> None:
    """Measure activation memory under sequence parallelism: a rank's peak with a long sample, less with a short one."""
    model, megabytes = small_model(work / "model", 128, 2), {}
    for shards in (1, 2, 4):
        rows = {tokens: rollouts(1, 1, 2, 8, tokens - 8) for tokens in (64, 32_768)}
        recipes = [
            replay(
                work,
                f"{shards}-{tokens}",
                model,
                [first | {"response_tokens": [2]}, second],
                sequence_parallel=shards,
                micro_batch_tokens=40_000,
            )
            for tokens, (first, second) in rows.items()
        ]
        on_ranks(work, shards, recipes)
        short, long = (
            max(float(path.read_text()) for path in work.glob(f"{shards}-{tokens}/peak-*")) for tokens in rows
        )
        megabytes[shards] = long - short
        print(f"32k tokens, SP {shards}: {megabytes[shards]:.0f} MB per rank, {megabytes[shards] / megabytes[1]:.2f}x")


def batch(work: Path) -> None:
    model, prompts, results = small_model(work / "model", 256, 4), word_prompts(work / "prompts.jsonl", 300, 32), []
    for groups in (8, 80):
        memory = train({
            "output_dir": str(work / f"batch{groups}"),
            "model": {"name": model},
            "data": {"train": prompts},
            "rewards": [{"function": f"{Path(__file__).with_name('workloads.py')}:parity"}],
            "rollout": {"prompts_per_step": groups, "max_new_tokens": 56},
            "train": {"steps": 6 if groups == 8 else 3},
        })  # fmt: skip
        results.append((typical(work / f"batch{groups}", "time/step"), memory))
    (seconds, memory), (more_seconds, more_memory) = results
    print(
        f"10x the samples: {more_seconds / seconds:.1f}x the time ({seconds:.2f} s), "
        f"{more_memory / memory:.2f}x the memory ({memory:.2f} GB)"
    )


def main() -> None:
    if "--as-rank" in sys.argv:
        return as_rank(Path(sys.argv[-1]))
    parts = {part.__name__: part for part in (ranks, length, batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    print(hardware())
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](Path(work))
    return None


if __name__ == "__main__":
    main()
