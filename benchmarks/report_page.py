"""How long the report of a long run takes to write and to open, beside that of a run a hundredth as long.

    python benchmarks/report_page.py [--steps 1000] [--tokens 256]

The runs are made up, with 512 samples a step; the default needs 5 GB of temporary disk. It needs Chromium on PATH.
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
    with (
        (folder / "rollouts.jsonl").open("w") as rollouts,
        (folder / "metrics.jsonl").open("w") as metrics,
        (folder / "eval.jsonl").open("w") as evaluations,
    ):
        for step in range(1, steps + 1):
            level = 0.2 + 0.5 * math.tanh(3 * step / steps)
            rollouts.writelines(f'{{"step": {step}, {sample}\n' for sample in samples)
            print(json.dumps({"step": step} | {name: rng.gauss(level, 0.03) for name in METRICS}), file=metrics)
            if step % 10 == 0:
                result = {"accuracy": level, "interval": [level - 0.04, level + 0.04]}
                sets = {"test": {"greedy": result, "sampled": result}}
                print(json.dumps({"step": step, "sets": sets}), file=evaluations)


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
    """The whole command's seconds and peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "rlhf", "report", str(run), "--out", str(page)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("rlhf report failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def seconds_to_open(browser: Browser, page: Path) -> tuple[float, float]:
    """In a new tab, until the frame after all is drawn: by the clock, and of CPU time in the tab's process."""
    with browser.new_context(viewport={"width": 1440, "height": 1000}) as context:
        tab = context.new_page()
        devtools = context.new_cdp_session(tab)
        devtools.send("Performance.enable")
        tab.goto(page.as_uri())
        painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
        seconds = tab.evaluate(painted) / 1000
        used = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
        if not tab.locator(".response").count():
            sys.exit("the page was not drawn")
        return seconds, used["ProcessTime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=256, help="of each response")
    options = parser.parse_args()
    table = {}
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for steps in (max(1, options.steps // 100), options.steps):
            run, page = Path(scratch, f"run-{len(table)}"), Path(scratch, "report.html")
            make_run(run, steps, options.tokens)
            sizes = (run / "rollouts.jsonl").stat().st_size / 1e6, *write(run, page), page.stat().st_size / 1e6
            shutil.rmtree(run)  # or the disk is still busy with it
            openings = [seconds_to_open(browser, page) for _ in range(5)]
            table[f"{steps} steps"] = (*sizes, *map(statistics.median, zip(*openings, strict=True)))
    short, long = table.values()
    table["ratio"] = tuple(after / before for before, after in zip(short, long, strict=True))
    print(
        f"{'':12}"
        + "".join(f"{title:>12}" for title in ("log MB", "write s", "peak MB", "page MB", "open s", "open CPU s"))
    )
    for name, figures in table.items():
        print(f"{name:12}" + "".join(f"{figure:12.2f}" for figure in figures))


if __name__ == "__main__":
    main()
