"""Writes to a run folder that survive a kill or a full disk, and never destroy a file of the user's.

A file or folder is written under a temporary name, flushed to the disk and then renamed. The run records the checksums
of the weights and recipes that it writes. Anything else that is in the way moves to `earlier/N`.
"""

import filecmp
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from rlhf.runtime.errors import RunError, first_line
from rlhf.runtime.fingerprints import file_checksum

log = logging.getLogger(__name__)

PARTIAL = ".partial"  # the suffix of what is being written or deleted
EARLIER = "earlier"  # the folder for what would otherwise be overwritten
OWN_CHECKSUMS = ".written"  # of the weights and recipes that the run wrote, and so may overwrite
# The files of an export that hold or describe its weights, and so change from one step to the next.
WEIGHT_FILE = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|best\.json|README\.md")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Flush a folder and everything in it to the disk."""
    for path in (*folder.rglob("*"), folder):
        sync(path)


def write_whole(path: Path, content: str | Iterable[bytes]) -> None:
    """Replace a file atomically with `content`, which is text, or lines without their line breaks."""
    draft = path.with_name(f".{path.name}{PARTIAL}")
    chunks = [content.encode()] if isinstance(content, str) else (line + b"\n" for line in content)
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
        sync(draft)
        draft.replace(path)
    except OSError as error:
        raise write_error(path, error) from None


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Append all of `lines` to a file, each with a line break. On any error, cut the file back to its old size."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.writelines(line + b"\n" for line in lines)
    except Exception as error:
        with suppress(OSError):
            os.truncate(path, size)
        if isinstance(error, OSError):
            raise write_error(path, error) from None
        raise


def write_error(path: Path, error: Exception, advice: str = "") -> RunError:
    """Return the RunError that tells the user why `path` could not be written."""
    cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
    return RunError(f"{path} could not be written: {cause}. {advice}".strip())


@contextmanager
def drafting(folder: Path, advice: str = "") -> Iterator[Path]:
    """Yield the path `FOLDER.partial` to write into. It becomes `folder` only if the caller calls `publish(folder)`.

    On any error the draft is deleted. A failed write is raised as RunError, with `advice` at the end of its message.
    """
    try:
        yield _draft_of(folder)
    except Exception as error:
        shutil.rmtree(_draft_of(folder), ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise write_error(folder, error, advice) from None
        raise


def publish(folder: Path) -> None:
    """Flush `FOLDER.partial`, the draft that `drafting` yielded, to the disk, and rename it to `folder`.

    If `folder` exists it is replaced, but the files that the user has put into it are kept.
    """
    draft = _draft_of(folder)
    sync_tree(draft)
    finish_replacing(folder)
    if os.path.lexists(folder):
        folder.rename(_replaced_copy_of(folder))
    draft.rename(folder)
    finish_replacing(folder)
    sync(folder.parent)


def finish_replacing(folder: Path) -> None:
    """Move the user's files out of the old copy of `folder` that `publish` renamed, and delete that copy.

    It is safe to call again after a kill. If the new `folder` never arrived, the old copy is restored.
    """
    old = _replaced_copy_of(folder)
    if not os.path.lexists(old):
        return
    if not folder.exists():
        old.rename(folder)
    elif old.is_symlink():
        old.unlink()
    else:
        if conflicts := _move_user_files(old, folder, run=folder.parent):
            place = next_earlier_folder(folder.parent) / folder.name
            for path in conflicts:
                _move(path, place / path.relative_to(old))
            names = ", ".join(str(path.relative_to(old)) for path in conflicts)
            log.warning("%s was written anew. Its %s differed, and can be found in %s.", folder, names, place)
        shutil.rmtree(old)


def _move_user_files(old: Path, new: Path, run: Path) -> list[Path]:
    """Move the files that only `old` has into `new`, except weights. Return the user's files that clash with `new`."""
    conflicts = []
    for path in sorted(old.iterdir()):
        target, is_weights = new / path.name, WEIGHT_FILE.fullmatch(path.name)
        if is_weights and is_own_file(run, path):
            continue
        if not is_weights and not os.path.lexists(target):
            path.rename(target)
        elif path.is_dir() and not path.is_symlink() and target.is_dir():
            conflicts += _move_user_files(path, target, run)
        elif not (path.is_file() and target.is_file() and filecmp.cmp(path, target, shallow=False)):
            conflicts.append(path)
    return conflicts


def _draft_of(folder: Path) -> Path:
    return folder.with_name(folder.name + PARTIAL)


def _replaced_copy_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def mark_for_deletion(folder: Path) -> Path:
    """Rename a folder, so that it is not taken for a complete one while it is being deleted. Return its new path."""
    return folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}"))


def remove_folder(folder: Path) -> None:
    """Delete a folder. If it is a link, the user keeps the content elsewhere, so delete only the link."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def record_own_checksums(run: Path, checksums: set[str]) -> None:
    """Append these checksums to `.written` in the folder `run`, which marks such files as the run's to overwrite."""
    append_lines(run / OWN_CHECKSUMS, map(str.encode, sorted(checksums - _own_checksums(run))))


def is_own_file(run: Path, file: Path) -> bool:
    """Return whether the run in the folder `run` wrote `file`, and nobody has changed it since."""
    return file.is_file() and file_checksum(file) in _own_checksums(run)


def _own_checksums(run: Path) -> set[str]:
    path = run / OWN_CHECKSUMS
    return set(path.read_text().split()) if path.exists() else set()


def set_aside(run: Path, paths: Iterable[Path], within: Path | None = None) -> Path:
    """Move those of `paths` that exist into a new folder `earlier/N` of the run folder, and return that folder.

    Each lands there at its path relative to `within`, or by default under its name. If none exists, the folder is not
    created.
    """
    place = next_earlier_folder(run)
    for path in filter(os.path.lexists, paths):
        _move(path, place / path.relative_to(within or path.parent))
    return place


def next_earlier_folder(run: Path) -> Path:
    """Return the path of the run folder's next unused `earlier/N`, without creating it."""
    numbers = (int(path.name) for path in (run / EARLIER).glob("*") if path.name.isdecimal())
    return run / EARLIER / str(max(numbers, default=0) + 1)


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, target)
