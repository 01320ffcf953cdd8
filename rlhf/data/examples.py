"""The rows of SFT, reward models and DPO: read at start-up, and tokenized when they are drawn."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence

from rlhf.config.data import SourceConfig
from rlhf.config.offline import OfflineRecipe
from rlhf.data.chat import TemplateFailure
from rlhf.data.conversations import without_nulls
from rlhf.data.documents import Document, DocumentLayout
from rlhf.data.encoding import Encoder, Overlong
from rlhf.data.formats import Rows
from rlhf.data.logged import from_log, is_logged
from rlhf.data.sources import read_source
from rlhf.data.store import RowStore, as_record
from rlhf.data.trial import MOST_FAILURES, ROWS_RENDERED, ROWS_TRIED, random_rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.samples import Example

log = logging.getLogger(__name__)

OVERLONG, FAILED = "num_overlong_rows", "num_template_errors"  # why a row is dropped, as the metrics call it
_FAILURES_SHOWN = 10


class ExampleTable(RowStore):
    def __init__(self, source: SourceConfig, splits: Sequence[str], recipe: OfflineRecipe, encoder: Encoder) -> None:
        pairs, chat = recipe.algorithm.spec.reads_pairs, encoder.chat
        layout = DocumentLayout(source, recipe.data, recipe.algorithm, bool(chat.tokenizer.chat_template))
        opened = read_source(source, splits, layout.header_columns)
        self._former_digest = hashlib.sha256(chat.given_template.encode())
        self.is_log = False

        def parts() -> Iterator[tuple[str, Rows]]:
            for place, rest in opened.parts:
                first = list(itertools.islice(rest, 1))
                rows: Rows = itertools.chain(first, rest)
                if first and is_logged(first[0][1]):
                    self.is_log, rows = True, from_log(rows, place, pairs, recipe.data.min_reward)
                yield place, rows

        super().__init__(source, opened._replace(parts=parts()), layout, chat.given_template)
        self._encoder, self._failures = encoder, 0
        self._dropped: dict[int, str] = {}  # so that no epoch pays for such a row again
        layout.unused.report(source.path, chat, self.origin, is_rl=False)
        self._try_rows()

    @property
    def former_fingerprint(self) -> str:
        """The fingerprint in checkpoints of releases that kept neither template arguments nor nulls of a row."""
        return self._former_digest.hexdigest()

    def _append(self, row: Document, number: int) -> bytes:
        record = super()._append(row, number)
        former = record
        if b":null" in record or "chat_template_kwargs" in row:
            former = as_record(without_nulls(row | {"chat_template_kwargs": None}))  # type: ignore[operator]
        self._former_digest.update(former)
        return record

    def draw(self, index: int) -> Example | str:
        """The row, or why it is dropped. It is not refused, since mending it would change the rows and bar a resume."""
        if index not in self._dropped:
            try:
                return self._example(index)
            except Overlong:
                self._dropped[index] = OVERLONG
            except TemplateFailure as failure:
                self._dropped[index] = FAILED
                self._failures += 1
                if self._failures <= _FAILURES_SHOWN:
                    log.warning("Skipped, and counted in %s: %s", FAILED, printable(str(failure)))
        return self._dropped[index]

    def _example(self, index: int) -> Example:
        document = self.row(index)
        with self.naming(index):
            sides = self._encoder.encode(document)
        return Example(self.origin(index), (self.fingerprint, index), sides, document.get("margin", 0.0))

    def _try_rows(self) -> None:
        """At a cost that hardly grows with the source's size."""
        usable, failures, tried = 0, dict[int, str](), 0
        for index in random_rows(self, ROWS_TRIED):
            if tried >= ROWS_RENDERED and (usable or failures):
                break
            tried += 1
            try:
                usable += bool(self._example(index))
            except Overlong:
                self._dropped[index] = OVERLONG
            except TemplateFailure as failure:
                failures[index] = str(failure)
        if len(failures) > MOST_FAILURES * tried:
            raise InputError(f"{failures[min(failures)]}\nThat is so of {len(failures)} of the {tried} rows tried.")
        if not usable:
            which = "every row" if tried == len(self) else f"each of {tried} random rows"
            raise InputError(
                f"{self.source.path}: {which} is over the limit of {self._encoder.limit} tokens, and rows are never "
                "cut. Raise data.max_tokens, if the model's context allows."
            )
        for index in self.rows_holding(self._encoder.chat.tokens_without_embedding()[0]):
            self.draw(index)  # raises now what it would raise in mid-run
