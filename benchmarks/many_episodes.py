"""Measures how CPU time grows with the number of two-turn episodes, at 1,024 descriptors, beside an earlier commit.

One rank plays an environment against stand-in vLLM servers. CPU time is that of all its threads, from the servers'
start-up probe until the reward function is called. Threads and descriptors are the most seen in 50 polls a second.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from beside_baseline import (
    GROUP,
    THIS,
    add_baseline_option,
    environment_for,
    prepare_step,
    read_measurements,
    source_trees,
)
from stand_in_vllm import stand_ins, uniform_model
from workloads import hardware

import rlhf

DESCRIPTORS = 1024


class TwoTurns:
    def reset(self, prompt: object) -> None:
        self.turns = 0

    def step(self, message: str) -> rlhf.Reply:
        self.turns += 1
        return rlhf.Reply("Check that again.", done=self.turns == 2)


def run_limited(arguments: list[str], tree: Path, log: Path) -> tuple[int, int, int]:
    """Run Python under the limit on descriptors, and return its exit status and its peak threads and descriptors."""
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, *arguments], env=os.environ | environment_for(tree), stdout=output,
            stderr=subprocess.STDOUT, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, [DESCRIPTORS] * 2),
        )  # fmt: skip
    threads = descriptors = 0
    while process.poll() is None:
        with suppress(psutil.Error):  # it has just ended
            threads, descriptors = max(threads, process.num_threads()), max(descriptors, process.num_fds())
        time.sleep(0.02)
    return process.returncode, threads, descriptors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1024, help=f"in groups of {GROUP}; then four times as many")
    parser.add_argument("--tokens", type=int, default=64, help="a turn")
    add_baseline_option(parser)
    options = parser.parse_args()
    if options.samples < GROUP or options.samples % GROUP:
        parser.error(f"it takes whole groups of {GROUP} samples")

    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        model = uniform_model(work / "model")
        with stand_ins(model, options.tokens) as urls:
            environment = {"factory": f"{Path(__file__).resolve()}:TwoTurns"}
            rollout = {"urls": urls, "max_new_tokens": 3 * options.tokens, "environment": environment}
            for index, (name, tree) in enumerate(source_trees(work, options.baseline).items()):
                seconds = []
                for samples in (options.samples, 4 * options.samples):
                    run, log = work / f"run-{index}-{samples}", work / "log"
                    status, threads, descriptors = run_limited(prepare_step(run, model, samples, rollout), tree, log)
                    if status and name == THIS:
                        sys.exit(log.read_text()[-3000:])
                    if status:
                        outcome = f"failed ({log.read_text().strip().splitlines()[-1].strip()})"
                    else:
                        [measured] = read_measurements(run, tree, 1, samples * 2 * options.tokens)
                        seconds.append(measured["receiving_cpu"])
                        outcome = f"{seconds[-1]:.2f} CPU seconds"
                    print(f"{name}, {samples:,} samples: {outcome}, {threads} threads, {descriptors} descriptors")
                if len(seconds) == 2:
                    print(f"{name}: 4x the samples take {seconds[1] / seconds[0]:.2f}x the CPU (at most 4.5)")


if __name__ == "__main__":
    main()
