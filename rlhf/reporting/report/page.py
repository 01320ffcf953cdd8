"""Puts the runs' data, the styles and the scripts into one HTML file."""

import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from rlhf.reporting.report.evaluations import read_best, read_evaluations
from rlhf.reporting.report.groups import sample_groups
from rlhf.reporting.report.held_out import sample_held_out
from rlhf.reporting.report.logs import Row, read_metrics, read_nonfinite
from rlhf.reporting.report.recipes import differing_keys, families, read_changes, read_recipe, with_history
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

# For all runs together. They bound the page's size, and so how long it takes to open.
GROUP_CHARACTERS = 2_000_000
HELD_OUT_CHARACTERS = 3_000_000
_SIGNATURE = " · RLHF report</title>".encode()  # every release has written it
_SCRIPTS = (
    *("elements", "address", "colours", "series", "panels", "readout", "charts", "phases", "curves", "summary"),
    *("recipes", "conversation", "responses", "browser", "held_out", "groups", "main"),
)


def write_report(runs: list[Path], out: Path) -> None:
    out = out.expanduser()
    if out.resolve().suffix.lower() not in (".html", ".htm"):  # none of a run's own files has such a name
        raise InputError(f"--out {out} must name a file that ends in .html, and not a link to another kind of file.")
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    try:
        _refuse_foreign_page(out)
        page = _render(_collect(folders))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None


def _refuse_foreign_page(out: Path) -> None:
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if _SIGNATURE not in file.read(2**16):
                raise InputError(f"{out} exists, and is not a report. Name another file with --out.")


def _collect(folders: Sequence[Path]) -> dict[str, Any]:
    for folder in folders:
        _require_run(folder)
    names = _distinct_names(folders)
    runs = [{"name": name, **_read_run(folder, len(folders))} for folder, name in zip(folders, names, strict=True)]
    recipes = [run["recipe"] for run in runs]
    return {"runs": runs, "families": families(recipes, names), "differing": differing_keys(recipes)}


def _read_run(folder: Path, runs: int) -> Row:
    steps, metrics = read_metrics(folder / "metrics.jsonl")
    evaluated, best = read_evaluations(folder), read_best(folder)
    held_out = sample_held_out(
        folder / "eval_samples.jsonl",
        steps=evaluated.steps,
        best=best["step"] if best else None,
        metric=evaluated.metric,
        characters=HELD_OUT_CHARACTERS // runs,
    )
    changes = read_changes(folder / "changes.jsonl")
    return {
        "recipe": with_history(read_recipe(folder / "config.yaml"), changes),
        "changes": [{"step": change.step, "key": change.key} for change in changes],
        "steps": steps,
        "metrics": metrics,
        "nonfinite": read_nonfinite(folder / "metrics.jsonl"),
        "metric": printable(evaluated.metric),
        "evaluations": evaluated.entries,
        "evaluatedModel": evaluated.model,
        "best": best,
        "heldOut": held_out,
        "sampled": sample_groups(folder / "rollouts.jsonl", steps, GROUP_CHARACTERS // runs),
    }


def _require_run(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a run's output_dir.")
    just_started = (folder / "config.yaml").is_file() and not (folder / "state.json").exists()  # as a checkpoint has
    if not just_started and not any((folder / name).is_file() for name in ("metrics.jsonl", "eval.json")):
        inside = any(folder.glob("*/metrics.jsonl"))
        advice = f"For the runs inside it, give {folder / '*'}" if inside else "Give a training run's output_dir."
        raise InputError(f"{folder} is not a run folder: it has no metrics.jsonl. {advice}")


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many parents as it takes to tell it from the others."""
    names = []
    for folder in folders:
        depth = 1
        while any(other.parts[-depth:] == folder.parts[-depth:] for other in folders if other != folder):
            depth += 1
        names.append(printable(str(Path(*folder.parts[-depth:]))))
    return names


def _render(report: dict[str, Any]) -> str:
    assets = files(__package__) / "assets"
    names = [run["name"] for run in report["runs"]]
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        title=escape(" and ".join(names) if len(names) < 3 else f"{len(names)} runs"),
        style=(assets / "page.css").read_text("utf-8"),
        # With no "<" in it, no text can end the script element that holds it.
        data=json.dumps(report, separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c"),
        chart_js=(files("chartkick") / "django/static/chartkick/Chart.bundle.js").read_text("utf-8"),
        script="\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )
