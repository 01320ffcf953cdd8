"""Steps per second with rollout.max_staleness 0 and 1, with vLLM on one core and the trainer on another.

The gain is greatest when generation and training take equally long; --kl and --prompt-tokens shift the balance.

With --stand-in it measures waiting alone, on a server that answers any number of requests after a second each: the
share of time that a DAPO trainer idles, and the time of five held-out sets beside one set of the same rows.
"""

import argparse
import asyncio
import contextlib
import io
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from aiohttp import web
from stand_in_vllm import StandIn, stand_ins, uniform_model
from workloads import hardware, read_rows, small_model, train, typical, word_prompts, write_rows

import rlhf

ROUND_SECONDS, TRAIN_SECONDS = 1.0, 1.5
PROMPTS, ROUNDS, TOKENS = 20, 5, 16  # of a round; of a step; of a response
HELD_OUT_SETS, HELD_OUT_ROWS = 5, 20  # rows of each


def differs_if_useful(prompts: list[str], **_: object) -> list[float]:
    """Give the samples of a useful prompt 0 and 1 in turn, and all others 0, so that DAPO drops their groups."""
    return [float("useful" in prompt and index % 2) for index, prompt in enumerate(prompts)]


def problems(path: Path, useful: list[bool]) -> str:
    kinds = ("useful" if is_useful else "flat" for is_useful in useful)
    return write_rows(path, [{"prompt": f"{path.stem} {row} {kind}"} for row, kind in enumerate(kinds)])


def train_quietly(settings: dict, overrides: list[str], callback: Callable[[rlhf.Event], None]) -> list[dict]:
    """Train in this process without the console's output, and return the steps' metrics."""
    with contextlib.redirect_stdout(io.StringIO()):
        run = rlhf.train(rlhf.load_recipe(settings, overrides), [differs_if_useful], callbacks=[callback])
    return read_rows(run / "metrics.jsonl")


def report_idling(settings: dict, run: Path, useful: list[bool], steps: int) -> None:
    """Train DAPO one step behind generation, and print the share of the time that is not training."""

    def lengthen_training(event: rlhf.Event) -> None:
        time.sleep(max(TRAIN_SECONDS - event.metrics["time/train"], 0))

    data = problems(run.with_suffix(".jsonl"), useful)
    overrides = [f"output_dir={run}", f"data.train={data}", f"train.steps={steps}", "rollout.max_staleness=1"]
    overrides += ["algorithm.name=dapo", "algorithm.overlong_buffer=0"]
    rows = train_quietly(settings, overrides, lengthen_training)[1:]  # the first step has no training to hide behind
    idle = sum(row["time/step"] - row["time/train"] for row in rows)
    busy = sum(max(row["time/train"], TRAIN_SECONDS) for row in rows)
    rounds = [row["dynamic_sampling/rounds"] for row in rows]
    discarded = sum(row.get("dynamic_sampling/discarded_rounds", 0) for row in rows)
    print(
        f"DAPO, {run.name} ({min(rounds)} to {max(rounds)} rounds a step): the trainer idles {idle / (idle + busy):.1%}"
        f" of the time. It used {sum(rounds)} rounds and discarded {discarded}, at a staleness of at most "
        f"{max(row['staleness/max'] for row in rows)}."
    )


def evaluation_seconds(settings: dict, run: Path, sets: int) -> float:
    """Return the time from the end of a run's only step to the end of its evaluation, with the rows in `sets` sets."""
    useful, ended = [True] * (HELD_OUT_SETS * HELD_OUT_ROWS // sets), {}
    overrides = [f"output_dir={run}", f"data.train={problems(run.with_suffix('.jsonl'), useful)}", "train.steps=1"]
    files = ", ".join(f"set{one}: {problems(run.parent / f'set{one}.jsonl', useful)}" for one in range(sets))
    overrides += [f"data.eval={{{files}}}", "eval.samples_per_prompt=2"]
    train_quietly(settings, overrides, lambda event: ended.update({event.kind: time.perf_counter()}))
    return ended["evaluation"] - ended["step"]


def on_a_stand_in(steps: int, seed: int) -> None:
    async def answer_late(server: StandIn, request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(ROUND_SECONDS)
        return await answer(server, request)

    answer, rng, rows = StandIn.complete, random.Random(seed), range(2 * steps * ROUNDS * PROMPTS)
    with tempfile.TemporaryDirectory() as temporary, patch.object(StandIn, "complete", answer_late):
        work = Path(temporary)
        model = uniform_model(work / "model")
        with stand_ins(model, TOKENS, count=1) as urls:
            rollout = {"engine": "vllm", "urls": urls, "weight_sync": "folder", "prompts_per_step": PROMPTS}
            rollout |= {"samples_per_prompt": 2, "max_new_tokens": 2 * TOKENS}
            settings = {"model": {"name": model}, "data": {"shuffle": False}, "rollout": rollout}
            print(hardware())
            report_idling(settings, work / "steady", [row % ROUNDS == 0 for row in rows], steps)
            report_idling(settings, work / "random", [rng.random() < 1 / ROUNDS for _ in rows], steps)
            one, several = (evaluation_seconds(settings, work / f"sets{sets}", sets) for sets in (1, HELD_OUT_SETS))
    print(f"{HELD_OUT_SETS} held-out sets: {several:.2f} s, {several / one:.2f}x one of the same rows ({one:.2f} s)")


def on_vllm(options: argparse.Namespace) -> None:
    trainer_core, server_core = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as temporary:
        work, seconds = Path(temporary), []
        server = work / "vllm"
        server.write_text(f'#!/bin/sh\nexec taskset -c {server_core} "{Path(options.vllm).absolute()}" "$@"\n')
        server.chmod(0o755)
        model = small_model(work / "model", 256, 4)
        for staleness in (0, 1):
            run = work / f"staleness{staleness}"
            recipe = {
                "output_dir": str(run),
                "model": {"name": model},
                "data": {"train": word_prompts(work / "prompts.jsonl", 200, options.prompt_tokens)},
                "rewards": [{"function": f"{Path(__file__).with_name('workloads.py')}:parity"}],
                "algorithm": {"log_kl": options.kl},
                "rollout": {"engine": "vllm", "max_new_tokens": 32, "max_staleness": staleness,
                            "vllm": {"program": str(server), "args": ["--max-model-len=2048"]}},
                "train": {"steps": 10},
            }  # fmt: skip
            train(
                recipe,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                preexec_fn=lambda: os.sched_setaffinity(0, {trainer_core}),
            )
            overlapped = read_rows(run / "metrics.jsonl")[2:-1]  # the steps in which the pipeline is full
            seconds.append(fmean(row["time/step"] for row in overlapped))
            phases = (f"{phase} {typical(run, f'time/{phase}'):.2f} s" for phase in ("generate", "train", "sync"))
            print(f"staleness {staleness}: {seconds[-1]:.2f} s per step ({', '.join(phases)})")
    print(f"{seconds[0] / seconds[1]:.2f}x the steps per second, on {hardware()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default=".venv-vllm/bin/vllm", help="`make test-vllm` builds this one")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--kl", action="store_true", help="add a reference pass to training")
    parser.add_argument("--stand-in", action="store_true", help="measure waiting, without vLLM")
    parser.add_argument("--steps", type=int, default=20, help="of DAPO on the stand-in; at least 2")
    parser.add_argument("--seed", type=int, default=0, help="chooses the useful prompts of its random run")
    options = parser.parse_args()
    if options.stand_in:
        on_a_stand_in(options.steps, options.seed)
    else:
        on_vllm(options)


if __name__ == "__main__":
    main()
