"""`train.keep_best`: which step is the best so far, and which folder holds it."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.evaluation.headline import headlines
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runtime.errors import InputError

RECORD = "best.json"
Rows = Sequence[dict[str, Any]]  # of eval.jsonl


@dataclass(frozen=True)
class Best:
    """What `best.json` says of the weights beside it."""

    step: int
    metric: str
    value: float
    fingerprint: str | None = None  # of what was measured; older releases kept none

    @property
    def headline(self) -> float:
        return -self.value if self.metric == "loss" else self.value

    def write(self, draft: Path) -> None:
        (draft / RECORD).write_text(json.dumps(asdict(self)) + "\n")


def require_held_out_rows(recipe: AnyRecipe) -> None:
    is_replay = isinstance(recipe, Recipe) and recipe.rollout.engine == "replay"
    if recipe.train.keep_best and (is_replay or not recipe.data.eval):
        lack = "rollout.engine=replay evaluates nothing" if is_replay else "data.eval is missing"
        raise InputError(f"train.keep_best=true chooses by held-out results, and {lack}. Change one of them.")


def best_folders(folder: RunFolder) -> list[Path]:
    """List `best/`, `best-2/` and so on: a run has one for each measure by which it has kept a best."""
    return sorted(path for path in folder.path.glob("best*") if re.fullmatch(r"best(-\d+)?", path.name))


def best_steps(folder: RunFolder) -> set[int]:
    """Return the steps whose checkpoints are never deleted."""
    return {best.step for best in map(_read, best_folders(folder)) if best}


def new_best(folder: RunFolder, step: int, rows: Rows) -> tuple[Path, Best] | None:
    """Return where to export `step` and its record, if it is the best of the comparable steps.

    A tie goes to the earlier step. The starting weights have no checkpoint, and do not compete.
    """
    figures = headlines(rows)
    if not step or step not in figures:
        return None
    place, kept = _place(folder, rows, figures)
    if kept and kept.step == step:  # it may have been done again, after its checkpoint was moved away
        if figures[step] == kept.headline and step in saved_steps(folder.checkpoints):
            return None
    elif kept and not _beats(figures[step], figures.get(kept.step, kept.headline)):
        return None
    metric = _metric(rows)
    value = -figures[step] if metric == "loss" else figures[step]
    return place, Best(step, metric, value, rows[-1].get("fingerprint"))


def describe_best(folder: RunFolder, rows: Rows) -> str:
    figures = headlines(rows)
    place, best = _place(folder, rows, figures) if rows else (folder.best, None)
    if best:
        is_no_gain = not _beats(figures.get(best.step, best.headline), figures.get(0, -math.inf))
        caveat = ", and no better than the starting weights" if is_no_gain else ""
        lines = [f"The best step is {best.step} (held-out {best.metric} {best.value:.4g}{caveat}), in {place}"]
    else:
        lines = [f"No trained step has a held-out headline, so there is no {place}"]
    for other in best_folders(folder):
        if other != place and (earlier := _read(other)):
            lines.append(f"{other} keeps step {earlier.step}, which was chosen by another measure")
    return "\n".join(lines)


def _beats(headline: float, other: float) -> bool:
    """The same rewards, added in another order, are a tie."""
    return headline > other and not math.isclose(headline, other, rel_tol=1e-12, abs_tol=1e-15)


def _place(folder: RunFolder, rows: Rows, figures: dict[int, float]) -> tuple[Path, Best | None]:
    """Find the best that the newest evaluation can be compared with, or else a free folder."""
    for place in best_folders(folder):
        kept = _read(place)
        is_alike = kept and kept.fingerprint == rows[-1].get("fingerprint")
        if kept and is_alike and (kept.metric == _metric(rows) or kept.step in figures):
            return place, kept
    later = (folder.path / f"best-{number}" for number in itertools.count(2))
    return next(place for place in itertools.chain([folder.best], later) if not (place / RECORD).exists()), None


def _metric(rows: Rows) -> str:
    is_offline = any("rows" in result for result in rows[-1]["sets"].values())
    return "loss" if is_offline else rows[-1].get("metric", "accuracy")


def _read(place: Path) -> Best | None:
    if not (path := place / RECORD).exists():
        return None
    try:
        return TypeAdapter(Best).validate_json(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Move {place} away, and the run keeps a new best.") from None
