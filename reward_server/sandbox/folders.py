"""A program's working folder: what it holds, and its removal."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

MAX_FILES = 256
MAX_FILE_BYTES = 16 * 2**20
MAX_FOLDER_BYTES = 64 * 2**20


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=root) as folder:
        try:
            yield Path(folder)
        finally:
            _flatten(Path(folder))


def is_overfull(folder: Path, pid: int) -> bool:
    """Counts the files in a program's folder, and those that it has deleted but holds open or mapped."""
    files, folders = set[Path](), [folder]
    while folders and len(files) <= MAX_FILES:
        try:
            inside = [*folders.pop().iterdir()]
            folders += filter(Path.is_dir, inside)
        except (FileNotFoundError, NotADirectoryError):  # it has just been moved
            continue
        except OSError:  # made unreadable, or too deep, so it could hide anything
            return True
        files.update(inside)
    sizes = _deleted_files(folder, pid)
    for file in files:
        with contextlib.suppress(OSError):
            found = file.stat()
            sizes[found.st_ino] = found.st_size
    return len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_FOLDER_BYTES


def _deleted_files(folder: Path, pid: int) -> dict[int, int]:
    """Returns the sizes, by inode, of the deleted files that a process keeps on the disk."""
    sizes, disk = {}, folder.stat().st_dev
    with contextlib.suppress(OSError, ValueError):  # it has just ended
        *_, thread = Path(f"/proc/{pid}/task").iterdir()  # the main thread shows nothing if it has exited first
        mapped = _deleted_and_mapped(folder, thread)
        for descriptor in (thread / "fd").iterdir():
            with contextlib.suppress(OSError):
                found = descriptor.stat()
                if found.st_nlink == 0 and found.st_dev == disk:
                    sizes[found.st_ino] = found.st_size
        # Only root can learn the size of a file that is mapped but not open, so it counts as the largest allowed.
        # The maps are read again, as Python's `mmap` keeps its file open and may have just been closed.
        if hidden := mapped - sizes.keys():
            sizes |= dict.fromkeys(hidden & _deleted_and_mapped(folder, thread), MAX_FILE_BYTES)
    return sizes


def _deleted_and_mapped(folder: Path, thread: Path) -> set[int]:
    maps, prefix = (thread / "maps").read_bytes().split(b"\n"), os.fsencode(folder)
    return {int(line.split()[4]) for line in maps if line.endswith(b" (deleted)") and prefix in line}


def _flatten(root: Path) -> None:
    """Moves every folder to the top, as `shutil` cannot delete a tree that is deeper than Python's stack."""
    folders = [root]
    while folders:
        for entry in [*filter(Path.is_dir, folders.pop().iterdir())]:
            entry.chmod(0o700)
            folders.append(entry.rename(root / os.urandom(8).hex()))
