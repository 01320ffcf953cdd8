"""The files of `rlhf eval`. Those of the last one move to `earlier/`, and no file of a training run is touched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.evaluation.pass_rates import PassRates
from rlhf.evaluation.responses import EVAL_SAMPLES, EVAL_SETTINGS, draft_in
from rlhf.runs.folder import OF_RLHF_EVAL, PASS_RATES, RunFolder, set_aside, sync, write_whole
from rlhf.runtime.errors import RunError

FIGURES = "eval.json"


def set_last_aside(folder: RunFolder) -> Path | None:
    """Move the files of the last `rlhf eval`, if there was one, and return their new folder.

    The figures go first and the new ones are written last, so that a kill never leaves two models' side by side.
    """
    place, top = folder.place_for_eval(), folder.path / FIGURES
    figures = place / FIGURES if (place / FIGURES).exists() else top
    with _writing(place):
        if figures != top and top.exists():
            if top.read_bytes() == figures.read_bytes():
                top.unlink()
            else:
                set_aside(folder.path, [top])
        found = [path for path in (figures, *(place / name for name in OF_RLHF_EVAL)) if path.exists()]
        return set_aside(folder.path, found) if found else None


def write_responses(folder: RunFolder, settings: dict[str, Any], pass_rates: PassRates) -> None:
    draft, place = draft_in(folder.path), folder.place_for_eval()
    with _writing(place):
        place.mkdir(exist_ok=True)
        write_whole(place / PASS_RATES, pass_rates.rows(draft))
        write_whole(place / EVAL_SETTINGS, json.dumps({"step": 0, "settings": settings}) + "\n")
        sync(draft)
        draft.replace(place / EVAL_SAMPLES)


def write_figures(folder: RunFolder, figures: dict[str, Any]) -> None:
    for place in filter(Path.is_dir, dict.fromkeys((folder.place_for_eval(), folder.path))):
        write_whole(place / FIGURES, json.dumps(figures, indent=1) + "\n")


@contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{place} could not be written: {error.strerror}.") from None
