"""Finds what a source names: a file, the files of one split of a folder, a data set or a generator."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rlhf.config.data import SourceConfig
from rlhf.data.formats import ARROW_BATCH_ROWS, READERS, Rows, arrow_rows, counts_rows, kind, read_file
from rlhf.data.gym import generated_rows
from rlhf.data.passed import passed_rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.user_code import PASSED, passed_object

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_USUAL_SPLITS = (*TRAIN_SPLITS, *EVAL_SPLITS)
_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


class Opened(NamedTuple):
    parts: Iterable[tuple[str, Rows]]  # each one's rows, with the words that go before a row's number
    split: str | None = None  # that was chosen, if the source has splits


def read_source(source: SourceConfig, splits: Sequence[str], columns: Collection[str]) -> Opened:
    """Open a source, whose rows are read as they are asked for. `splits` are tried if the source names none."""
    if source.is_generated:
        split = _choose_split(source, splits, list(_USUAL_SPLITS))
        return Opened([(f"{source.path}, row", generated_rows(source, held_out=split in EVAL_SPLITS))], split)
    if source.path.startswith(PASSED):
        argument = source.path.partition(":")[2]
        return Opened([(f"{argument}, row", passed_rows(passed_object(source.path, argument), argument))])
    try:
        return _on_disk_or_hub(source, splits, columns)
    except OSError as error:
        raise InputError(f"{source.path} cannot be read: {error}") from None


def _on_disk_or_hub(source: SourceConfig, splits: Sequence[str], columns: Collection[str]) -> Opened:
    path = Path(source.path).expanduser()
    is_saved_data_set = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if is_saved_data_set or (not path.exists() and _looks_like_a_hub_name(path)):
        return _data_set(source, splits, is_saved_data_set)
    if not path.exists():
        raise InputError(f"there is no file or folder {path.absolute()}")
    if not path.is_dir() and (source.split or source.subset):
        raise InputError(f"{path} is one file, so it has no split or subset. Remove the key.")
    files, split = _files(path / (source.subset or ""), source, splits) if path.is_dir() else ([path], None)
    parts = ((f"{file}, {'row' if counts_rows(file) else 'line'}", read_file(file, columns)) for file in files)
    return Opened(parts, split)


def _looks_like_a_hub_name(path: Path) -> bool:
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())
    return bool(has_the_form) and kind(path) not in READERS and not path.parent.exists()


def _files(folder: Path, source: SourceConfig, splits: Sequence[str]) -> tuple[list[Path], str | None]:
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if kind(path) in READERS and path.is_file()]
    names = [name for name in names if name.name not in _NOT_DATA and not re.search(r"(^|/)(\.|__)", name.as_posix())]
    if not names:
        raise InputError(f"{folder} holds no file whose name ends in one of {', '.join(READERS)}")
    splits_of = {name: _splits_of(name, source.split) for name in names}
    for name, its in splits_of.items():
        if len(its) > 1 and source.split in (None, *its):
            raise InputError(
                f"{folder / name} may belong to the split {' or '.join(map(repr, its))}. "
                "Rename it, or list the files to read."
            )
    found = {
        split: files
        for split in (*_USUAL_SPLITS, *filter(None, [source.split]))
        if (files := [name for name in names if split in splits_of[name]])
    }
    if found and not source.split and (others := set(names).difference(*found.values())):
        raise InputError(
            f"{folder} has files of the split {next(iter(found))!r}, and others of no split, such as {min(others)}. "
            f"List the files to read, or choose with {{path: {source.path}, split: NAME}}."
        )
    chosen = _choose_split(source, splits, list(found)) if source.split or found else None
    return [folder / name for name in (found[chosen] if chosen else names)], chosen


def _splits_of(name: Path, asked: str | None) -> list[str]:
    """The file's own name decides, or else the nearest folder that names a split. Several mean that it is unclear."""
    if asked and asked not in _USUAL_SPLITS and _named_in(str(name), [asked]):
        return [asked]
    part = next((part for part in reversed(name.parts) if _named_in(part, _USUAL_SPLITS)), "")
    own, above = _named_in(part, _USUAL_SPLITS), _named_in(str(name.parent), _USUAL_SPLITS)
    # `test/train_times.jsonl` is unclear; `dev/train-01.jsonl` and `eval/sums_test.jsonl` are not.
    says_more = not re.fullmatch(r"(?i)[a-z]+[^a-z]*(of[^a-z]*)?", part.partition(".")[0])
    is_disputed = says_more and "train" in own + above and not set(own) <= set(above)
    return list(dict.fromkeys(own + above)) if is_disputed else own


def _named_in(text: str, splits: Sequence[str]) -> list[str]:
    return [split for split in splits if re.search(rf"(?i)(?<![a-z]){re.escape(split)}(?![a-z])", text)]


def _choose_split(source: SourceConfig, splits: Sequence[str], found: list[str]) -> str:
    wanted = [source.split] if source.split else [*splits, *found] if len(found) == 1 else splits
    if chosen := next((split for split in wanted if split in found), None):
        return chosen
    raise InputError(
        f"{source.path} has no split {wanted[0]!r}. It has {', '.join(found) or 'none'}; "
        f"choose with {{path: {source.path}, split: NAME}}."
    )


def _data_set(source: SourceConfig, splits: Sequence[str], is_saved: bool) -> Opened:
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
    rows = arrow_rows(by_split[split].with_format("arrow").iter(ARROW_BATCH_ROWS))
    # A lone Dataset's split says little: both halves of `train_test_split` keep the name "train".
    return Opened([(f"{source.path}, row", rows)], split if isinstance(loaded, dict) else None)
