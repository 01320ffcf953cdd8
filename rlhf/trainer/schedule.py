"""The learning rate schedule."""

import math

from rlhf.config.recipe import Recipe


def schedule_factor(recipe: Recipe, updates_done: int, updates_left: int) -> float:
    """Return the share of the peak learning rate for a model's next update in RL. `updates_left` includes that one.

    An update that was skipped, or missed in the critic's warm-up, is in neither count, so the rate still falls to 0.
    """
    warmup = recipe.optimizer.warmup_steps * updates_of_a_step(recipe)
    return share_of_peak(recipe.optimizer.schedule, updates_done, warmup, updates_done + updates_left)


def updates_of_a_step(recipe: Recipe) -> int:
    """Return the number of optimizer steps in one RL step."""
    return recipe.train.updates_per_step * recipe.train.passes_per_step


def share_of_peak(schedule: str, updates_done: int, warmup: int, updates: int) -> float:
    """Return the share of the peak learning rate for the next update, in a run of `updates` in all.

    It rises linearly over the first `warmup` updates. Then `schedule` is "constant", or "linear" or "cosine" down to 0.
    """
    if updates_done < warmup:
        return (updates_done + 1) / warmup
    updates = max(updates, updates_done + 1)  # the run's length may be an estimate, and this update is in it
    progress = (updates_done - warmup) / (updates - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
