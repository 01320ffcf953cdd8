"""Whether the disk has room for a run's checkpoints and model, from the models' configs alone."""

import math
import shutil
from pathlib import Path

from rlhf.config.offline import AnyRecipe
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runtime.errors import InputError
from rlhf.trainer.model_set import ModelSources, shape_of


def checkpoint_bytes(recipe: AnyRecipe, sources: ModelSources) -> int:
    """Return the size of one checkpoint, less norms, biases and the tokenizer."""
    lora, numbers = recipe.model.lora, 0
    for source, is_critic in ((sources.policy, False), (sources.critic, True)):
        if source is None:
            continue
        shape = shape_of(source)
        if lora:
            numbers += shape.adapter_parameters(lora)
        else:  # a critic has no head over the vocabulary
            numbers += shape.backbone_parameters if is_critic else shape.parameters
    return numbers * 4 * (3 if recipe.optimizer.name == "adamw" else 1)


def needed_bytes(recipe: AnyRecipe, sources: ModelSources, width: int, last_step: int | None = None) -> int:
    """The most that the rest of the run adds to its folder, logs aside. An exported weight takes `width` bytes.

    A run of epochs counts as long, unless `last_step` is known.
    """
    last_step = last_step or recipe.train.steps or 10**9
    train, each = recipe.train, checkpoint_bytes(recipe, sources)
    steps = saved_steps(RunFolder(recipe.output_dir).checkpoints)
    model = shape_of(sources.policy).parameters * width
    done = max(steps, default=0)
    if done >= last_step:
        return model
    coming = math.ceil(last_step / train.checkpoint_every) - done // train.checkpoint_every
    best = 0
    if train.keep_best:  # any evaluation may add a checkpoint, and the best weights are replaced only once whole
        coming, best = last_step - done, model * (2 - RunFolder(recipe.output_dir).best.exists())
    kept = min(coming, train.keep_checkpoints + train.keep_best - len(steps))
    # The oldest is deleted only once the newest is whole.
    return best + max(min(coming, max(kept, 0) + 1) * each, kept * each + model)


def free_bytes(folder: RunFolder) -> int | None:
    """With what a killed run left half written. None on a file system that does not count, such as a bucket's."""
    path = folder.path.absolute()
    usage = shutil.disk_usage(next(place for place in (folder.checkpoints, path, *path.parents) if place.exists()))
    return usage.free + sum(map(_size, folder.leftovers())) if usage.total else None


def require_room(recipe: AnyRecipe, sources: ModelSources, width: int, last_step: int | None = None) -> None:
    folder = RunFolder(recipe.output_dir)
    needed, free = needed_bytes(recipe, sources, width, last_step), free_bytes(folder)
    if free is not None and needed > free:
        keep = recipe.train.keep_checkpoints
        most = keep + 1 + recipe.train.keep_best
        raise InputError(
            f"output_dir={folder.path} has {amount(free)} free, and this run needs {amount(needed)}: "
            f"a checkpoint takes {amount(checkpoint_bytes(recipe, sources))}, and up to {most} exist at once. "
            f"Make room, {'lower train.keep_checkpoints, ' * (keep > 1)}or choose another output_dir."
        )


def amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))
