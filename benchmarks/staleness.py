"""Steps per second with rollout.max_staleness 0 and 1, with vLLM on one core and the trainer on another.

The gain is greatest when generation and training take equally long; --kl and --prompt-tokens shift the balance.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import fmean

from workloads import hardware, read_rows, small_model, train, typical, word_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default=".venv-vllm/bin/vllm", help="`make test-vllm` builds this one")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--kl", action="store_true", help="add a reference pass to training")
    options = parser.parse_args()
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


if __name__ == "__main__":
    main()
