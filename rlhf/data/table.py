"""The table that holds one source's checked rows. RL's prompts and the offline methods' examples both build on it."""

import bisect
import errno
import hashlib
import json
import logging
import os
import random
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pydantic_core

from rlhf.chat.rendering import TemplateFailure
from rlhf.config.data import SourceConfig
from rlhf.data.layout import Layout
from rlhf.data.rows import BadRow, serialize_row
from rlhf.data.sources import TRAIN_SPLITS, OpenSource
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.text import printable

log = logging.getLogger(__name__)

# At start-up only a random sample of rows meets the chat template, so the cost hardly grows with a source's size.
TEMPLATE_TRIAL_ROWS = 200
LENGTH_TRIAL_ROWS = 2000  # a source is refused if none of this many is short enough
_MAX_FAILURE_RATE = 0.1  # above it the template is at fault, and not a few rows
_MAX_WARNINGS = 10


class RowTable:
    """All rows of one source, read and checked once by a layout, with random access and a fingerprint.

    The rows are kept in an unnamed temporary file, so each costs 24 bytes of memory, and later edits of the source do
    not reach the run. `salt` is any other text that the fingerprint must cover.
    """

    def __init__(self, source: SourceConfig, opened: OpenSource, layout: Layout, salt: str = "") -> None:
        self.source, self.split = source, opened.split
        self.text_hashes = array("q")  # one for each row, to find it in another table of this process
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # not `close`, which would flush to a disk that may be full
        self._offsets = array("q", [0])
        self._numbers = array("q")  # each row's line or row number in its file
        self._labels: list[tuple[int, str]] = []  # each file's first row index, and its label for messages
        self._digest = hashlib.sha256(salt.encode())
        self._warnings = 0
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
        """The SHA-256 of the checked rows, by which a resumed run recognizes its data."""
        return self._digest.hexdigest()

    def row(self, index: int) -> Any:
        """Return a fresh copy of a row, in the form in which its layout stored it."""
        return json.loads(self._record(index))

    def origin(self, index: int) -> str:
        """Return where a row came from, for messages, such as "train.jsonl, line 7"."""
        _, label = self._labels[bisect.bisect_right(self._labels, index, key=lambda entry: entry[0]) - 1]
        return f"{label} {self._numbers[index]}"

    def rows_containing(self, texts: Sequence[str]) -> list[int]:
        """Return the indices of the rows in which any of `texts` occurs."""
        if not texts:
            return []
        pattern = re.compile(b"|".join(re.escape(pydantic_core.to_json(text)[1:-1]) for text in texts))
        return [index for index in range(len(self)) if pattern.search(self._record(index))]

    def random_rows(self, count: int) -> list[int]:
        """Return up to `count` distinct random row indices, the same in every run."""
        return random.Random(0).sample(range(len(self)), min(len(self), count))

    def warn_skipped(self, failure: TemplateFailure) -> None:
        """Log that a row is skipped because a template failed on it. Only the table's first few are logged."""
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            log.warning("Skipped, and counted in num_template_errors: %s", printable(str(failure)))

    def _read(self, opened: OpenSource, layout: Layout) -> None:
        for label, rows in opened.parts:
            self._labels.append((len(self), label))
            for number, raw in rows:
                try:
                    if checked := layout.check(raw):
                        self._append(*checked, number)
                        layout.unused.row_index += 1
                except BadRow as error:
                    raise InputError(f"{label} {number}: {error}") from None
                if len(self._numbers) == self.source.limit:
                    return

    def _append(self, row: Any, texts: list[str], number: int) -> None:
        record = serialize_row(row)
        self._digest.update(record)
        self._offsets.append(self._offsets[-1] + self._file.write(record))
        self._numbers.append(number)
        self.text_hashes.append(hash(" ".join(texts).strip().lower()))

    def _record(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        return os.pread(self._file.fileno(), end - start, start)


@contextmanager
def errors_from(origin: str) -> Iterator[None]:
    """Put a row's `origin` before the message of any input error raised while the row is rendered or tokenized.

    A BadRow becomes a TemplateFailure, for which a run skips the row.
    """
    try:
        yield
    except (BadRow, TemplateFailure) as error:
        raise TemplateFailure(f"{origin}: {error}") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def require_few_template_failures(failures: Mapping[int, str], tried: int) -> None:
    """Raise InputError if a template failed on over a tenth of the rows tried. `failures` has messages by row index."""
    if len(failures) > _MAX_FAILURE_RATE * tried:
        raise InputError(
            f"{failures[min(failures)]}\nA template fails on {len(failures)} of the {tried} rows that were tried."
        )


def check_held_out(training: Sequence[RowTable], held_out: Mapping[str, RowTable]) -> None:
    """Raise InputError if a held-out set fell back on a train split, and warn of rows that are also in `training`."""
    for name, table in held_out.items():
        if table.split in TRAIN_SPLITS and not table.source.split:
            path = table.source.path
            raise InputError(
                f"data.eval: {path} has only a train split, so it holds no held-out rows. Name other rows or, to score "
                f"these anyway, write {{path: {path}, split: train}}."
            )
        shared = np.zeros(len(table), bool)
        for trained in training:
            shared |= np.isin(table.text_hashes, trained.text_hashes)
        if count := int(shared.sum()):
            log.warning(
                "%d of the %d held-out rows of %s are also in data.train, such as %s. They are still scored.",
                count, len(table), printable(name), printable(table.origin(int(shared.argmax()))),
            )  # fmt: skip
