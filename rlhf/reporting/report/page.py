"""The report page: the runs' metrics, evaluations and recipes, put into one HTML file with its styles and scripts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from reward_server.secrets import for_sharing
from rlhf.config.stored import CONFIG, read_stored
from rlhf.evaluation.best import read_bests
from rlhf.evaluation.figures import MODES, are_comparable, choose_metric, is_offline, metric_of, why_no_headline
from rlhf.evaluation.seeds import PER_RUN_KEYS
from rlhf.reporting.report.excerpts import GroupSampler, sample_held_out, shown_number, shown_text
from rlhf.reporting.report.metric_log import MetricLog, file_stamp
from rlhf.runs import logs
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import EvaluationRow, JsonObject
from rlhf.runs.writing import write_whole
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.text import printable

# Limits for all runs together. They bound the page's size, and so how long it takes to open.
GROUP_CHARACTERS = 2_000_000
HELD_OUT_CHARACTERS = 3_000_000

_SIGNATURE = " · RLHF report</title>".encode()  # the reports of every release have it
_SCRIPTS = (
    "page",
    "series",
    "line_chart",
    "curves",
    "sources",
    "summary",
    "responses",
    "held_out",
    "groups",
    "live",
    "main",
)
_COUNTS = ("prompts", "dropped_prompts", "rows", "samples")  # in a set's result, and not drawn as figures
_ABSENT = "not set"

Settings = dict[str, str]  # a recipe's values as the page shows them, by dotted key


def write_report(runs: list[Path], out: Path) -> None:
    """Write the HTML report of the run folders `runs` to `out`. An existing file is replaced only if it is a report."""
    out = check_out(out)
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    for folder in folders:
        require_run(folder)
    report = page_data([RunReader(folder, folders) for folder in folders])
    write_out(out, render(report, encode(report)))


def check_out(out: Path) -> Path:
    """Return `out` with `~` expanded. Raise InputError if a report must not be written there."""
    out = out.expanduser()
    if out.resolve().suffix.lower() not in (".html", ".htm"):  # none of a run's own files has such a name
        raise InputError(f"--out {out} must name a file that ends in .html, and not a link to another kind of file.")
    with _reading():
        if out.is_dir():
            raise InputError(f"--out {out} is a folder. Name a file.")
        if out.is_file() and out.stat().st_size:
            with out.open("rb") as file:
                if _SIGNATURE not in file.read(2**16):
                    raise InputError(f"{out} exists, and is not a report. Name another file with --out.")
    return out


def write_out(out: Path, text: str) -> None:
    """Replace the file at `out` atomically, so that a browser never loads half of it."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out.resolve(), text)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None
    except RunError as error:
        raise InputError(f"--out {error}") from None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None


def encode(report: JsonObject) -> str:
    """Return the page's data as JSON. With every "<" escaped, no text can end the script element that holds it."""
    return json.dumps(report, separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")


def render(report: JsonObject, data: str, is_live: bool = False) -> str:
    """Return the page's HTML, with `data` (the encoded `report`), the styles and the scripts inlined.

    Only a live page may load scripts from beside it.
    """
    assets = files(__package__) / "assets"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        title=escape(report["title"]),
        script_sources=" 'self' file:" if is_live else "",
        style=(assets / "page.css").read_text("utf-8"),
        data=data,
        script="\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )


def page_data(readers: Sequence["RunReader"]) -> JsonObject:
    """Return all that the page shows of the runs as they are now."""
    with _reading():
        runs = [reader.read() for reader in readers]
    names, recipes = [run["name"] for run in runs], [run["recipe"] for run in runs]
    return {
        "title": " and ".join(names) if len(names) < 3 else f"{len(names)} runs",
        "runs": runs,
        "families": _families(recipes, names),
        "differing": _differing_keys(recipes),
    }


def is_run(folder: Path) -> bool:
    """Return whether `folder` holds a training run that has started, or the figures of `rlhf eval`."""
    is_checkpoint = (folder / "state.json").exists()
    has_started = (folder / CONFIG).is_file() and not is_checkpoint
    return has_started or any((folder / name).is_file() for name in (logs.METRICS, logs.EVAL_FIGURES))


def require_run(folder: Path) -> None:
    """Raise InputError unless `folder` is a run's."""
    with _reading():
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give a run's output_dir.")
        if is_run(folder):
            return
        holds_runs = any(folder.glob(f"*/{logs.METRICS}"))
    advice = f"For the runs inside it, give {folder / '*'}" if holds_runs else "Give a training run's output_dir."
    raise InputError(f"{folder} is not a run folder: it has no {logs.METRICS}. {advice}")


def _distinct_name(folder: Path, folders: Sequence[Path]) -> str:
    """Return a folder's name, with as many parent folders as it takes to tell it from the others."""
    depth = 1
    while any(other.parts[-depth:] == folder.parts[-depth:] for other in folders if other != folder):
        depth += 1
    return printable(str(Path(*folder.parts[-depth:])))


class RunReader:
    """Reads what the page shows of one run. Reading again parses only what the run has logged since."""

    def __init__(self, folder: Path, folders: Sequence[Path]) -> None:
        """`folders` are those of all the page's runs, which share its size limits equally."""
        self._folder, self._name, self._run_count = folder, _distinct_name(folder, folders), len(folders)
        self._forget_steps()
        self._held_out: JsonObject = {}
        self._held_out_stamp: object = None

    def read(self) -> JsonObject:
        """Return all that the page shows of the run."""
        if self._metrics.was_rewound():
            self._forget_steps()
        self._metrics.read_new_rows()
        steps, changes = self._metrics.steps, _read_changes(self._folder)
        return {
            "name": self._name,
            "recipe": _with_history(read_recipe(self._folder / CONFIG), changes),
            "changes": [{"step": change.step, "key": change.key} for change in changes],
            "steps": steps,
            "metrics": self._metrics.columns(),
            "nonfinite": self._metrics.nonfinite_steps(),
            **self._read_held_out(),
            "sampled": self._groups.sample(steps),
        }

    def _forget_steps(self) -> None:
        self._metrics = MetricLog(self._folder / logs.METRICS)
        self._groups = GroupSampler(self._folder / logs.ROLLOUTS, GROUP_CHARACTERS // self._run_count)

    def _read_held_out(self) -> JsonObject:
        """Return the held-out figures and responses, which are read again only after another evaluation."""
        folder, best = self._folder, _newest_best(self._folder)
        stamp = [best, *(file_stamp(folder / name) for name in (logs.EVALUATIONS, logs.EVAL_FIGURES, CONFIG))]
        if stamp != self._held_out_stamp:
            evaluated = _read_evaluations(folder)
            responses = sample_held_out(
                folder / logs.EVAL_SAMPLES,
                steps=evaluated.steps,
                best=best["step"] if best else None,
                metric=evaluated.metric,
                characters=HELD_OUT_CHARACTERS // self._run_count,
            )
            self._held_out_stamp = stamp
            self._held_out = {
                "metric": printable(evaluated.metric),
                "evaluations": evaluated.entries,
                "evaluatedModel": evaluated.model,
                "best": best,
                "heldOut": responses,
            }
        return self._held_out


# Held-out figures


@dataclass(frozen=True)
class _Evaluations:
    """The held-out figures of a training run or of `rlhf eval`, as the page draws them."""

    steps: list[int]  # of the evaluations that are comparable with the newest
    metric: str
    entries: list[JsonObject]  # one for each step, set and mode; an offline method has no mode
    model: str | None = None  # only for `rlhf eval`


class _Evaluation(NamedTuple):
    """One evaluation's figures, as the page draws them."""

    step: int
    fingerprint: str | None
    metric: str
    entries: list[JsonObject]


def _read_evaluations(folder: Path) -> _Evaluations:
    is_trained = any((folder / log).exists() for log in (logs.METRICS, logs.EVALUATIONS))
    if not is_trained and (folder / logs.EVAL_FIGURES).exists():
        return logs.read_json(folder / logs.EVAL_FIGURES, _parse_eval_command_figures)
    by_step = {line.step: line.row for line in logs.read_rows(folder / logs.EVALUATIONS, _parse_evaluation)}
    evaluations = [by_step[step] for step in sorted(by_step)]
    if not evaluations:
        return _Evaluations([], metric_of([]), [])
    newest, entries = evaluations[-1], []
    for evaluation in evaluations:
        # A set that was measured differently gets a name of its own, so that no chart joins it to the newer figures.
        last = next(other for other in reversed(evaluations) if are_comparable(evaluation, other))
        label = "" if last is newest else f" (as measured until step {last.step})"
        entries += [entry | {"set": entry["set"] + label} for entry in evaluation.entries]
    return _Evaluations([one.step for one in evaluations if are_comparable(one, newest)], newest.metric, entries)


def _parse_eval_command_figures(stored: JsonObject) -> _Evaluations:
    evaluation = _parse_evaluation(stored)
    return _Evaluations([0], evaluation.metric, evaluation.entries, shown_text(for_sharing(stored["model"])))


def _parse_evaluation(stored: JsonObject) -> _Evaluation:
    row, entries = EvaluationRow.model_validate(stored), []
    for name, result in row.sets.items():
        by_mode = {"": result} if is_offline(result) else {mode: result[mode] for mode in MODES if mode in result}
        for mode, figures in by_mode.items():
            entry = {"step": row.step, "set": printable(name), "mode": mode, "caveat": _caveat(result, mode)}
            entries.append(entry | _shown_figures(figures))
    return _Evaluation(row.step, row.fingerprint, choose_metric(row.metric, [row.sets]), entries)


def _caveat(result: JsonObject, mode: str) -> str:
    """Return a note on how much of a set was unscored or dropped, or an empty string if nothing was."""
    if reason := why_no_headline(result):
        return printable(f"no headline: {reason}")
    counts = {
        "unscored": result[mode].get("unscored") if mode else 0,
        "dropped": result.get("dropped_prompts") or result.get("dropped_rows"),
    }
    return ", ".join(f"{int(count):,} {name}" for name, count in counts.items() if count)


def _shown_figures(figures: JsonObject) -> JsonObject:
    """Return the figures and the intervals of one set and mode that are finite numbers, and so can be drawn."""
    values = {printable(name): shown_number(value) for name, value in figures.items() if name not in _COUNTS}
    intervals = (figures.get("intervals") or {}) | {"accuracy": figures.get("interval")}
    bounds = {printable(name): list(map(shown_number, ends)) for name, ends in intervals.items() if ends}
    return {
        "figures": {name: value for name, value in values.items() if value is not None},
        "intervals": {name: ends for name, ends in bounds.items() if None not in ends},
    }


def _newest_best(folder: Path) -> JsonObject | None:
    """Return the step, metric and value that `train.keep_best` kept in the run's newest best folder, if it has one."""
    bests = list(read_bests(RunFolder(folder)).values())
    if not bests:
        return None
    return {"step": bests[-1].step, "metric": shown_text(bests[-1].metric), "value": shown_number(bests[-1].value)}


# Recipes


class _KeyChange(NamedTuple):
    """A recipe key that changed at a resume or fork. `before` is its old value, or None if its files were edited."""

    step: int
    key: str
    before: str | None


def read_recipe(path: Path) -> Settings:
    """Return a saved recipe as text by dotted key, with secrets masked. It is not validated, as it may be old."""
    recipe = read_stored(path) if path.exists() else {}
    if not isinstance(recipe, dict):
        raise InputError(f"{path} is not a run's recipe.")
    return _shown_settings(recipe)


def _shown_settings(settings: dict[Any, Any]) -> Settings:
    shown = {}
    for name, section in settings.items():
        for key, value in _leaves(str(name), for_sharing(section, name)):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            shown[printable(key)] = printable(text)
    return shown


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting in `value`, descending into dicts and lists of dicts."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value


def _read_changes(folder: Path) -> list[_KeyChange]:
    changes = []
    for row in logs.read_changes(folder):
        if row.key == "train.fork_from":  # the summary names the fork, and the recipe its checkpoint
            continue
        if row.kind == "files":
            changes.append(_KeyChange(row.step, printable(row.key), None))
            continue
        before, after = _shown_settings({row.key: row.before}), _shown_settings({row.key: row.after})
        for key in before | after:
            if before.get(key) != after.get(key):
                changes.append(_KeyChange(row.step, key, before.get(key, _ABSENT)))
    return changes


def _with_history(recipe: Settings, changes: Sequence[_KeyChange]) -> Settings:
    """Return `recipe` with each changed key showing all its values, such as `1e-06 until step 40, then 5e-07`."""
    recipe = dict(recipe)
    for step, key, before in reversed(changes):
        if before is not None:
            recipe[key] = f"{before} until step {step - 1}, then {recipe.get(key, _ABSENT)}"
    for step, key, before in changes:
        if before is None:
            recipe[key] = f"{recipe.get(key, '')} (edited after step {step - 1})".strip()
    return recipe


def _differing_keys(recipes: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    return [key for key in keys if key != "output_dir" and len({recipe.get(key) for recipe in recipes}) > 1]


def _families(recipes: Sequence[Settings], names: Sequence[str]) -> list[JsonObject]:
    """Group the runs that differ only in seed and folder, and name each group by the settings that set it apart."""
    keys = [key for key in _differing_keys(recipes) if key not in PER_RUN_KEYS]
    members: dict[object, list[int]] = {}
    for index, recipe in enumerate(recipes):
        family = tuple(map(recipe.get, keys)) if recipe else index  # a run with no recipe stands alone
        members.setdefault(family, []).append(index)
    naming = _distinguishing_keys([recipes[runs[0]] for runs in members.values()], keys) or ["algorithm.name"]
    return [
        {"name": _family_name(recipes[runs[0]], naming) or names[runs[0]], "runs": runs} for runs in members.values()
    ]


def _distinguishing_keys(recipes: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    """Return just enough of `keys` to tell `recipes` apart: the algorithm's name, say, and not the defaults it sets."""

    def distinct_recipes(chosen: Sequence[str]) -> int:
        return len({tuple(map(recipe.get, chosen)) for recipe in recipes})

    chosen: list[str] = []
    for key in sorted(keys, key=lambda key: key != "algorithm.name"):
        if distinct_recipes([*chosen, key]) > distinct_recipes(chosen):
            chosen.append(key)
    return chosen


def _family_name(recipe: Settings, keys: Sequence[str]) -> str:
    return ", ".join(
        recipe[key] if key == "algorithm.name" else f"{key}={recipe[key]}" for key in keys if key in recipe
    )
