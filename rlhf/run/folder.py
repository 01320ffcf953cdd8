"""The run folder: who may write to it, and how its files stay whole."""

import fcntl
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

from rlhf.rollout.eval_samples import EVAL_SAMPLES, EVAL_SETTINGS, draft_in
from rlhf.runtime.errors import InputError, RunError

LOCK = ".lock"  # also marks the folder as a run's
PASS_RATES = "pass_rates.jsonl"
BESIDE_EVAL = (EVAL_SAMPLES, EVAL_SETTINGS)  # their rows of a step count once eval.jsonl has its own
LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl", *BESIDE_EVAL)
OF_RLHF_EVAL = (PASS_RATES, EVAL_SETTINGS, EVAL_SAMPLES)  # beside its eval.json
PARTIAL = ".partial"
EARLIER = "earlier"  # what would otherwise have been overwritten


class RunFolder:
    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser()
        self.config = self.path / "config.yaml"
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
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"output_dir={self.path} is in use by another run. Choose another folder.") from None
            try:
                yield
            finally:
                with suppress(OSError):
                    draft_in(self.path).unlink()

    def append(self, log: str, rows: Iterable[bytes]) -> None:
        """Adds all the rows or none."""
        path = self.path / log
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
        exports = [path for folder in (self.model, self.best) for path in self.path.glob(f"{folder.name}*{PARTIAL}")]
        return [*self.checkpoints.glob(f"*{PARTIAL}"), *exports]

    def rewind(self, step: int) -> None:
        """Drops what was written after the checkpoint of `step`, which the run is about to do again."""
        for leftover in self.leftovers():
            shutil.rmtree(leftover)
        self._set_eval_aside()
        for log in (log for log in LOGS if (self.path / log).exists()):
            last = self._last_evaluation() if log in BESIDE_EVAL else step or None
            with (self.path / log).open("r+b") as file:
                file.truncate(0 if last is None else _end_of_step(file, last))

    def flush_logs(self) -> None:
        for path in (self.path / log for log in LOGS if (self.path / log).exists()):
            sync(path)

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


def _end_of_step(log: BinaryIO, step: int) -> int:
    """Where the whole rows up to `step` end. A log is in order of step, and may be too large to read."""

    def line_from(offset: int) -> int:
        log.seek(max(offset - 1, 0))
        return offset and offset - 1 + len(log.readline())

    def is_past(offset: int) -> bool:
        line_from(offset)
        for line in log:
            if line.endswith(b"\n") and (logged := re.search(rb'"step": ?(\d+)', line)):
                return int(logged[1]) > step
        return True

    return line_from(bisect_left(range(log.seek(0, os.SEEK_END)), True, key=is_past))


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """The checkpoints in a folder by their steps, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in checkpoints.glob("step-*"))
    return {step: checkpoints / f"step-{step:06}" for step in sorted(map(int, filter(str.isdecimal, numbers)))}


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
    """Renames the finished `partial(folder)` to `folder`, once all of it is on the disk."""
    for path in (*partial(folder).rglob("*"), partial(folder)):
        sync(path)
    if folder.exists():
        discard(folder)
    partial(folder).rename(folder)
    sync(folder.parent)


def set_aside(run: Path, paths: Iterable[Path]) -> Path:
    """Move those of `paths` that exist into a new folder `earlier/N` of the run folder, and return that folder."""
    place = _new_earlier(run)
    for path in filter(os.path.lexists, paths):
        place.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place / path.name)
    return place


def _new_earlier(run: Path) -> Path:
    numbers = (int(path.name) for path in (run / EARLIER).glob("*") if path.name.isdecimal())
    return run / EARLIER / str(max(numbers, default=0) + 1)


def discard(folder: Path) -> None:
    """Renames it first, so that a half-deleted folder never passes for a whole one."""
    shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}")))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
