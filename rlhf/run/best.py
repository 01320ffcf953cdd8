"""`train.keep_best`: which step is the best so far, and which checkpoints may go."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.run.checkpoints import checkpoint_path, list_checkpoints
from rlhf.run.folder import RunFolder, discard
from rlhf.runtime.errors import InputError

RECORD = "best.json"


@dataclass(frozen=True)
class Best:
    """What `best/best.json` says of the weights beside it."""

    step: int
    metric: str
    value: float

    @classmethod
    def of(cls, step: int, metric: str, headline: float) -> "Best":
        return cls(step, metric, -headline if metric == "loss" else headline)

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


def read_best(folder: RunFolder) -> Best | None:
    if not (path := folder.best / RECORD).exists():
        return None
    try:
        return TypeAdapter(Best).validate_json(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Move {folder.best} away, and the run keeps a new best.") from None


def is_new_best(folder: RunFolder, step: int, headlines: dict[int, float]) -> bool:
    """A tie goes to the earlier step. The starting weights have no checkpoint, and do not compete."""
    if not step or step not in headlines:
        return False
    if not (kept := read_best(folder)):
        return True
    if kept.step == step:  # it may have been done again, after its checkpoint was moved away
        return headlines[step] != kept.headline or not checkpoint_path(folder, step).exists()
    return headlines[step] > headlines.get(kept.step, kept.headline)


def describe_best(folder: RunFolder, headlines: dict[int, float]) -> str:
    if not (best := read_best(folder)):
        return f"No trained step has a held-out result, so there is no {folder.best}"
    is_no_gain = headlines.get(0, -math.inf) >= headlines.get(best.step, best.headline)  # the metric may have changed
    caveat = ", and no better than the starting weights" * is_no_gain
    return f"The best step is {best.step} (held-out {best.metric} {best.value:.4g}{caveat}), in {folder.best}"


def discard_old_checkpoints(folder: RunFolder, keep: int) -> None:
    best = read_best(folder)
    for old in list_checkpoints(folder)[:-keep]:
        if not best or old != checkpoint_path(folder, best.step):
            discard(old)
