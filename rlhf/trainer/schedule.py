"""The learning rate schedule."""

import math

from rlhf.config.recipe import Recipe


def schedule_factor(recipe: Recipe, updates_done: int, updates_left: int) -> float:
    """For a model that has had `updates_done`, and has `updates_left` to come, counting the next.

    An update that it missed, in the critic's warm-up or by a skip, is in neither, so the rate still falls to 0.
    """
    warmup = recipe.optimizer.warmup_steps * updates_of_a_step(recipe)
    return share_of_peak(recipe.optimizer.schedule, updates_done, warmup, updates_done + updates_left)


def updates_of_a_step(recipe: Recipe) -> int:
    return recipe.train.updates_per_step * recipe.train.passes_per_step


def share_of_peak(schedule: str, updates_done: int, warmup: int, updates: int) -> float:
    """The share of the peak learning rate that the next update uses."""
    if updates_done < warmup:
        return (updates_done + 1) / warmup
    updates = max(updates, updates_done + 1)  # the run's length may be an estimate, and this update is in it
    progress = (updates_done - warmup) / (updates - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
