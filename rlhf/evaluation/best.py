"""`train.keep_best`: which step has the best held-out result so far, and which folder holds its weights."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.evaluation.figures import are_comparable, headlines, is_offline, metric_of
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runs.logs import EvaluationRow
from rlhf.runtime.errors import InputError

RECORD = "best.json"


@dataclass(frozen=True)
class Best:
    """The content of `best.json`: the step of the weights beside it, and their held-out result."""

    step: int
    metric: str
    value: float
    fingerprint: str | None = None  # of the evaluation that chose it; older releases wrote none

    @property
    def headline(self) -> float:
        """Return `value`, negated if it is a loss, so that higher is always better."""
        return -self.value if self.metric == "loss" else self.value

    def write(self, folder: Path) -> None:
        """Write this record to `best.json` in `folder`."""
        (folder / RECORD).write_text(json.dumps(asdict(self)) + "\n")


def require_held_out_rows(recipe: AnyRecipe) -> None:
    """Raise InputError if `train.keep_best` is set and the run would evaluate nothing."""
    is_replay = isinstance(recipe, Recipe) and recipe.rollout.engine == "replay"
    if recipe.train.keep_best and (is_replay or not recipe.data.eval):
        reason = "rollout.engine=replay evaluates nothing" if is_replay else "data.eval is missing"
        raise InputError(f"train.keep_best=true chooses by held-out results, and {reason}. Change one of them.")


def read_bests(folder: RunFolder) -> dict[Path, Best]:
    """Return the record in each of `best/`, `best-2/` and so on, by folder, oldest first."""
    bests = {}
    for place in folder.best_folders():
        try:
            bests[place] = TypeAdapter(Best).validate_json((place / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError):  # it is the user's, or a live run is replacing it
            continue
        except ValueError:
            raise InputError(f"{place / RECORD} is damaged. Move {place} away, and the run keeps a new best.") from None
    return bests


def best_steps(folder: RunFolder) -> set[int]:
    """Return the steps whose weights are in `best/`, `best-2/` and so on. Their checkpoints must not be deleted."""
    return {best.step for best in read_bests(folder).values()}


def new_best(folder: RunFolder, step: int, rows: Sequence[EvaluationRow]) -> tuple[Path, Best] | None:
    """Return the folder to export `step` to and its record, or None if it does not beat the best so far.

    A tie goes to the earlier step. The starting weights have no checkpoint, and do not compete.
    """
    by_step = headlines(rows)
    if not step or step not in by_step:
        return None
    place, kept = _current_best(folder, rows, by_step)
    if kept and kept.step == step:  # the step may have been trained again, after its checkpoint was moved away
        if by_step[step] == kept.headline and step in saved_steps(folder.checkpoints):
            return None
    elif kept and not _beats(by_step[step], by_step.get(kept.step, kept.headline)):
        return None
    metric = _headline_metric(rows)
    value = -by_step[step] if metric == "loss" else by_step[step]
    return place, Best(step, metric, value, rows[-1].fingerprint)


def describe_best(folder: RunFolder, rows: Sequence[EvaluationRow], first_step: int = 0) -> str:
    """Return the console text that says which step is the best, and which folder holds it.

    `first_step` is that of the starting weights, which in a fork is not 0.
    """
    by_step = headlines(rows)
    place, best = _current_best(folder, rows, by_step) if rows else (folder.best, None)
    if best:
        is_gain = _beats(by_step.get(best.step, best.headline), by_step.get(first_step, -math.inf))
        caveat = "" if is_gain else ", and no better than the starting weights"
        lines = [f"The best step is {best.step} (held-out {best.metric} {best.value:.4g}{caveat}), in {place}"]
    else:
        lines = [f"No trained step has a held-out headline, so there is no {place}"]
    for other, earlier in read_bests(folder).items():
        if other != place:
            lines.append(f"{other} keeps step {earlier.step}, which was chosen by another measure")
    return "\n".join(lines)


def _beats(headline: float, other: float) -> bool:
    """Return whether `headline` is higher than `other` by more than the rounding error of a sum."""
    return headline > other and not math.isclose(headline, other, rel_tol=1e-12, abs_tol=1e-15)


def _current_best(
    folder: RunFolder, rows: Sequence[EvaluationRow], by_step: dict[int, float]
) -> tuple[Path, Best | None]:
    """Return the folder and record of the best that is comparable with the newest row, or a free folder and None."""
    bests = read_bests(folder)
    for place, kept in bests.items():
        if are_comparable(kept, rows[-1]) and (kept.metric == _headline_metric(rows) or kept.step in by_step):
            return place, kept
    return next(place for place in map(folder.numbered_best, itertools.count(1)) if place not in bests), None


def _headline_metric(rows: Sequence[EvaluationRow]) -> str:
    return "loss" if any(map(is_offline, rows[-1].sets.values())) else metric_of(rows)
