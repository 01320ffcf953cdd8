"""One source's rows, checked from end to end, with any of them at hand."""

import bisect
import errno
import hashlib
import json
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import pydantic_core

from rlhf.chat.rendering import TemplateFailure
from rlhf.config.data import SourceConfig
from rlhf.data.formats import MAX_ROW_BYTES, ROW_TOO_LARGE
from rlhf.data.messages import BadRow
from rlhf.data.sources import Opened
from rlhf.data.unused import Unused
from rlhf.runtime.errors import InputError, RunError


class RowLayout(Protocol):
    unused: Unused

    def checked(self, row: Any) -> Any:
        """Return what is kept of a row, or None if it is blank. Raises BadRow."""

    def identity(self, row: Any) -> list[str]:
        """Return the texts by which a checked row is recognized in another source."""


class RowStore:
    """Rows wait in a nameless temporary file: they cost 24 bytes of memory each, and no later edit reaches the run."""

    def __init__(self, source: SourceConfig, opened: Opened, layout: RowLayout, salt: str = "") -> None:
        """`salt` is whatever else the fingerprint must cover."""
        self.source, self.split = source, opened.split
        self.keys = array("q")  # a hash of each row's identity, valid in this process
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # not `close`, which would flush to a disk that may be full
        self._offsets, self._numbers = array("q", [0]), array("q")
        self._parts: list[tuple[int, str]] = []
        self._digest = hashlib.sha256(salt.encode())
        try:
            self._read(opened, layout)
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{source.path} cannot be read: {error}") from None
            raise RunError(f"{tempfile.gettempdir()} has no room for a copy of {source.path}. Set TMPDIR.") from None
        if not self:
            raise InputError(f"{source.path} has no rows")

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def origin(self, index: int) -> str:
        _, place = self._parts[bisect.bisect_right(self._parts, index, key=lambda part: part[0]) - 1]
        return f"{place} {self._numbers[index]}"

    def row(self, index: int) -> Any:
        return json.loads(self._record(index))

    def rows_holding(self, texts: Sequence[str]) -> list[int]:
        pattern = re.compile(b"|".join(re.escape(pydantic_core.to_json(text)[1:-1]) for text in texts))
        return [index for index in range(len(self)) if pattern.search(self._record(index))] if texts else []

    def _record(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        return os.pread(self._file.fileno(), end - start, start)

    @contextmanager
    def naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except (BadRow, TemplateFailure) as error:  # of a checked row, only the template can still be refused
            raise TemplateFailure(f"{self.origin(index)}: {error}") from None
        except InputError as error:
            raise InputError(f"{self.origin(index)}: {error}") from None

    def _read(self, opened: Opened, layout: RowLayout) -> None:
        for place, rows in opened.parts:
            self._parts.append((len(self), place))
            for number, raw in rows:
                try:
                    if row := layout.checked(raw):
                        self._append(row, number)
                        self.keys.append(hash(" ".join(layout.identity(row)).strip().lower()))
                        layout.unused.row += 1
                except BadRow as error:
                    raise InputError(f"{place} {number}: {error}") from None
                if len(self._numbers) == self.source.limit:
                    return

    def _append(self, row: Any, number: int) -> None:
        record = serialize_row(row)
        self._digest.update(record)
        self._offsets.append(self._offsets[-1] + self._file.write(record))
        self._numbers.append(number)


def serialize_row(row: Any) -> bytes:
    """Return a checked row as JSON. These bytes are what a source's fingerprint hashes."""
    try:
        record = pydantic_core.to_json(row, inf_nan_mode="null", bytes_mode="base64", fallback=str)
    except pydantic_core.PydanticSerializationError as error:
        raise BadRow(str(error)) from None
    if len(record) > MAX_ROW_BYTES:
        raise BadRow(ROW_TOO_LARGE)
    return record
