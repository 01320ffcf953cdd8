"""The prompts that are trained on."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rlhf.chat.rendering import TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data.informative import Picker
from rlhf.data.order import Order
from rlhf.data.overlap import check_held_out
from rlhf.data.record import PromptRecord
from rlhf.data.sources import TRAIN_SPLITS
from rlhf.data.table import Table
from rlhf.data.trial import require_a_usable_row, require_embedded_tokens, require_working_templates
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.types import Prompt

log = logging.getLogger(__name__)

_UNTRIED, _USABLE, _OVERLONG, _FAILED = range(4)
_FAILURES_SHOWN = 10


class Draw(NamedTuple):
    prompt: Prompt
    source: int
    row: int
    epoch: float  # of its source
    cursor: int | None  # of its source afterwards, if it was picked


class PromptStream:
    """`data.train` for ever. `position` counts the rows drawn, and alone decides which comes next.

    A `picker` puts a row of its choice, from the same source, in the place of each usable one. So the mix, the epochs
    and the counts of dropped rows are the same with it as without.
    """

    def __init__(
        self,
        config: DataConfig,
        chat_format: ChatFormat,
        seed: int,
        max_prompt_tokens: int | None,
        require_reference: bool,
    ) -> None:
        if not config.train:
            raise InputError("data.train is missing. Name a file of prompts.")
        self.position = 0
        self.dropped = 0  # as overlong
        self.failed = 0  # in a template
        self.picker: Picker | None = None
        self._chat_format, self._config, self._seed = chat_format, config, seed
        self._failures_shown = 0
        self._latest: dict[tuple[int, int], Prompt] = {}  # the row last tried, so that it is tokenized only once
        self._limit = _limit(config, max_prompt_tokens)
        self._tables = [Table(source, config, TRAIN_SPLITS, require_reference) for source in config.train]
        for table in self._tables:
            require_working_templates(table, chat_format)
            require_a_usable_row(table, chat_format, self._limit)
            require_embedded_tokens(table, chat_format, self._limit)
            table.report_unused(chat_format)
        self._faults = [bytearray(len(table)) for table in self._tables]  # so that no epoch pays for a bad row again
        self._order = Order(self._tables, seed, config.shuffle, chat_format.given_template)
        self.fingerprint, self.sizes = self._order.fingerprint, self._order.sizes

    def check_held_out(self, held_out: Mapping[str, Table]) -> None:
        check_held_out(self._tables, held_out)

    def pick_by(self, record: PromptRecord, cursors: Sequence[int], decided: Sequence[int]) -> None:
        """From `position` on. With no `cursors`, each source goes on from where the plain order stands."""
        order = Order(self._tables, self._seed, self._config.shuffle)  # of its own, as it is in other epochs
        self.picker = Picker(order, record, self._seed, cursors or order.drawn_before(self.position), decided)

    def take(self, count: int) -> list[Prompt]:
        return [draw.prompt for draw in self.draw(count)]

    def draw(self, count: int) -> list[Draw]:
        """One round's prompts."""
        draws: list[Draw] = []
        places, picker = self._order.after(self.position), self.picker
        if picker:
            picker.begin_round()
        while len(draws) < count:
            source, row = next(places)
            self.position += 1
            if not self._is_usable(source, row):
                self.dropped += self._faults[source][row] == _OVERLONG
                self.failed += self._faults[source][row] == _FAILED
                continue
            epoch, cursor = self._order.epoch_of(source, self.position), None
            if picker:
                row = picker.pick(source, epoch, self._is_usable)
                cursor = picker.cursors[source]
            prompt = self._latest.pop((source, row), None) or self._prompt(source, row)
            draws.append(Draw(prompt, source, row, epoch, cursor))
        return draws

    def epoch(self) -> float:
        """Rows that are about to be dropped count as drawn, so that no step is spent on an epoch with none left."""
        places = enumerate(self._order.after(self.position), self.position)
        return next(position for position, place in places if self._is_usable(*place)) / sum(self.sizes)

    def rows(self) -> Iterator[Prompt]:
        """Each row that makes a prompt once, without tokens."""
        for table in self._tables:
            for index in range(len(table)):
                with contextlib.suppress(TemplateFailure):
                    yield table.prompt(index, None)

    def _prompt(self, source: int, index: int) -> Prompt:
        return self._tables[source].prompt(index, self._chat_format, self._limit)

    def _is_usable(self, source: int, index: int) -> bool:
        """A bad row is counted and not refused, since mending it would change the rows and bar a resume."""
        faults = self._faults[source]
        if faults[index] == _UNTRIED:
            try:
                prompt = self._prompt(source, index)
                faults[index] = _USABLE if len(prompt.tokens) <= self._limit else _OVERLONG
                self._latest = {(source, index): prompt}
            except TemplateFailure as failure:
                faults[index] = _FAILED
                if self._failures_shown < _FAILURES_SHOWN:
                    self._failures_shown += 1
                    log.warning("Skipped, and counted in num_template_errors: %s", printable(str(failure)))
        return faults[index] == _USABLE


def _limit(config: DataConfig, room: int | None) -> float:
    return min((limit for limit in (config.max_prompt_tokens, room) if limit is not None), default=math.inf)
