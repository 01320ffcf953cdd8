"""One update through the real trainer against the formula, parameter by parameter."""

import math
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rlhf.api import train
from rlhf.config.recipe import Recipe
from rlhf.doctor import oracle
from rlhf.doctor.cached import not_downloaded
from rlhf.doctor.findings import Distance, Finding, Status, Visit, judge
from rlhf.doctor.models import shrink, tiny_config, write_model
from rlhf.doctor.runs import TEMPERATURE, like, read_log, saved_tensors, tiny_recipe, write_rollouts
from rlhf.doctor.tensors import DTYPES, relative_distance
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import open_pretrained
from rlhf.runtime.ranks import on_rank_0
from rlhf.runtime.topology import connect

LIMITS = {"float32": 1e-4, "bfloat16": 1e-1}
# AdamW's first update is −lr × g / (|g| + eps). With the usual eps that is g's sign, which hides a wrong scale.
OPTIMIZER: dict[str, Any] = {"name": "adamw", "lr": 8.0, "eps": 1.0, "max_grad_norm": None}


def check_data_parallel(visit: Visit) -> Finding:
    ranks = connect(1).world_size
    recipes = [tiny_recipe(visit, dtype, model={"dtype": dtype}, optimizer=OPTIMIZER) for dtype in DTYPES]
    return _check(f"ZeRO-3 on {ranks} rank{'s' * (ranks > 1)}", visit, tiny_config(), recipes)


def check_sequence_parallel(visit: Visit) -> Finding:
    ranks = connect(1).world_size
    if ranks == 1:
        return Finding(Status.WARNING, "sequence parallelism needs several ranks", "To check it, add --gpus 2.")
    on_each_machine = math.gcd(ranks, *connect(1).gather(int(os.environ.get("LOCAL_SIZE", ranks))))
    width = on_each_machine if on_each_machine > 1 else ranks
    recipes = [
        tiny_recipe(visit, dtype, model={"dtype": dtype}, optimizer=OPTIMIZER, train={"sequence_parallel": width})
        for dtype in DTYPES
    ]
    return _check(f"Ulysses over {width} ranks", visit, tiny_config(), recipes)


def check_family(visit: Visit) -> Finding:
    assert visit.recipe
    name, unlisted = visit.recipe.model.name, visit.recipe.model.unlisted
    if warning := on_rank_0(lambda: not_downloaded(name)):
        return warning
    config = on_rank_0(lambda: shrink(open_pretrained(name, "model.name", unlisted).config))
    recipe = tiny_recipe(visit, "run", optimizer=OPTIMIZER, **like(visit.recipe))
    sizes = config.to_dict()  # which has the common value of one that differs by layer
    ratio = sizes["num_attention_heads"] // sizes["num_key_value_heads"]
    subject = f"a tiny {config.model_type} with {ratio} query heads a key head, of size {sizes['head_dim']}"
    return _check(subject, visit, config, [recipe])


def _check(subject: str, visit: Visit, config: Any, recipes: list[Recipe]) -> Finding:
    topology = connect(1)

    def prepare() -> list[oracle.Row]:
        write_model(visit.folder / "model", config)
        return write_rollouts(visit.folder / "rollouts.jsonl", 1, topology.world_size)

    def compare() -> Finding:
        model = oracle.load(visit.folder / "model")
        start, gradients = model.state_dict(), oracle.gradients(model, rows, TEMPERATURE)
        return judge(subject, (distance for recipe in recipes for distance in _distances(recipe, start, gradients)))

    rows = on_rank_0(prepare)
    for recipe in recipes:
        train(recipe)
    return on_rank_0(compare)


def _distances(recipe: Recipe, start: dict[str, Tensor], gradients: dict[str, Tensor]) -> Iterator[Distance]:
    dtype = str(compute_dtype(recipe, connect(1).device)).removeprefix("torch.")
    saved = saved_tensors(recipe, 1)
    if lora := recipe.model.lora:
        # Each B starts at 0, so A has no gradient yet, and B's follows from that of the weight that it adds to.
        layers = [name.removesuffix(".weight") for name in gradients]
        gradients = {
            f"{layer}.lora_B.default.weight": (lora.effective_alpha / lora.rank)
            * gradients[f"{layer}.weight"]
            @ saved[f"weight/{layer}.lora_A.default.weight"].t()
            for layer in layers
            if f"weight/{layer}.lora_A.default.weight" in saved
        }
    for name, gradient in gradients.items():
        expected = -OPTIMIZER["lr"] * gradient / (gradient.abs() + OPTIMIZER["eps"])
        distance = relative_distance(saved[f"weight/{name}"] - start.get(name, 0), expected)
        yield Distance(dtype, f"the update of {name}", distance, LIMITS[dtype])
    if lora and "experts" in lora.target_modules:  # their adapters are in the logged norm, and not in the oracle's
        return
    norm = math.hypot(*(gradient.norm().item() for gradient in gradients.values()))
    logged = read_log(recipe, "metrics.jsonl")[0].get("grad_norm", math.nan)
    yield Distance(dtype, "the gradient's norm", abs(logged / norm - 1), LIMITS[dtype])
