"""Keeps a user's changes to process-wide settings, such as the working directory, away from the trainer."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

_set_at_import: WeakKeyDictionary[ModuleType, dict[str, Any]] = WeakKeyDictionary()


class OwnSettings:
    """The settings that one user's function has changed, starting with those that its module set at import."""

    def __init__(self, module: str | None = None) -> None:
        loaded = sys.modules.get(module or "")
        self.changes = dict(_set_at_import.get(loaded, {})) if loaded else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply them inside the block, note further changes, and then put the trainer's back."""
        accessors = _accessors()
        trainers = {name: read() for name, (read, _) in accessors.items()}
        had_alarm = any(signal.getitimer(signal.ITIMER_REAL))
        try:
            for name, value in self.changes.items():
                accessors[name][1](value)
            yield
        finally:
            if not had_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)  # an alarm that was left running would go off in the trainer
            if "grad" not in trainers and (torch := sys.modules.get("torch")):  # the block was the first to import it
                accessors = _accessors()
                trainers |= {"grad": True, "dtype": torch.float32, "device": torch.device("cpu")}
                trainers["threads"] = torch.get_num_threads()
            self.changes = {name: value for name, (read, _) in accessors.items() if (value := read()) != trainers[name]}
            for name in self.changes:
                accessors[name][1](trainers[name])


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Undo what the import of a user's module sets, and keep it for the calls of that module's functions."""
    settings = OwnSettings()
    with settings.applied():
        yield
    _set_at_import.setdefault(sys.modules[module], settings.changes)


def _accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Return the getter and the setter of each setting."""
    accessors: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {"folder": (_folder, _enter)}
    if torch := sys.modules.get("torch"):  # a command that does without torch must not wait for its import

        def set_device(device: Any) -> None:
            torch.set_default_device(None if device.type == "cpu" else device)  # any other value slows every call

        accessors |= {
            "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
            "dtype": (torch.get_default_dtype, torch.set_default_dtype),
            "device": (torch.get_default_device, set_device),
            "threads": (torch.get_num_threads, torch.set_num_threads),
        }
    return accessors


def _folder() -> str:
    """Return the working directory, or "" if it was deleted, as a function's temporary folder is."""
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        return ""


def _enter(folder: str) -> None:
    if folder and Path(folder).is_dir():
        os.chdir(folder)
