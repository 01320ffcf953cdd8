"""Text for the console: escaping of control characters, and warnings that appear only once."""

import logging
import re
import threading
from collections.abc import Hashable

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters other than tab and newline, so that untrusted text cannot act on a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class WarnOnce:
    """A callable that logs only the first warning of each kind, from any thread.

    Each component holds its own, so that a later run in the same process warns again.
    """

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._seen: set[Hashable] = set()

    def __call__(self, message: str, *arguments: object, key: Hashable = None) -> None:
        """Log `message % arguments`, unless this `message` was already logged with this `key`."""
        with self._lock:
            if (message, key) in self._seen:
                return
            self._seen.add((message, key))
        self._log.warning(message, *arguments, stacklevel=2)
