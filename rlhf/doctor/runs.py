"""Tiny runs of the real trainer."""

import json
import random
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf.config import load_recipe
from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.doctor.findings import Visit
from rlhf.doctor.models import END, VOCABULARY
from rlhf.doctor.oracle import Row
from rlhf.runs.checkpoints import checkpoint_path
from rlhf.runs.folder import RunFolder
from rlhf.trainer.snapshot import open_snapshot

TEMPERATURE, MICRO_BATCH_TOKENS = 0.8, 256
# A prompt's length, then its responses'. The first group does not fit one micro-batch.
_GROUPS = ((70, 127, 33, 64), (1, 5, 33, 1), (34, 2, 17, 40))


def write_rollouts(path: Path, steps: int, ranks: int) -> list[Row]:
    """Enough groups that every rank has samples."""
    rng, rows = random.Random(0), []
    for step in range(1, steps + 1):
        for group in range(max(len(_GROUPS), -(-ranks // 2))):
            prompt_length, *lengths = _GROUPS[group % len(_GROUPS)]
            prompt = rng.choices(range(VOCABULARY), k=prompt_length)
            rows += [
                {
                    "step": step, "group": group, "prompt_tokens": prompt, "finish_reason": "stop",
                    "response_tokens": [*rng.choices(range(END + 1, VOCABULARY), k=length - 1), END],
                    "reward": rng.random(),
                }
                for length in lengths
            ]  # fmt: skip
    write_rows(path, rows)
    return rows


def tiny_recipe(visit: Visit, name: str, **sections: dict[str, Any]) -> Recipe:
    """A replay of the visit's `rollouts.jsonl` on its `model`, unless `sections` say otherwise."""
    settings: dict[str, Any] = {
        "model": {"name": str(visit.folder / "model")},
        "rollout": {"engine": "replay", "replay_path": str(visit.folder / "rollouts.jsonl")},
        "train": {"steps": 1, "checkpoint_every": 1, "micro_batch_tokens": MICRO_BATCH_TOKENS},
    }
    settings["rollout"]["temperature"] = TEMPERATURE
    if visit.recipe:
        settings["train"]["compile"] = visit.recipe.train.compile
    for section, keys in sections.items():
        settings[section] = settings.get(section, {}) | keys
    return load_recipe(settings | {"output_dir": str(visit.folder / name)})


def like(recipe: AnyRecipe) -> dict[str, dict[str, Any]]:
    """The sections that make a tiny run take the code paths of `recipe`."""
    model = recipe.model.model_dump(exclude={"name"})
    if model["lora"]:
        model["lora"]["train_tokens"] = []  # the tiny tokenizer lacks the user's tokens
    return {
        "model": model,
        "train": recipe.train.model_dump(
            include={"zero_stage", "sequence_parallel", "activation_checkpointing", "offload"}
        ),
    }


def checkpoint_of(recipe: Recipe, step: int) -> Path:
    return checkpoint_path(RunFolder(recipe.output_dir), step)


def saved_tensors(recipe: Recipe, step: int) -> dict[str, Tensor]:
    """The float32 master weights as `weight/NAME`, and AdamW's moments."""
    files = open_snapshot(checkpoint_of(recipe, step) / "policy")
    return {key: file.get_tensor(key).double() for key, file in files.items()}


def read_log(recipe: Recipe, name: str) -> list[Row]:
    return [json.loads(line) for line in Path(recipe.output_dir, name).read_bytes().splitlines()]


def write_rows(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
