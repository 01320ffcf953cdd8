"""Opens a source of rows: a file, a folder, a hub data set, a Python object, a generator or a run's rollout log."""

import importlib.util
import json
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic_core

from rlhf.config.data import GENERATOR_PREFIX, SourceConfig
from rlhf.data import gym_rows
from rlhf.data.formats import EXTENSIONS, extension, numbering_unit, read_dataset, read_file
from rlhf.data.rows import Row, Rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.user_code import PASSED, passed_object

log = logging.getLogger(__name__)

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_USUAL_SPLITS = (*TRAIN_SPLITS, *EVAL_SPLITS)


class OpenSource(NamedTuple):
    """A source whose rows are read lazily, one file after another."""

    parts: Iterable[tuple[str, Rows]]  # each file's label for messages, such as "a.csv, line", and its rows
    split: str | None = None  # the split that was chosen, if the source has splits


def open_source(source: SourceConfig, splits: Sequence[str], header_columns: Collection[str]) -> OpenSource:
    """Open a source for reading. If it has splits and names none, the first of `splits` that it has is read.

    `header_columns` are normalized names by which the header of a CSV or TSV file is recognized.
    """
    if source.is_generated:
        split = _choose_split(source, splits, list(_USUAL_SPLITS))
        return OpenSource([(f"{source.path}, row", _generated_rows(source, held_out=split in EVAL_SPLITS))], split)
    if source.path.startswith(PASSED):
        argument = source.path.partition(":")[2]
        return OpenSource([(f"{argument}, row", passed_rows(passed_object(source.path, argument), argument))])
    try:
        return _open_path(source, splits, header_columns)
    except OSError as error:
        raise InputError(f"{source.path} cannot be read: {error}") from None


def _choose_split(source: SourceConfig, splits: Sequence[str], available: list[str]) -> str:
    """Return the split that the source names, or else the first of `splits` that exists, or else the only one."""
    if source.split:
        wanted = [source.split]
    elif len(available) == 1:
        wanted = [*splits, *available]
    else:
        wanted = list(splits)
    if chosen := next((split for split in wanted if split in available), None):
        return chosen
    raise InputError(
        f"{source.path} has no split {wanted[0]!r}. It has {', '.join(available) or 'none'}; "
        f"choose with {{path: {source.path}, split: NAME}}."
    )


# Files, folders and the hub

_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


def _open_path(source: SourceConfig, splits: Sequence[str], header_columns: Collection[str]) -> OpenSource:
    path = Path(source.path).expanduser()
    is_saved_dataset = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if is_saved_dataset or (not path.exists() and _looks_like_a_hub_name(path)):
        return _open_dataset(source, splits, is_saved_dataset)
    if not path.exists():
        raise InputError(f"there is no file or folder {path.absolute()}")
    if path.is_dir():
        files, split = _files_of_split(path / (source.subset or ""), source, splits)
    elif source.split or source.subset:
        raise InputError(f"{path} is one file, so it has no split or subset. Remove the key.")
    else:
        files, split = [path], None
    return OpenSource(((f"{file}, {numbering_unit(file)}", read_file(file, header_columns)) for file in files), split)


def _looks_like_a_hub_name(path: Path) -> bool:
    is_owner_and_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())
    return bool(is_owner_and_name) and extension(path) not in EXTENSIONS and not path.parent.exists()


def _open_dataset(source: SourceConfig, splits: Sequence[str], is_saved: bool) -> OpenSource:
    """Open one split of a Hugging Face data set, from a `save_to_disk` folder if `is_saved` and else from the hub.

    The split is the one that `source` names, or else the first of `splits` that the data set has.
    """
    import datasets

    if is_saved and source.subset:
        raise InputError(f"{source.path} is one saved data set, so it has no subset. Remove the key.")
    try:
        if is_saved:
            loaded = datasets.load_from_disk(str(Path(source.path).expanduser()))
        else:
            loaded = datasets.load_dataset(source.path, source.subset)
    except Exception as error:  # the hub, the cache and each builder have exceptions of their own
        what = "cannot be loaded" if is_saved else "is not a file or folder, and cannot be loaded as a hub data set"
        raise InputError(f"{source.path} {what}: {error}") from None
    by_split = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    split = _choose_split(source, splits, list(by_split))
    rows = read_dataset(by_split[split])
    # A lone Dataset's split says little: both halves of `train_test_split` keep the name "train".
    return OpenSource([(f"{source.path}, row", rows)], split if isinstance(loaded, dict) else None)


def _files_of_split(folder: Path, source: SourceConfig, splits: Sequence[str]) -> tuple[list[Path], str | None]:
    """Return a folder's data files of the chosen split, and that split; or all files and None if it has no splits."""
    paths = [path for path in sorted(folder.rglob("*")) if extension(path) in EXTENSIONS and path.is_file()]
    names = [path.relative_to(folder) for path in paths if path.name not in _NOT_DATA]
    names = [name for name in names if not any(part.startswith((".", "__")) for part in name.parts)]
    if not names:
        raise InputError(f"{folder} holds no file whose name ends in one of {', '.join(EXTENSIONS)}")
    possible_splits = {name: _possible_splits(name, source.split) for name in names}
    for name, possible in possible_splits.items():
        if len(possible) > 1 and source.split in (None, *possible):
            raise InputError(
                f"{folder / name} may belong to the split {' or '.join(map(repr, possible))}. "
                "Rename it, or list the files to read."
            )
    by_split = {
        split: files
        for split in (*_USUAL_SPLITS, *filter(None, [source.split]))
        if (files := [name for name in names if split in possible_splits[name]])
    }
    if not source.split and not by_split:
        return [folder / name for name in names], None
    if not source.split and (others := set(names).difference(*by_split.values())):
        raise InputError(
            f"{folder} has files of the split {next(iter(by_split))!r}, and others of no split, such as {min(others)}. "
            f"List the files to read, or choose with {{path: {source.path}, split: NAME}}."
        )
    chosen = _choose_split(source, splits, list(by_split))
    return [folder / name for name in by_split[chosen]], chosen


def _possible_splits(name: Path, requested: str | None) -> list[str]:
    """Return the splits that a file's name suggests, or else its nearest folder's. Several mean it is ambiguous."""
    if requested and requested not in _USUAL_SPLITS and _splits_named_in(str(name), [requested]):
        return [requested]
    nearest = next((part for part in reversed(name.parts) if _splits_named_in(part, _USUAL_SPLITS)), "")
    own, of_folders = _splits_named_in(nearest, _USUAL_SPLITS), _splits_named_in(str(name.parent), _USUAL_SPLITS)
    # `test/train_times.jsonl` is ambiguous; `dev/train-01.jsonl` and `eval/sums_test.jsonl` are not.
    has_other_words = not re.fullmatch(r"(?i)[a-z]+[^a-z]*(of[^a-z]*)?", nearest.partition(".")[0])
    is_ambiguous = has_other_words and "train" in own + of_folders and not set(own) <= set(of_folders)
    return list(dict.fromkeys(own + of_folders)) if is_ambiguous else own


def _splits_named_in(text: str, splits: Sequence[str]) -> list[str]:
    return [split for split in splits if re.search(rf"(?i)(?<![a-z]){re.escape(split)}(?![a-z])", text)]


# Python objects


def passed_rows(data: Any, argument: str) -> Rows:
    """Yield numbered copies of the rows of a `datasets.Dataset` or a list. `argument` names it in messages."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.Dataset):
        if data.format["type"] != "custom":  # a custom format is a transform, which runs only on iteration
            rows = read_dataset(data)
            # Arrow holds the values of a `Json` feature as text.
            columns = [column.name for column in data.data.schema if "arrow.json" in str(column.type)]
            decode = datasets.Features({name: data.features[name] for name in columns}).decode_example
            return _decode_columns(rows, columns, decode) if columns else rows
    elif not isinstance(data, Sequence) or isinstance(data, bytes):
        raise InputError(
            f"{argument} should be a datasets.Dataset or a list of rows, not a {type(data).__name__}."
            f"{_conversion_hint(data)}"
        )
    return ((number, to_json_types(row, f"{argument}, row {number}")) for number, row in enumerate(data, 1))


def to_json_types(row: Any, origin: str) -> Any:
    """Return a copy of a row made only of JSON's types. Raises InputError, naming `origin`, if that is impossible."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if not hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays have it
            raise ValueError(f"it holds a {type(value).__name__}, and a row may hold only what JSON can")
        return value.tolist()

    try:
        return pydantic_core.to_jsonable_python(row, bytes_mode="base64", fallback=convert)
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None


def _decode_columns(rows: Rows, columns: list[str], decode: Callable[[Row], Row]) -> Rows:
    for number, row in rows:
        row.update(decode({name: row[name] for name in columns}))
        yield number, row


def _conversion_hint(data: Any) -> str:
    if isinstance(data, Mapping):
        has_splits = data and all(hasattr(value, "features") for value in data.values())
        return f" Choose one of {list(data)}." if has_splits else " For columns, Dataset.from_dict(...)"
    if hasattr(data, "columns"):
        return " Pass Dataset.from_pandas(...) or Dataset.from_polars(...)."
    return " A run needs all its rows at hand, so pass list(...)." if isinstance(data, Iterable) else ""


# reasoning-gym's generators

_GENERATED_TRAIN_ROWS, _GENERATED_HELD_OUT_ROWS = 2000, 200
_PROGRESS_SECONDS = 30


def _generated_rows(source: SourceConfig, held_out: bool) -> Rows:
    """Yield the numbered rows of a reasoning-gym generator.

    It runs in a subprocess, because several generators iterate over sets, whose order needs a fixed hash seed.
    """
    if not importlib.util.find_spec("reasoning_gym"):
        raise InputError(
            f"{source.path} needs the package reasoning-gym. "
            'In a clone, install the extra: pip install ".[reasoning-gym]"'
        )
    name = source.path.removeprefix(GENERATOR_PREFIX)
    size = source.size or source.limit or (_GENERATED_HELD_OUT_ROWS if held_out else _GENERATED_TRAIN_ROWS)
    arguments = {"name": name, "options": source.options or {}, "seed": source.seed or 0, "held_out": held_out}
    command = [sys.executable, "-P", gym_rows.__file__, json.dumps([size, arguments])]
    variables = os.environ | {"PYTHONHASHSEED": "0"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=variables) as process,
    ):
        assert process.stdout
        try:
            logged_at = time.monotonic()
            for number, line in enumerate(process.stdout, 1):
                yield number, json.loads(line) | {"data_source": source.path}
                if time.monotonic() > logged_at + _PROGRESS_SECONDS:
                    logged_at = time.monotonic()
                    log.info("%s has made %d of %d rows. A lower `size` starts sooner.", source.path, number, size)
            if process.wait():
                stderr.seek(0)
                reason = stderr.read().strip().rpartition("\n")[2]
                raise InputError(f"{source.path}: {reason or f'its process ended with {process.returncode}'}")
        finally:
            process.kill()


# A run's rollouts.jsonl as data for SFT or DPO

_ROLLOUT_COLUMNS = {"step", "group", "reward", "finish_reason"}
_PROMPT_COLUMNS = ("prompt", "system", "chat_template_kwargs")


def is_rollout(row: Any) -> bool:
    """Return True if a row has the columns of a run's `rollouts.jsonl`."""
    return isinstance(row, dict) and row.keys() >= _ROLLOUT_COLUMNS


def best_rollouts(rows: Rows, label: str, pairs: bool, min_reward: float | None) -> Rows:
    """Yield (line number, row) for each group of a rollout log, with its prompt and best response as `chosen`.

    The best is the highest-rewarded response that was not truncated. With `pairs`, the worst is added as `rejected`. A
    group is left out if its best earned less than `min_reward`, or no more than its worst; without `pairs`, a reward
    above 0 makes up for the latter. Raises InputError, naming the file by `label`, if no group is left.
    """
    found = False
    for group in _scored_groups(rows, label):
        # A truncated response would teach the model to stop in mid-sentence.
        if not (finished := [(number, row) for number, row in group if row["finish_reason"] == "stop"]):
            continue
        number, best = max(finished, key=lambda numbered: numbered[1]["reward"])
        _, worst = min(group, key=lambda numbered: numbered[1]["reward"])
        stands_out = best["reward"] > worst["reward"] or (not pairs and best["reward"] > 0)
        if stands_out and (min_reward is None or best["reward"] >= min_reward):
            found = True
            row = {key: best[key] for key in _PROMPT_COLUMNS} | {"chosen": best["messages"] or best["response"]}
            if pairs:
                row["rejected"] = worst["messages"] or worst["response"]
            yield number, row
    if not found:
        raise InputError(
            f"{label.rpartition(',')[0]}: no group has a whole response that earned more than another"
            f"{'' if pairs else ' or than 0'}{'' if min_reward is None else ', and at least data.min_reward'}."
        )


def _scored_groups(rows: Rows, label: str) -> Iterator[list[tuple[int, Row]]]:
    """Yield each group's scored rollouts with their numbers. The log is sorted by step, so one step is in memory."""
    step, groups, rows_of_episode = None, dict[str, list[tuple[int, Row]]](), Counter[str]()
    for number, row in rows:
        if not is_rollout(row) or not isinstance(row["reward"], int | float | None):
            raise InputError(f"{label} {number}: a rollout needs a step, a group, a finish_reason and a reward")
        if not row.get("prompt") or not isinstance(row.get("response"), str):
            raise InputError(f"{label} {number}: the rollout has no text in 'prompt' and 'response'")
        if row["step"] != step:
            yield from groups.values()
            step, groups, rows_of_episode = row["step"], {}, Counter()
        episode = repr(number if row.get("episode") is None else (row["group"], row["episode"]))
        rows_of_episode[episode] += 1  # an episode's first row has the whole conversation
        is_scored = row["reward"] is not None and math.isfinite(row["reward"]) and not row.get("mask_sample")
        if is_scored and row["response"].strip() and rows_of_episode[episode] == 1:
            kept = {key: row.get(key) for key in (*_PROMPT_COLUMNS, "response", "messages", "reward", "finish_reason")}
            groups.setdefault(repr(row["group"]), []).append((number, kept))
    yield from groups.values()
