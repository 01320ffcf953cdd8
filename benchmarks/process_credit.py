"""Samples needed to learn a task of several turns, with algorithm.credit process and outcome.

In each of eight turns a small random model sees a word and answers with one. Three of the turns, at random places, show
a question, whose one right answer earns 1. The others show filler and earn 0, whatever is said. An episode succeeds if
all three answers are right. Each setting gets the learning rate that is best for it on a seed of its own.
"""

import argparse
import contextlib
import io
import math
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from workloads import hardware, small_model, write_rows

import rlhf

ANSWERS = {"w2": "w5", "w3": "w9", "w4": "w2", "w5": "w7", "w6": "w3", "w7": "w8"}  # w1 is the end token
FILLER, VOCABULARY = ["w8", "w9"], 10
TURNS, QUESTIONS = 8, 3
PROMPTS, GROUP = 8, 8
TARGET, WINDOW = 0.8, 2 * PROMPTS * GROUP  # the share of successes among the latest episodes
TUNING_SEED = 0


class Quiz:
    """Shows the words of its row, one in each turn."""

    successes: ClassVar[list[bool]] = []

    async def reset(self, prompt: rlhf.Prompt) -> None:
        self.words, self.right = list(prompt.metadata["words"]), 0

    async def step(self, text: str) -> rlhf.Reply:
        is_right = text.strip() == ANSWERS.get(self.words.pop(0))
        self.right += is_right
        if self.words:
            return rlhf.Reply(f" {self.words[0]}", reward=float(is_right))
        self.successes.append(self.right == QUESTIONS)
        return rlhf.Reply(done=True, reward=float(is_right))


def prepare(work: Path) -> None:
    """Write the model and train.jsonl."""
    small_model(work / "model", 128, 2, VOCABULARY)
    rng, rows = random.Random(0), []
    for _ in range(2000):
        words = rng.choices(list(ANSWERS), k=QUESTIONS) + rng.choices(FILLER, k=TURNS - QUESTIONS)
        rng.shuffle(words)
        rows.append({"prompt": words[0], "words": words})
    write_rows(work / "train.jsonl", rows)


def has_learned(_: object = None) -> bool:
    return sum(Quiz.successes[-WINDOW:]) >= TARGET * WINDOW


def samples_needed(work: Path, credit: str, seed: int, lr: float, steps: int) -> float:
    """Train until the target is reached, and return the episodes played, or infinity if `steps` were too few."""
    Quiz.successes.clear()
    settings = {
        "output_dir": str(work / f"{credit}-{seed}-{lr}"), "seed": seed,
        "model": {"name": str(work / "model"), "dtype": "float32"},
        "data": {"train": str(work / "train.jsonl")}, "algorithm": {"name": "grpo", "credit": credit}, "rewards": [],
        "rollout": {
            "engine": "local", "prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "max_new_tokens": 2 * TURNS,
            "stop": ["w"],  # every word ends its turn
            "environment": {"factory": f"{__name__}:Quiz", "max_turns": TURNS},
        },
        "optimizer": {"lr": lr}, "train": {"steps": steps, "checkpoint_every": steps},
    }  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        rlhf.train(settings, callbacks=[has_learned])
    needed = len(Quiz.successes) if has_learned() else math.inf
    rate = fmean(Quiz.successes[-WINDOW:])
    print(f"{credit}, seed {seed}, lr {lr:g}: {needed:,} samples, ending at {rate:.0%} success", flush=True)
    return needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3], help="the first wins a tie")
    parser.add_argument("--steps", type=int, default=80)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        prepare(work := Path(folder))
        for credit in ("outcome", "process"):
            tuned = {lr: samples_needed(work, credit, TUNING_SEED, lr, options.steps) for lr in options.lr}
            lr = min(tuned, key=tuned.__getitem__)
            needed = [samples_needed(work, credit, seed, lr, options.steps) for seed in options.seeds]
            print(f"{credit}: a mean of {fmean(needed):,.0f} samples at lr {lr:g}\n")


if __name__ == "__main__":
    main()
