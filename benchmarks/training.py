"""The training phase on one rank: beside the matrix-product peak, a bare PyTorch loop, and with half its groups flat.

The bare loop has the same packing, kernels and fused AdamW, so the difference is what the trainer adds. One rank trains
without ZeRO by default, and `--zero-stage 3` shows what ZeRO-3 costs.
"""

import argparse
import time
from statistics import median

import torch
from workloads import MODEL, hardware, rollouts

import rlhf
from rlhf.methods.rl.learner import RLLearner
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import language_model
from rlhf.models.packing import pack
from rlhf.models.planning import plan_micro_batches
from rlhf.reporting.console import silenced_libraries
from rlhf.reporting.metrics import Throughput
from rlhf.runs.rollout_log import RolloutRow
from rlhf.runs.state import LearnerState
from rlhf.runtime.ranks import Ranks, run_job
from rlhf.trainer.recipe_models import load_models, open_sources, shape_of
from rlhf.types import Sample


@silenced_libraries()
def main(ranks: Ranks) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--groups", type=int, default=4, help="each a prompt of 90 tokens and 8 responses of 64")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--zero-stage", default="auto", help="the recipe's train.zero_stage")
    options = parser.parse_args()
    overrides = [f"model.name={options.model}", "rollout.max_new_tokens=64", f"train.zero_stage={options.zero_stage}"]
    recipe = rlhf.load_recipe("quickstart", overrides)
    models = load_models(ranks, recipe, open_sources(recipe, ranks))
    learner, shard = RLLearner(recipe, models, LearnerState(), lambda _: recipe.train.steps), models.policy.shard
    device, dtype, source = ranks.topology.device, shard.dtype, shard.network.source
    network = language_model(source, dtype, 1.0).to(device)
    speed_up_linear_layers(network)
    fuse_layers(network.model, shard.compiled)
    network.lm_head.compiled = shard.compiled
    optimizer = torch.optim.AdamW(network.parameters(), 1e-6, fused=True)

    def samples(flat_groups: int) -> list[Sample]:
        return [RolloutRow(**row).to_sample("") for row in rollouts(1, options.groups, 8, 90, 64, flat_groups)]

    def bare_step(batch: list[Sample]) -> dict[str, float]:
        sequences = [sample.sequences[0] for sample in batch]
        for members in plan_micro_batches(sequences, recipe.train.micro_batch_budget, 1):
            packed = pack([sequences[index] for index in members], 0, 1, device)
            network(packed)[:, 0].mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"grad_norm": norm.item()}

    steps = {
        "usual": lambda: learner.learn(1, samples(0)),
        "bare": lambda: bare_step(samples(0)),
        "half flat": lambda: learner.learn(1, samples(options.groups // 2)),
    }
    timings: dict[str, list[float]] = {name: [] for name in steps}
    metrics = {}
    for _ in range(options.repeats + 1):
        for name, step in steps.items():
            started = time.perf_counter()
            metrics[name] = step()
            timings[name].append(time.perf_counter() - started)
    usual, bare, half_flat = (median(seconds[1:]) for seconds in timings.values())
    row = metrics["usual"] | {"time/train": usual, "time/step": usual, "tokens/response": 0}
    share = Throughput(shape_of(source), False, dtype, device, 1).metrics(row)["perf/mfu"]
    trainer = f"ZeRO stage {recipe.train.zero_stage_on(1)}"
    print(f"{hardware()}\n{trainer}: {usual:.2f} s per step, {share:.0%} of the matrix-product peak")
    print(f"bare PyTorch: {bare:.2f} s; {trainer} takes {usual / bare:.2f}x that")
    print(f"half the groups flat: {half_flat:.2f} s, {half_flat / usual:.0%} of the usual time")


if __name__ == "__main__":
    run_job(main)
