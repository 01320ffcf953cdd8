"""The files of `rlhf eval`. Each time replaces the last, whole, and touches no file of a training run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.config.recipe import Recipe
from rlhf.reporting.eval_settings import eval_settings
from rlhf.rollout.eval_samples import EVAL_SAMPLES, EVAL_SETTINGS, draft_in, lines_of
from rlhf.run.folder import OF_RLHF_EVAL, PASS_RATES, RunFolder, sync, write_whole
from rlhf.run.pass_rates import PassRates
from rlhf.runtime.errors import RunError


def write_figures(folder: RunFolder, figures: dict[str, Any]) -> None:
    """For an evaluation that generates nothing."""
    with _replacing(folder, figures):
        pass


def write_responses(folder: RunFolder, recipe: Recipe, pass_rates: PassRates, figures: dict[str, Any]) -> None:
    draft = draft_in(folder.path)
    with _replacing(folder, figures) as place:
        place.mkdir(exist_ok=True)
        write_whole(place / PASS_RATES, pass_rates.rows(lines_of(draft)))
        write_whole(place / EVAL_SETTINGS, json.dumps({"step": 0, "settings": eval_settings(recipe)}) + "\n")
        sync(draft)
        draft.replace(place / EVAL_SAMPLES)


@contextmanager
def _replacing(folder: RunFolder, figures: dict[str, Any]) -> Iterator[Path]:
    """The old files go first and the figures come last, so that a kill never leaves two models' side by side."""
    place = folder.place_for_eval()
    try:
        for path in (folder.path / "eval.json", place / "eval.json", *(place / name for name in OF_RLHF_EVAL)):
            path.unlink(missing_ok=True)
        yield place
    except OSError as error:
        raise RunError(f"{place} could not be written: {error.strerror}.") from None
    for each in filter(Path.is_dir, dict.fromkeys((place, folder.path))):
        write_whole(each / "eval.json", json.dumps(figures, indent=1) + "\n")
