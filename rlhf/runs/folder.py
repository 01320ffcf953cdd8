"""The run folder: where its files lie, its lock, and rewinding it to a checkpoint."""

import fcntl
import logging
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.config.recipe import AnyRecipe
from rlhf.config.stored import CONFIG, VARIABLES, recipe_files
from rlhf.runs import logs
from rlhf.runs.writing import (
    OWN_CHECKSUMS,
    PARTIAL,
    WEIGHT_FILE,
    append_lines,
    finish_replacing,
    is_own_file,
    next_earlier_folder,
    record_own_checksums,
    remove_folder,
    set_aside,
    sync,
    write_whole,
)
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import checksum, file_checksum
from rlhf.runtime.processes import close_in_forks

log = logging.getLogger(__name__)

LOCK = ".lock"  # also marks the folder as a run's
_LAST_SAVED = ".last-saved"  # the newest checkpoint's step, which shows when the user has moved that checkpoint away
_BEST = r"best(-\d+)?"
_EXPORT = rf"model|{_BEST}"
_READER_THREADS = 8


class RunFolder:
    """The `output_dir` of a training run or of `rlhf eval`. Constructing it touches nothing on the disk."""

    def __init__(self, output_dir: str | Path) -> None:
        self.path = Path(output_dir).expanduser().absolute()  # a tool may change the working directory
        self.config = self.path / CONFIG
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.base = self.path / "base"  # the checkpoints that the run starts from, exported as model folders
        self._eval_subfolder = self.path / "rlhf-eval"

    def best_folders(self) -> list[Path]:
        """List `best/`, `best-2/` and so on, oldest first. A run starts another when its evaluation changes."""
        return sorted(self._matching(_BEST), key=lambda path: int(path.name.partition("-")[2] or 1))

    def numbered_best(self, number: int) -> Path:
        """Return the path of `best/` for 1, `best-2/` for 2, and so on."""
        return self.best if number == 1 else self.path / f"best-{number}"

    def place_for_eval(self) -> Path:
        """Return the folder for the files of `rlhf eval`: this one, or `rlhf-eval/` if it holds a training run."""
        is_trained = any(path.exists() for path in (self.config, self.checkpoints, self.path / logs.EVALUATIONS))
        return self._eval_subfolder if is_trained else self.path

    def leftovers(self) -> list[Path]:
        """List the checkpoints and exports that a killed run left half written or half deleted."""
        return [*self.checkpoints.glob(f"step-*{PARTIAL}"), *self._matching(rf"({_EXPORT})(\.old)?\{PARTIAL}")]

    def is_marked(self) -> bool:
        """Return whether the folder has a `.lock` file, which any run or evaluation that has used it leaves behind."""
        return (self.path / LOCK).exists()

    def has_logged_steps(self) -> bool:
        """Return whether `metrics.jsonl` exists and is not empty."""
        metrics = self.path / logs.METRICS
        return metrics.exists() and metrics.stat().st_size > 0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and hold its lock. Raise InputError if it is in use, or holds files that are not a run's.

        The system releases the lock if the process dies.
        """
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
                    logs.responses_draft(self.path).unlink()

    def append(self, name: str, rows: Iterable[bytes]) -> None:
        """Append encoded rows to the log called `name`: all of them, or none if there is an error."""
        append_lines(self.path / name, rows)

    def flush_logs(self) -> None:
        """Flush every training log to the disk."""
        for path in self._existing_logs():
            sync(path)

    def write_recipe(self, recipe: AnyRecipe) -> None:
        """Write the recipe to `config.yaml`. One that the user wrote or edited is first copied to `earlier/N`."""
        files = recipe_files(recipe)
        record_own_checksums(self.path, {checksum(files[CONFIG].encode())})
        if self.config.exists() and not is_own_file(self.path, self.config):
            earlier = next_earlier_folder(self.path)
            earlier.mkdir(parents=True)
            copy = shutil.copy(self.config, earlier)
            log.warning("%s is written anew. Yours is now %s.", self.config, copy)
        (self.path / VARIABLES).unlink(missing_ok=True)
        for name, text in files.items():
            write_whole(self.path / name, text)

    def note_written(self, *paths: Path) -> None:
        """Record these files, and the weights in these folders, as the run's own, so that it may overwrite them."""
        weights = (file for path in paths for file in path.rglob("*") if WEIGHT_FILE.fullmatch(file.name))
        files = [file for file in (*paths, *weights) if file.is_file()]
        with ThreadPoolExecutor(1) as flusher, ThreadPoolExecutor(_READER_THREADS) as readers:
            flushes = flusher.map(sync, files)  # an export is flushed next anyway, so the disk may as well start now
            record_own_checksums(self.path, set(readers.map(file_checksum, files)))
            list(flushes)

    def note_saved(self, step: int) -> None:
        """Record `step` as that of the newest checkpoint."""
        write_whole(self.path / _LAST_SAVED, str(step))

    def rewind(self, step: int) -> Path | None:
        """Remove what was written after the checkpoint of `step`, from which the run continues. Step 0 is a new start.

        Rows that a kill left after the newest checkpoint are deleted. Those of steps whose checkpoints the user has
        moved away, or of an earlier run, are kept in `earlier/N`. Returns that folder if anything went there.
        """
        for leftover in self.leftovers():
            remove_folder(leftover)
        if step and not (self.path / OWN_CHECKSUMS).exists():  # older releases recorded no checksums
            self.note_written(self.config, *self._matching(_EXPORT))
        for old in self._matching(rf"\.({_EXPORT})\.replaced"):
            finish_replacing(old.with_name(old.stem.removeprefix(".")))
        self._move_eval_to_subfolder()

        earlier = None
        if not step and (self.has_logged_steps() or self.best.exists() or self._has_foreign_logs()):
            # metrics.jsonl moves after the other logs, so that a start after a kill still sets the rest aside.
            files = (self.path / name for name in (*reversed(logs.TRAINING_LOGS), VARIABLES, CONFIG))
            earlier = set_aside(self.path, [*self._matching(_EXPORT), *files])
        elif step and step < self._last_saved_step():
            earlier = next_earlier_folder(self.path)
        for path in self._existing_logs():
            if path.name in logs.EVAL_DETAILS:
                _truncate_log(path, logs.last_logged_step(self.path / logs.EVALUATIONS), earlier)
            else:
                _truncate_log(path, step or None, earlier)
        if earlier:
            self.note_saved(step)
        return earlier if earlier and earlier.exists() else None

    def _matching(self, pattern: str) -> list[Path]:
        return [path for path in self.path.glob("*") if re.fullmatch(pattern, path.name)]

    def _existing_logs(self) -> list[Path]:
        return [self.path / name for name in logs.TRAINING_LOGS if (self.path / name).exists()]

    def _has_foreign_logs(self) -> bool:
        """Return whether a file of the user's has a log's name. A run writes its recipe before any log."""
        return not is_own_file(self.path, self.config) and bool(self._existing_logs())

    def _last_saved_step(self) -> float:
        """Return the step of the newest checkpoint ever saved, or infinity if an older release did not record it."""
        with suppress(OSError, ValueError):
            return int((self.path / _LAST_SAVED).read_text())
        return math.inf

    def _move_eval_to_subfolder(self) -> None:
        """Move the files of an earlier `rlhf eval` into `rlhf-eval/`, out of the way of a training run."""
        figures = self.path / logs.EVAL_FIGURES
        if not (figures.exists() and (self.path / logs.EVAL_SAMPLES).exists()):
            return
        if (self.path / logs.EVALUATIONS).exists() or (self._eval_subfolder / logs.EVAL_SAMPLES).exists():
            return
        self._eval_subfolder.mkdir(exist_ok=True)
        shutil.copy(figures, self._eval_subfolder)
        for name in logs.EVAL_COMMAND_LOGS:  # the responses move last, so that this is repeated after a kill
            if (self.path / name).exists():
                (self.path / name).replace(self._eval_subfolder / name)

    def _refuse_foreign_files(self) -> None:
        names = sorted(path.name for path in self.path.iterdir() if not path.name.startswith("."))
        is_copied_run = self.config.exists() and any(self.checkpoints.glob("step-*/state.json"))
        if names and not self.is_marked() and not is_copied_run:
            raise InputError(
                f"output_dir={self.path} holds files that are not a run's ({', '.join(names[:3])}). "
                "Choose a new or empty folder."
            )


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Return the checkpoints in the folder `checkpoints`, by step, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in checkpoints.glob("step-*"))
    steps = sorted(int(number) for number in numbers if number.isdecimal() and number == f"{int(number):06}")
    return {step: checkpoints / f"step-{step:06}" for step in steps}


def _truncate_log(path: Path, last_step: int | None, copy_to: Path | None) -> None:
    """Cut the rows after `last_step` from a log, or all rows if it is None. Save them in `copy_to`, if given."""
    with path.open("r+b") as file:
        end = file.seek(0 if last_step is None else logs.end_of_step(file, last_step))
        if copy_to and file.peek(1):
            copy_to.mkdir(parents=True, exist_ok=True)
            with (copy_to / path.name).open("wb") as copy:
                shutil.copyfileobj(file, copy)
        file.truncate(end)
