"""Measures how long the report of a long run takes to write and to open, beside that of a run a hundredth as long.

    python benchmarks/report_page.py [--steps 1000] [--tokens 256]

The runs are made up, with 512 samples per step, and 5 responses to each of 500 held-out prompts every 10 steps. The
default needs 5 GB of temporary disk. It needs Chromium on PATH.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from rlhf.config import dump_recipe, load_recipe

GROUPS, GROUP_SIZE = 64, 8
HELD_OUT_PROMPTS, HELD_OUT_RESPONSES, EVAL_EVERY = 500, 5, 10
METRICS = [
    *("reward/mean", "accuracy", "response_len/Correct/mean", "response_len/Incorrect/mean", "kl", "entropy"),
    *("grad_norm", "clip_fraction", "time/step", "time/generate", "time/reward", "time/train", "time/sync"),
    *(f"other/{index}" for index in range(35)),
]
WORDS = ["so", "the", "sum", "is", "then", "we", "add", "12", "x^2", "\\frac{1}{2}", "=", "and"]


def make_run(folder: Path, steps: int, tokens: int) -> None:
    rng = random.Random(0)
    folder.mkdir()
    (folder / "config.yaml").write_text(dump_recipe(load_recipe("quickstart", [f"train.steps={steps}"])))
    samples = [json.dumps(make_sample(rng, index // GROUP_SIZE, tokens))[1:] for index in range(GROUPS * GROUP_SIZE)]
    with (folder / "rollouts.jsonl").open("w") as rollouts, (folder / "metrics.jsonl").open("w") as metrics:
        for step in range(1, steps + 1):
            rollouts.writelines(f'{{"step": {step}, {sample}\n' for sample in samples)
            row = {name: rng.gauss(level(step, steps), 0.03) for name in METRICS}
            print(json.dumps({"step": step} | row), file=metrics)
    make_evaluations(folder, rng, steps, tokens)


def level(step: int, steps: int) -> float:
    return 0.2 + 0.5 * math.tanh(3 * step / steps)


def make_evaluations(folder: Path, rng: random.Random, steps: int, tokens: int) -> None:
    answers = []
    for row in range(HELD_OUT_PROMPTS):
        sample = make_sample(rng, row, tokens)
        text = {key: sample[key] for key in ("prompt", "response", "details")}
        for index in range(HELD_OUT_RESPONSES):
            answers.append(json.dumps({"set": "test", "row": row, "greedy": not index, **text, "length": tokens})[1:])
    with (folder / "eval.jsonl").open("w") as evaluations, (folder / "eval_samples.jsonl").open("w") as held_out:
        for step in range(0, steps + 1, EVAL_EVERY):
            accuracy = level(step, steps)
            result = {"accuracy": accuracy, "interval": [accuracy - 0.04, accuracy + 0.04]}
            print(json.dumps({"step": step, "sets": {"test": {"greedy": result, "sampled": result}}}), file=evaluations)
            held_out.writelines(
                f'{{"step": {step}, "reward": {int(rng.random() < accuracy)}, {answer}\n' for answer in answers
            )


def make_sample(rng: random.Random, group: int, tokens: int) -> dict[str, object]:
    reward = float(rng.random() < 0.5)
    return {
        "group": group,
        "reward": reward,
        "finish_reason": "stop",
        "prompt": f"Problem {group}: " + " ".join(rng.choices(WORDS, k=60)),
        "response": " ".join(rng.choices(WORDS, k=tokens)),
        "rewards": {"math": reward},
        "details": {"math": "extracted 12"},
        "sampler_logprobs": [-rng.random() for _ in range(tokens)],
        "prompt_tokens": rng.choices(range(50_000), k=60),
        "response_tokens": rng.choices(range(50_000), k=tokens),
    }


def write(run: Path, page: Path) -> tuple[float, float]:
    """Run `rlhf report`, and return its seconds and its peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "rlhf", "report", str(run), "--out", str(page)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("rlhf report failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def seconds_to_open(browser: Browser, page: Path) -> tuple[float, float]:
    """Open the page in a new tab, and return the wall-clock and CPU seconds until it is fully drawn."""
    with browser.new_context(viewport={"width": 1440, "height": 1000}) as context:
        tab = context.new_page()
        devtools = context.new_cdp_session(tab)
        devtools.send("Performance.enable")
        tab.goto(page.as_uri())
        painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
        seconds = tab.evaluate(painted) / 1000
        used = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
        if not all(tab.locator(f"{pane} .response").count() for pane in ("#held", "#group")):
            sys.exit("the page was not drawn")
        return seconds, used["ProcessTime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=256, help="of each response")
    options = parser.parse_args()
    table: dict[str, tuple[float, ...]] = {}
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for steps in (max(1, options.steps // 100), options.steps):
            run, page = Path(scratch, f"run-{len(table)}"), Path(scratch, "report.html")
            make_run(run, steps, options.tokens)
            logs = [(run / log).stat().st_size / 1e6 for log in ("rollouts.jsonl", "eval_samples.jsonl")]
            sizes = *logs, *write(run, page), page.stat().st_size / 1e6
            shutil.rmtree(run)  # or the disk is still busy with it
            openings = [seconds_to_open(browser, page) for _ in range(5)]
            table[f"{steps} steps"] = (*sizes, *map(statistics.median, zip(*openings, strict=True)))
    short, long = table.values()
    table["ratio"] = tuple(after / before for before, after in zip(short, long, strict=True))
    titles = ("rollouts MB", "held-out MB", "write s", "peak MB", "page MB", "open s", "open CPU s")
    print(f"{'':12}" + "".join(f"{title:>12}" for title in titles))
    for name, figures in table.items():
        print(f"{name:12}" + "".join(f"{figure:12.2f}" for figure in figures))


if __name__ == "__main__":
    main()
