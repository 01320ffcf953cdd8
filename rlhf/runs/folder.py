"""The run folder: who may write to it, and how its files stay whole."""

import fcntl
import filecmp
import logging
import math
import os
import re
import shutil
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError

from rlhf.config.offline import AnyRecipe
from rlhf.config.stored import CONFIG, VARIABLES, recipe_files
from rlhf.evaluation.responses import EVAL_SAMPLES, EVAL_SETTINGS, draft_in
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.fingerprints import checksum, file_checksum
from rlhf.runtime.processes import close_in_forks

log = logging.getLogger(__name__)

LOCK = ".lock"  # also marks the folder as a run's
PASS_RATES = "pass_rates.jsonl"
BESIDE_EVAL = (EVAL_SAMPLES, EVAL_SETTINGS)  # their rows of a step count once eval.jsonl has its own
CHANGES = "changes.jsonl"
LOGS = ("metrics.jsonl", "rollouts.jsonl", CHANGES, "eval.jsonl", *BESIDE_EVAL)
OF_RLHF_EVAL = (PASS_RATES, EVAL_SETTINGS, EVAL_SAMPLES)  # beside its eval.json
PARTIAL = ".partial"
EARLIER = "earlier"  # what would otherwise have been overwritten
_LAST_SAVED = ".last-saved"  # the step of the newest checkpoint, which shows that one has been moved away
_WRITTEN = ".written"  # the checksums of the weights and recipes that the run wrote, which alone it may overwrite
_EXPORT = r"model|best(-\d+)?"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|best\.json")


class RunFolder:
    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser().absolute()  # a tool may change the working directory
        self.config = self.path / CONFIG
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.base = self.path / "base"  # the checkpoints that the run starts from, as model folders
        self._aside = self.path / "rlhf-eval"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Held by one process at a time. The system releases the lock when that process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign_files()
            lock = (self.path / LOCK).open("a")
        except OSError as error:
            raise InputError(f"output_dir={self.path} cannot be used: {error.strerror}") from None
        with lock:
            close_in_forks(lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"output_dir={self.path} is in use by another run. Choose another folder.") from None
            try:
                yield
            finally:
                with suppress(OSError):
                    draft_in(self.path).unlink()

    def append(self, name: str, rows: Iterable[bytes]) -> None:
        """Adds all the rows or none."""
        path = self.path / name
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.writelines(row + b"\n" for row in rows)
        except Exception as error:
            with suppress(OSError):
                os.truncate(path, size)
            if isinstance(error, OSError):
                raise _unwritten(path, error) from None
            raise

    def is_marked(self) -> bool:
        return (self.path / LOCK).exists()

    def has_logged_steps(self) -> bool:
        return (self.path / LOGS[0]).exists() and (self.path / LOGS[0]).stat().st_size > 0

    def place_for_eval(self) -> Path:
        """Where `rlhf eval` puts its files, so that they never meet a training run's."""
        is_trained = any(path.exists() for path in (self.config, self.checkpoints, self.path / "eval.jsonl"))
        return self._aside if is_trained else self.path

    def leftovers(self) -> list[Path]:
        """The folders that a killed run left half written or half deleted."""
        return [*self.checkpoints.glob(f"step-*{PARTIAL}"), *self._matching(rf"({_EXPORT})(\.old)?\{PARTIAL}")]

    def rewind(self, step: int) -> Path | None:
        """Drop what was written after the checkpoint of `step`, which the run is about to do again.

        Results that a kill did not cut short, but whose checkpoints were moved away, go to the folder that is returned.
        """
        for leftover in self.leftovers():
            _remove(leftover)
        if step and not (self.path / _WRITTEN).exists():  # a folder of an earlier release
            self.note_written(self.config, *self._matching(_EXPORT))
        for old in self._matching(rf"\.({_EXPORT})\.replaced"):
            _finish_replacing(old.with_name(old.stem[1:]))
        self._set_eval_aside()
        place = None
        if not step and (self.has_logged_steps() or self.best.exists() or self._has_foreign_logs()):
            # metrics.jsonl goes late, so that a start after a kill still finds something to set aside.
            files = (self.path / name for name in (*reversed(LOGS), VARIABLES, CONFIG))
            place = set_aside(self.path, [*self._matching(_EXPORT), *files])
        elif step and step < self._last_saved():
            place = _new_earlier(self.path)
        for path in (self.path / name for name in LOGS if (self.path / name).exists()):
            last = self._last_evaluation() if path.name in BESIDE_EVAL else step or None
            with path.open("r+b") as file:
                end = file.seek(0 if last is None else _end_of_step(file, last))
                if place and file.peek(1):
                    place.mkdir(parents=True, exist_ok=True)
                    with (place / path.name).open("wb") as kept:
                        shutil.copyfileobj(file, kept)
                file.truncate(end)
        if place:
            self.note_saved(step)
        return place if place and place.exists() else None

    def write_recipe(self, recipe: AnyRecipe) -> None:
        files = recipe_files(recipe)
        self._note({checksum(files[CONFIG].encode())})
        if self.config.exists() and not _is_written_by(self.path, self.config):
            kept = _new_earlier(self.path)
            kept.mkdir(parents=True)
            log.warning("%s is written anew. Yours is now %s.", self.config, shutil.copy(self.config, kept))
        (self.path / VARIABLES).unlink(missing_ok=True)
        for name, text in files.items():
            write_whole(self.path / name, text)

    def note_written(self, *paths: Path) -> None:
        """Record these files, and the weights in these folders, as the run's own."""
        weights = (file for path in paths for file in path.rglob("*") if _WEIGHTS.fullmatch(file.name))
        self._note({file_checksum(file) for file in (*paths, *weights) if file.is_file()})

    def note_saved(self, step: int) -> None:
        write_whole(self.path / _LAST_SAVED, str(step))

    def flush_logs(self) -> None:
        for path in (self.path / name for name in LOGS if (self.path / name).exists()):
            sync(path)

    def _matching(self, pattern: str) -> list[Path]:
        return [path for path in self.path.glob("*") if re.fullmatch(pattern, path.name)]

    def _note(self, checksums: set[str]) -> None:
        self.append(_WRITTEN, map(str.encode, sorted(checksums - _written(self.path))))

    def _has_foreign_logs(self) -> bool:
        """A run writes its recipe before any log, so a file such as `eval.jsonl` without it is the user's."""
        is_started = _is_written_by(self.path, self.config)
        return not is_started and any((self.path / name).exists() for name in LOGS)

    def _last_saved(self) -> float:
        """A folder of an earlier release does not say, so none of its rows is given up."""
        with suppress(OSError, ValueError):
            return int((self.path / _LAST_SAVED).read_text())
        return math.inf

    def _last_evaluation(self) -> int | None:
        path = self.path / "eval.jsonl"
        steps = re.findall(rb'(?m)^.*?"step": ?(\d+)', path.read_bytes()) if path.exists() else []
        return int(steps[-1]) if steps else None

    def _set_eval_aside(self) -> None:
        """For a run that starts where `rlhf eval` has written. The responses go last, in case it is killed."""
        signs = (self.path / "eval.json", self.path / EVAL_SAMPLES)
        if all(map(Path.exists, signs)) and not any(
            map(Path.exists, (self.path / "eval.jsonl", self._aside / EVAL_SAMPLES))
        ):
            self._aside.mkdir(exist_ok=True)
            shutil.copy(self.path / "eval.json", self._aside)
            for name in (name for name in OF_RLHF_EVAL if (self.path / name).exists()):
                (self.path / name).replace(self._aside / name)

    def _refuse_foreign_files(self) -> None:
        names = sorted(path.name for path in self.path.iterdir() if not path.name.startswith("."))
        copied_run = self.config.exists() and any(self.checkpoints.glob("step-*/state.json"))
        if names and not self.is_marked() and not copied_run:
            raise InputError(
                f"output_dir={self.path} holds files that are not a run's ({', '.join(names[:3])}). "
                "Choose a new or empty folder."
            )


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the whole rows up to `step` end. A log is in order of step, and may be too large to read."""

    def line_from(offset: int) -> int:
        file.seek(max(offset - 1, 0))
        return offset and offset - 1 + len(file.readline())

    def is_past(offset: int) -> bool:
        line_from(offset)
        for line in file:
            if line.endswith(b"\n") and (logged := re.search(rb'"step": ?(\d+)', line)):
                return int(logged[1]) > step
        return True

    return line_from(bisect_left(range(file.seek(0, os.SEEK_END)), True, key=is_past))


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """The checkpoints in a folder by their steps, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in checkpoints.glob("step-*"))
    steps = sorted(int(number) for number in numbers if number.isdecimal() and number == f"{int(number):06}")
    return {step: checkpoints / f"step-{step:06}" for step in steps}


def finite(metrics: dict[str, float]) -> dict[str, float]:
    """JSON has no NaN or infinity."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def write_whole(path: Path, text: str | Iterable[bytes]) -> None:
    """Takes the text, or its lines."""
    draft = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with draft.open("wb") as file:
            file.writelines([text.encode()] if isinstance(text, str) else (line + b"\n" for line in text))
        sync(draft)
        draft.replace(path)
    except OSError as error:
        raise _unwritten(path, error) from None


@contextmanager
def drafting(folder: Path, advice: str = "") -> Iterator[Path]:
    """Gives the place in which to write `folder`, and clears it if the disk refuses."""
    try:
        yield partial(folder)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial(folder), ignore_errors=True)
        raise _unwritten(folder, error, advice) from None


def _unwritten(path: Path, error: Exception, advice: str = "") -> RunError:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else error
    return RunError(f"{path} could not be written: {cause}. {advice}".strip())


def publish(folder: Path) -> None:
    """Rename the finished `partial(folder)` to `folder`, once all of it is on the disk.

    Files that the user has put into an earlier `folder` stay in it.
    """
    for path in (*partial(folder).rglob("*"), partial(folder)):
        sync(path)
    _finish_replacing(folder)
    if os.path.lexists(folder):
        folder.rename(_replaced(folder))
    partial(folder).rename(folder)
    _finish_replacing(folder)
    sync(folder.parent)


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _finish_replacing(folder: Path) -> None:
    """Take the user's files from the folder that `folder` has replaced, and delete the rest. A kill may repeat it."""
    old = _replaced(folder)
    if not os.path.lexists(old):
        return
    if not folder.exists():
        old.rename(folder)
    elif old.is_symlink():
        old.unlink()
    else:
        if edited := list(_carry_over(old, folder, folder.parent)):
            place = _new_earlier(folder.parent) / folder.name
            for path in edited:
                (place / path.relative_to(old)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, place / path.relative_to(old))
            names = ", ".join(str(path.relative_to(old)) for path in edited)
            log.warning("%s was written anew. Its %s differed, and can be found in %s.", folder, names, place)
        shutil.rmtree(old)


def _carry_over(old: Path, new: Path, run: Path) -> Iterator[Path]:
    """Move what only `old` has into `new`, but for weights. Yield the user's files that cannot stay in `new`."""
    for path in sorted(old.iterdir()):
        twin, is_weights = new / path.name, _WEIGHTS.fullmatch(path.name)
        if is_weights and _is_written_by(run, path):
            continue
        if not is_weights and not os.path.lexists(twin):
            path.rename(twin)
        elif path.is_dir() and not path.is_symlink() and twin.is_dir():
            yield from _carry_over(path, twin, run)
        elif not (path.is_file() and twin.is_file() and filecmp.cmp(path, twin, shallow=False)):
            yield path


def _written(run: Path) -> set[str]:
    return set((run / _WRITTEN).read_text().split()) if (run / _WRITTEN).exists() else set()


def _is_written_by(run: Path, file: Path) -> bool:
    return file.is_file() and file_checksum(file) in _written(run)


def set_aside(run: Path, paths: Iterable[Path], within: Path | None = None) -> Path:
    """Move those of `paths` that exist into a new folder `earlier/N` of the run folder, and return that folder.

    Each keeps its place `within` a folder, or else only its name.
    """
    place = _new_earlier(run)
    for path in filter(os.path.lexists, paths):
        target = place / path.relative_to(within or path.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return place


def _new_earlier(run: Path) -> Path:
    numbers = (int(path.name) for path in (run / EARLIER).glob("*") if path.name.isdecimal())
    return run / EARLIER / str(max(numbers, default=0) + 1)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder never passes for a whole one."""
    _remove(folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}")))


def _remove(folder: Path) -> None:
    if folder.is_symlink():  # the user has moved it elsewhere, and keeps it there
        folder.unlink()
    else:
        shutil.rmtree(folder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
