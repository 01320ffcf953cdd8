"""Useful groups per generated token, and held-out accuracy, with data.sampling uniform and informative.

A small model translates phrases word by word. SFT teaches it some words, shows it two translations of others, of
which only one is rewarded, and leaves out the rest. Its pass rates, as measured, then choose the prompts: a quarter
solved, a quarter hopeless and half open. The held-out phrases are others, of the same words and in the same mix.
"""

import argparse
import contextlib
import io
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from workloads import hardware, read_rows, small_model, write_rows

import rlhf

# No word's name may start with w1, which is the end token.
TAUGHT, AMBIGUOUS, UNTAUGHT = range(200, 240), range(240, 360), range(360, 400)
TRANSLATIONS, ARROW = range(400, 460), "w2"
PHRASE, PROMPTS, TRIES = 2, 400, 32
GENERATION = {"max_new_tokens": PHRASE + 1, "local_batch_size": 512}
YIELD = "useful per 1,000 tokens"


def exact(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(text.split() == right.split()) for text, right in zip(completions, answer, strict=True)]


def text(words: list[int] | tuple[int, ...]) -> str:
    return " ".join(f"w{word}" for word in words)


def recipe(folder: Path, model: Path | str, **sections: object) -> rlhf.Recipe:
    return rlhf.load_recipe({"output_dir": str(folder), "model": {"name": str(model)}, **sections})


def warm_start(work: Path, meanings: dict[int, list[int]], rng: random.Random) -> Path:
    rows = []
    for _ in range(32_000):
        words = [rng.choice(rng.choice([TAUGHT, AMBIGUOUS, AMBIGUOUS])) for _ in range(PHRASE)]
        shown = [meanings[word][0] if word in TAUGHT else rng.choice(meanings[word]) for word in words]
        rows.append({"prompt": f"{text(words)} {ARROW}", "completion": f" {text(shown)}"})
    sft = recipe(
        work / "sft", small_model(work / "random", 128, 2, TRANSLATIONS.stop), algorithm={"name": "sft"},
        data={"train": write_rows(work / "sft.jsonl", rows)}, train={"batch_size": 64, "checkpoint_every": 1000},
        optimizer={"lr": 2e-3, "schedule": "cosine", "warmup_steps": 20},
    )  # fmt: skip
    return rlhf.train(sft) / "model"


def pass_rates(folder: Path, model: Path, rows: str) -> dict[int, float]:
    settings = recipe(folder, model, data={"eval": rows}, rollout=GENERATION, eval={"samples_per_prompt": TRIES})
    rlhf.evaluate(settings, [exact])
    return {row["eval_row"]: row["pass_rate"] for row in read_rows(folder / "pass_rates.jsonl")}


def prepare(work: Path) -> None:
    """Write the model that RL starts from, train.jsonl and eval.jsonl."""
    rng = random.Random(0)
    meanings = {word: rng.sample(TRANSLATIONS, 2) for word in (*TAUGHT, *AMBIGUOUS, *UNTAUGHT)}
    model = warm_start(work, meanings, rng)
    kinds = (TAUGHT, [*TAUGHT, *AMBIGUOUS], [*TAUGHT, *UNTAUGHT])
    phrases = list(dict.fromkeys(tuple(rng.choices(words, k=PHRASE)) for _ in range(PROMPTS + 100) for words in kinds))
    rng.shuffle(phrases)
    pool = [{"prompt": f"{text(words)} {ARROW}", "answer": text([meanings[w][0] for w in words])} for words in phrases]
    found = defaultdict(list)
    for row, rate in pass_rates(work / "pool", model, write_rows(work / "pool.jsonl", pool)).items():
        found["open" if 0.1 < rate < 0.9 else {0: "hopeless", 1: "solved"}.get(rate)].append(pool[row])
    counts = {"solved": PROMPTS // 4, "hopeless": PROMPTS // 4, "open": PROMPTS // 2}
    if scarce := [kind for kind, count in counts.items() if len(found[kind]) < 2 * count]:
        raise SystemExit(f"The warm start left too few prompts that are {' or '.join(scarce)}.")
    for name in ("eval", "train"):
        write_rows(work / f"{name}.jsonl", [found[kind].pop() for kind, count in counts.items() for _ in range(count)])


def run(work: Path, sampling: str, seed: int, lr: float, epochs: float) -> dict[str, float]:
    settings = recipe(
        work / f"{sampling}-{seed}-{lr}", work / "sft/model", seed=seed,
        data={"train": str(work / "train.jsonl"), "eval": str(work / "eval.jsonl"), "sampling": sampling},
        rollout={"prompts_per_step": 32, "samples_per_prompt": 8, **GENERATION},
        optimizer={"lr": lr}, train={"epochs": epochs}, eval={"samples_per_prompt": 4},
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        folder = rlhf.train(settings, [exact])
    samples, groups = read_rows(folder / "rollouts.jsonl"), defaultdict(set)
    for sample in samples:
        groups[sample["step"], sample["group"]].add(sample["reward"])
    useful = sum(len(rewards) > 1 for rewards in groups.values())
    tokens = sum(len(sample["response_tokens"]) for sample in samples)
    before, after = (row["sets"]["eval"] for row in read_rows(folder / "eval.jsonl"))
    figures = {"groups": len(groups), "useful": useful, YIELD: 1000 * useful / tokens}
    for mode in ("greedy", "sampled"):
        figures |= {f"{mode} before": 100 * before[mode]["reward"], f"{mode} after": 100 * after[mode]["reward"]}
    return figures


def compare(work: Path, seeds: list[int], lr: float, epochs: float) -> None:
    yields = {}
    for sampling in ("uniform", "informative"):
        runs = {f"seed {seed}": run(work, sampling, seed, lr, epochs) for seed in seeds}
        mean = {name: fmean(row[name] for row in runs.values()) for name in next(iter(runs.values()))}
        yields[sampling] = mean[YIELD]
        for label, row in (runs | {"mean": mean}).items():
            print(f"{sampling}, {label}: " + ", ".join(f"{name} {value:.4g}" for name, value in row.items()))
    print(f"lr {lr:g}: {yields['informative'] / yields['uniform']:.2f}x the useful groups per generated token\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-4, 3e-4])
    parser.add_argument("--epochs", type=float, default=4)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as work:
        with contextlib.redirect_stdout(io.StringIO()):
            prepare(Path(work))
        for lr in options.lr:
            compare(Path(work), options.seeds, lr, options.epochs)


if __name__ == "__main__":
    main()
