"""A run that resumes from a checkpoint against one that never stopped."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from rlhf.api import train
from rlhf.config.recipe import Recipe
from rlhf.doctor import oracle
from rlhf.doctor.findings import Distance, Finding, Status, Visit, judge
from rlhf.doctor.models import tiny_config, write_model
from rlhf.doctor.runs import checkpoint_of, read_log, saved_tensors, tiny_recipe, write_rollouts
from rlhf.doctor.tensors import relative_distance
from rlhf.models.precision import cast_trained
from rlhf.runs.checkpoints import read_state
from rlhf.runtime.ranks import on_rank_0
from rlhf.runtime.topology import connect

LIMIT = 5e-2  # a GPU may add in another order the second time; lost state is off by about 1


def check_round_trip(visit: Visit) -> Finding:
    """In bfloat16, with updates that only the float32 master weights can hold."""
    topology = connect(1)
    whole, resumed = (
        tiny_recipe(visit, name, model={"dtype": "bfloat16"}, optimizer={"lr": 1e-4}, train={"steps": 2})
        for name in ("whole", "resumed")
    )

    def prepare() -> None:
        write_model(visit.folder / "model", tiny_config())
        write_rollouts(visit.folder / "rollouts.jsonl", 2, topology.world_size)

    def stop_after_the_first_step() -> None:
        shutil.copytree(whole.output_dir, resumed.output_dir)
        for later in (checkpoint_of(resumed, 2), Path(resumed.output_dir, "model")):
            shutil.rmtree(later)

    def compare() -> Finding:
        if read_log(whole, "metrics.jsonl")[0] != read_log(resumed, "metrics.jsonl")[0]:  # its timings would differ
            return Finding(Status.FAILED, "the run began again instead of resuming")
        return judge("saved, resumed and exported", _distances(whole, resumed))

    on_rank_0(prepare)
    train(whole)
    on_rank_0(stop_after_the_first_step)
    train(resumed)
    return on_rank_0(compare)


def _distances(whole: Recipe, resumed: Recipe) -> Iterator[Distance]:
    before, expected, actual = saved_tensors(whole, 1), saved_tensors(whole, 2), saved_tensors(resumed, 2)
    for key in expected:
        kind, name = key.split("/", 1)
        if kind == "weight":
            distance = relative_distance(actual[key] - before[key], expected[key] - before[key])
            yield Distance("next update", name, distance, LIMIT)
        else:
            yield Distance("moments", key, relative_distance(actual[key], expected[key]), LIMIT)
    key = read_state(checkpoint_of(whole, 2)).settle_rounding_key(whole.seed)
    for name, exported in oracle.load(Path(resumed.output_dir, "model")).named_parameters():
        rounded = cast_trained(actual[f"weight/{name}"], torch.bfloat16, key, name)
        yield Distance("export", name, relative_distance(exported, rounded), 0)
