"""The rows of SFT, reward models and DPO: read at start-up, and tokenized when they are drawn."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from rlhf.chat.rendering import TemplateFailure
from rlhf.config.data import SourceConfig
from rlhf.config.offline import OfflineRecipe
from rlhf.data.documents import DocumentLayout
from rlhf.data.encoding import Encoder, Overlong
from rlhf.data.formats import Rows
from rlhf.data.former import FormerLayout
from rlhf.data.logged import from_log, is_logged
from rlhf.data.sources import EVAL_SPLITS, Opened, read_source
from rlhf.data.store import RowStore
from rlhf.data.trial import MOST_FAILURES, ROWS_RENDERED, ROWS_TRIED, random_rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.types import Example

log = logging.getLogger(__name__)

OVERLONG, FAILED = "num_overlong_rows", "num_template_errors"  # why a row is dropped, as the metrics call it
_FAILURES_SHOWN = 10


class ExampleTable(RowStore):
    def __init__(self, source: SourceConfig, splits: Sequence[str], recipe: OfflineRecipe, encoder: Encoder) -> None:
        self._splits, self._recipe, self._encoder, chat = splits, recipe, encoder, encoder.chat
        layout = DocumentLayout(source, recipe.data, recipe.algorithm, bool(chat.tokenizer.chat_template))
        layout.is_held_out = splits == EVAL_SPLITS
        self.is_log = False
        super().__init__(source, self._open(source, layout), layout, chat.given_template)
        self._failures = 0
        self._dropped: dict[int, str] = {}  # so that no epoch pays for such a row again
        layout.unused.report(source.path, chat, self.origin, is_rl=False)
        self._try_rows()

    def former_fingerprint(self) -> str | None:
        """Read the source again, for the fingerprint that it has in a checkpoint of formats 1 to 3."""
        source, recipe, chat = self.source, self._recipe, self._encoder.chat
        layout = FormerLayout(source, recipe.data, recipe.algorithm, bool(chat.tokenizer.chat_template))
        try:
            return RowStore(source, self._open(source, layout), layout, chat.given_template).fingerprint
        except InputError:  # so no such run has trained on it
            return None

    def _open(self, source: SourceConfig, layout: DocumentLayout) -> Opened:
        recipe, opened = self._recipe, read_source(source, self._splits, layout.header_columns)

        def parts() -> Iterator[tuple[str, Rows]]:
            for place, rest in opened.parts:
                first = list(itertools.islice(rest, 1))
                rows: Rows = itertools.chain(first, rest)
                if first and is_logged(first[0][1]):
                    self.is_log = True
                    rows = from_log(rows, place, recipe.algorithm.spec.reads_pairs, recipe.data.min_reward)
                yield place, rows

        return opened._replace(parts=parts())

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
