"""The disk space that a run's checkpoints and exports need, estimated from the models' configs alone."""

import math
import shutil
from pathlib import Path

from rlhf.config.recipe import AnyRecipe
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runtime.errors import InputError
from rlhf.trainer.recipe_models import ModelSources, shape_of


def require_disk_space(
    recipe: AnyRecipe, sources: ModelSources, bytes_per_weight: int, last_step: int | None = None, first_step: int = 0
) -> None:
    """Raise InputError if the disk of `output_dir` has less free space than the rest of the run needs."""
    folder = RunFolder(recipe.output_dir)
    needed, free = needed_bytes(recipe, sources, bytes_per_weight, last_step, first_step), free_bytes(folder)
    if free is not None and needed > free:
        keep = recipe.train.keep_checkpoints
        most = keep + 1 + int(recipe.train.keep_best)
        keep_fewer = "lower train.keep_checkpoints, " if keep > 1 else ""
        raise InputError(
            f"output_dir={folder.path} has {format_bytes(free)} free, and this run needs {format_bytes(needed)}: "
            f"a checkpoint takes {format_bytes(checkpoint_bytes(recipe, sources))}, and up to {most} exist at once. "
            f"Make room, {keep_fewer}or choose another output_dir."
        )


def checkpoint_bytes(recipe: AnyRecipe, sources: ModelSources) -> int:
    """Return the size of one checkpoint in bytes, not counting norms, biases and the tokenizer."""
    lora, parameters = recipe.model.lora, 0
    for source, is_critic in ((sources.policy, False), (sources.critic, True)):
        if source is None:
            continue
        shape = shape_of(source)
        if lora:
            parameters += shape.adapter_parameters(lora)
        else:  # a critic has no head over the vocabulary
            parameters += shape.backbone_parameters if is_critic else shape.parameters
    copies = 3 if recipe.optimizer.name == "adamw" else 1  # the weights, and AdamW's two moments, all in float32
    return parameters * 4 * copies


def needed_bytes(
    recipe: AnyRecipe, sources: ModelSources, bytes_per_weight: int, last_step: int | None = None, first_step: int = 0
) -> int:
    """Return the most bytes that the rest of the run adds to its folder at any moment, not counting logs.

    `bytes_per_weight` is that of the exported model. A run of epochs counts as endless unless `last_step` is given.
    A fork starts after `first_step`.
    """
    train, folder = recipe.train, RunFolder(recipe.output_dir)
    last_step = last_step or train.steps or 10**9
    checkpoint, saved = checkpoint_bytes(recipe, sources), saved_steps(folder.checkpoints)
    model = shape_of(sources.policy).parameters * bytes_per_weight
    done = max(saved, default=first_step)
    if done >= last_step:
        return model
    if train.keep_best:  # any evaluation may add a checkpoint, and the old best stays until the new one is complete
        coming = last_step - done
        best = model if folder.best.exists() else 2 * model
    else:
        coming = math.ceil(last_step / train.checkpoint_every) - done // train.checkpoint_every
        best = 0
    added = min(coming, train.keep_checkpoints + int(train.keep_best) - len(saved))
    while_saving = min(coming, max(added, 0) + 1) * checkpoint  # the oldest is deleted once the newest is complete
    while_exporting = added * checkpoint + model
    return best + max(while_saving, while_exporting)


def free_bytes(folder: RunFolder) -> int | None:
    """Return the free bytes on a run folder's disk, counting a killed run's half-written files as free.

    Returns None on a file system that reports no size, such as a mounted bucket.
    """
    existing = next(place for place in (folder.checkpoints, folder.path, *folder.path.parents) if place.exists())
    usage = shutil.disk_usage(existing)
    return usage.free + sum(map(_folder_bytes, folder.leftovers())) if usage.total else None


def format_bytes(size: int) -> str:
    """Return a number of bytes as text, such as "393.1 GB" or "12.5 MB"."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))
