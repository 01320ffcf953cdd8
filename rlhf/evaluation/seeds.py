"""Groups of seeds in `rlhf compare`: the interval of their difference, and whether their runs belong together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhf.config.files import flat_key, leaves
from rlhf.config.stored import CONFIG, read_stored
from rlhf.evaluation.figures import Interval, student_quantile
from rlhf.runs import logs
from rlhf.runtime.errors import InputError

PER_RUN_KEYS = ("seed", "output_dir")
_KEYS_NAMED = 5


def difference_interval(first: NDArray[np.float64], second: NDArray[np.float64]) -> Interval | None:
    """Return the 95% interval of the second group's mean minus the first's, or None for a single prompt.

    Each array is [runs, prompts], with the same prompts. Runs and prompts are crossed random effects, and the degrees
    of freedom are Satterthwaite's. A group of one run adds no variance of seeds, so two get the paired t-interval.
    """
    prompts = first.shape[1]
    if prompts < 2:
        return None
    differences = second.mean(0) - first.mean(0)
    variance = differences.var(ddof=1) / prompts
    terms = [(variance, prompts - 1)]  # each estimated variance, with its degrees of freedom
    for scores in (first, second):
        if (runs := len(scores)) > 1:
            between_runs = scores.mean(1).var(ddof=1) / runs
            residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
            # The noise of single responses is in the variance over prompts too, and must count only once.
            noise = (residuals**2).sum() / ((runs - 1) * (prompts - 1)) / scores.size
            variance += max(0.0, between_runs - noise)
            terms.append((between_runs, runs - 1))
    mean, radius = float(differences.mean()), 0.0
    if variance:
        freedom = 1 / sum((term / variance) ** 2 / degrees for term, degrees in terms)
        radius = student_quantile(max(1, math.floor(freedom + 1e-9))) * math.sqrt(variance)
    return mean - radius, mean + radius


def latest_steps(evaluated: Mapping[Path, Sequence[int]]) -> list[int]:
    """Return the step at which to take each run of a group, given the steps of its finished evaluations.

    That is the latest that all have evaluated since they began to train. Runs that share none each give their own last.
    """
    lasts = [steps[-1] for steps in evaluated.values()]
    if len(set(lasts)) == 1:
        return lasts
    trained: list[set[int]] = []
    for folder, steps in evaluated.items():
        # A fork's first step is not 1. The folder of `rlhf eval` has no steps, and holds a trained model's scores.
        first = next(logs.read_rows(folder / logs.METRICS, dict), None)
        trained.append({step for step in steps if not first or step >= first.step})
        if not trained[-1] or (not first and (folder / CONFIG).exists()):
            raise InputError(
                f"{folder} has not been evaluated since it began to train, and others of its group have. Wait for it, "
                "leave it out, or choose a step with --steps."
            )
    shared = set.intersection(*trained)
    return [max(shared)] * len(lasts) if shared else lasts


def group_warnings(folders: Sequence[Path]) -> Iterator[str]:
    """Yield a warning if the recipes of a group's runs differ in more than the seed, or repeat a seed."""
    recipes = {folder: _stored_keys(folder) for folder in folders if (folder / CONFIG).is_file()}
    by_seed: dict[str, Path] = {}
    leader = next(iter(recipes), None)
    for folder, recipe in recipes.items():
        first = recipes[leader or folder]
        if keys := [key for key in first | recipe if key not in PER_RUN_KEYS and first.get(key) != recipe.get(key)]:
            more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
            yield f"{folder} differs from {leader} in more than the seed: {', '.join(keys[:_KEYS_NAMED])}{more}."
        elif (earlier := by_seed.setdefault(str(recipe.get("seed")), folder)) != folder:
            yield f"{earlier} and {folder} have the same seed, so the interval may be too narrow."


def _stored_keys(folder: Path) -> dict[str, Any]:
    """Return the values of a run's saved recipe by dotted key. It is not validated, as it may be old."""
    return {flat_key(location): value for location, value in leaves(read_stored(folder / CONFIG))}
