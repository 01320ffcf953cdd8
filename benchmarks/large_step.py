"""Measures what a large step costs outside the model, beside an earlier commit, on CPU ranks and stand-in vLLM servers.

A pass is a micro-batch from the start of DeepSpeed's `forward` to the end of its `backward`, or a call of its `step`.

Receiving: from the servers' start-up probe until the reward function is called. It covers prompts, requests, parsing,
    decoding text, and the function's arguments, `completion_ids` among them.
Held up: all the time from then until the checkpoint begins that is not in a pass. It covers masks, advantages, metrics,
    planning, packing, sending work to ranks, collecting results, and logs. Ranks run in lockstep, so each gap between
    passes counts as long as the slowest rank's. Added in full is the CPU time of rank 0's other Python threads during
    passes, as a thread that writes logs takes the interpreter from training.
Memory: a rank's peak resident size before the checkpoint, less its size once the model was loaded.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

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
from workloads import hardware, launch

RECEIVING, HELD_UP, MEMORY = "Receiving, s", "Held up by bookkeeping and logs, s", "Rank 0's memory, MB"
OTHER_RANK = "Another rank's bytes per token it trains"


def figures(ranks: list[dict]) -> dict[str, float]:
    """Work out the table's figures from each rank's measurements."""
    rank_0 = ranks[0]
    passes = [[one for one in rank["passes"] if one["start"] > rank_0["scored"]] for rank in ranks]
    gaps = [[later["start"] - one["end"] for one, later in itertools.pairwise(own)] for own in passes]
    held_up = {
        "  before the first pass": max(own[0]["start"] for own in passes) - rank_0["scored"],
        "  between passes": sum(map(max, zip(*gaps, strict=True))),
        "  by other threads in passes": sum(one["others_cpu"][1] - one["others_cpu"][0] for one in passes[0]),
        "  after the last pass": max(rank["ended"] for rank in ranks) - max(own[-1]["end"] for own in passes),
    }
    return {
        RECEIVING: rank_0["receiving"],
        "  rank 0's CPU time": rank_0["receiving_cpu"],
        HELD_UP: sum(held_up.values()),
        **held_up,
        "In passes, not counted, s": sum(one["end"] - one["start"] for one in passes[0]),
        MEMORY: rank_0["memory"] / 1e6,
        OTHER_RANK: max(rank["memory"] / rank["trained_tokens"] for rank in ranks[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=8192, help=f"in groups of {GROUP}")
    parser.add_argument("--tokens", type=int, default=2000, help="a response")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro-batch-tokens", type=int, default=16_384)
    add_baseline_option(parser)
    options = parser.parse_args()
    if options.ranks < 2 or options.samples < GROUP * options.ranks or options.samples % GROUP:
        parser.error(f"it takes at least 2 ranks, and whole groups of {GROUP} samples, at least one for each rank")

    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        model = uniform_model(work / "model")
        with stand_ins(model, options.tokens) as urls:
            for index, (name, tree) in enumerate(source_trees(work, options.baseline).items()):
                run, rollout = work / f"run-{index}", {"urls": urls, "max_new_tokens": options.tokens + 1}
                step = prepare_step(run, model, options.samples, rollout, micro_batch_tokens=options.micro_batch_tokens)
                os.environ.update(environment_for(tree))
                launch(options.ranks, step)
                results[name] = figures(read_measurements(run, tree, options.ranks, options.samples * options.tokens))

    print(f"{hardware()}\n{options.samples:,} samples of {options.tokens:,} tokens on {options.ranks} ranks")
    print(" " * 40 + "".join(f"{name:>12}" for name in results) + f"{'ratio':>8}")
    for label, value in results[THIS].items():
        before = results.get(options.baseline, {}).get(label)
        ratio = f"{value / before:.3f}" if before and not label.startswith(" ") else ""
        values = "".join(f"{result[label]:12.2f}" for result in results.values())
        print(f"{label:40}{values}{ratio:>8}".rstrip())


if __name__ == "__main__":
    main()
