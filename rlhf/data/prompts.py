"""RL's tokenized prompts: the endless training stream, the held-out sets, and prompts from a Python list."""

import contextlib
import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlhf.chat.rendering import TemplateFailure, Tools
from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.order import InformativePicker, Order, PromptRecord
from rlhf.data.prompt_layout import PromptLayout
from rlhf.data.rows import BadRow, serialize_row
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS, open_source, to_json_types
from rlhf.data.table import (
    LENGTH_TRIAL_ROWS,
    TEMPLATE_TRIAL_ROWS,
    RowTable,
    check_held_out,
    errors_from,
    require_few_template_failures,
)
from rlhf.runtime.errors import InputError
from rlhf.types import Prompt

_LIMIT_HINT = "data.max_prompt_tokens or, if the model's context is the limit, lower {}."


class PromptFormat(NamedTuple):
    """How one source's prompts become tokens."""

    chat: ChatFormat  # with the source's system prompt, template arguments and tools
    token_budget: int | None = None  # what the model's context leaves for a prompt
    response_key: str = "rollout.max_new_tokens"  # the recipe key that takes the rest, for messages


FormatOf = Callable[[str], PromptFormat]  # by a source's recipe key


def prompt_limit(config: DataConfig, token_budget: int | None) -> float:
    """Return the most tokens that a prompt may have: the lower of `data.max_prompt_tokens` and `token_budget`."""
    return min((limit for limit in (config.max_prompt_tokens, token_budget) if limit is not None), default=math.inf)


class PromptTable(RowTable):
    """One source of RL prompts. Every row is checked as it opens, and is tokenized only when it is asked for."""

    def __init__(self, source: SourceConfig, config: DataConfig, splits: Sequence[str], require_reference: bool):
        self._layout = layout = PromptLayout(source, config, require_reference)
        opened = open_source(source, splits, layout.header_columns)
        super().__init__(source, opened, layout, salt=layout.template.text if layout.template else "")
        layout.unused.removed_answers = layout.trailing_answers.finished_count

    def prompt(self, index: int, chat_format: ChatFormat | None, limit: float = math.inf) -> Prompt:
        """Return a row as a prompt, which is tokenized if `chat_format` is given.

        It is not cut to `limit` tokens. One far over that may be tokenized only in part, but still exceeds it. Raises
        TemplateFailure if the prompt template or the chat template fails on the row.
        """
        origin = self.origin(index)
        with errors_from(origin):
            prompt = self._layout.prompt(self.row(index), origin)
            return _tokenized(prompt, chat_format, limit) if chat_format else prompt

    def prompts(self) -> Iterator[Prompt]:
        """Yield every row as a prompt without tokens, in the source's order."""
        return (self.prompt(index, None) for index in range(len(self)))

    def report_unused(self, chat_format: ChatFormat | None) -> None:
        """Log a warning that lists what the rows hold and the model does not see."""
        if self.source.is_generated:  # a generator's columns are not the user's choice
            return
        if chat_format and chat_format.tools and self._layout.has_tools:  # the recipe's tools replace the rows'
            self._layout.unused.columns["tools"] = None
        self._layout.unused.report(self.source.path, chat_format, self.origin, is_rl=True)

    def require_working_templates(self, chat_format: ChatFormat) -> None:
        """Render a random sample of rows, and raise InputError if the prompt or chat template fails on many."""
        if (first_chat := self._layout.first_chat_index) is not None:
            chat_format.require_template(f"{self.origin(first_chat)}: a chat prompt")
        rows, failures = self.random_rows(TEMPLATE_TRIAL_ROWS), dict[int, str]()
        for index in sorted(rows):
            try:
                prompt = self.prompt(index, None)
                with errors_from(prompt.origin):
                    row_format, tools = _checked_format(prompt, chat_format)
                    row_format.text(prompt.content, tools)
            except TemplateFailure as failure:
                failures[index] = str(failure)
        require_few_template_failures(failures, len(rows))

    def require_a_usable_row(self, chat_format: ChatFormat, limit: float, response_key: str) -> None:
        """Raise InputError if no prompt of a large random sample has at most `limit` tokens.

        `response_key` is the recipe key that limits its responses.
        """
        lengths, failures, rows = [], [], self.random_rows(LENGTH_TRIAL_ROWS)
        for index in rows:
            try:
                lengths.append(len(self.prompt(index, chat_format, limit).token_ids))
            except TemplateFailure as failure:
                failures.append(str(failure))
                continue
            if lengths[-1] <= limit:
                return
        if not lengths:
            raise TemplateFailure(failures[0])
        tried = "every prompt" if len(rows) == len(self) else f"each of {len(rows)} random prompts"
        raise InputError(
            f"{self.source.path}: {tried} is over the limit of {limit} tokens; the shortest has {min(lengths)} or "
            f"more. Raise {_LIMIT_HINT.format(response_key)}"
        )

    def require_embedded_tokens(self, chat_format: ChatFormat, limit: float) -> None:
        """Raise InputError if a prompt has a token for which the model's embedding has no row.

        Most models have no such token, and then this costs nothing. An added token is spelled out in the row, so a
        text search finds every use of it. For ordinary tokens, a random sample is tokenized.
        """
        added, has_ordinary = chat_format.tokens_without_embedding()
        rows = set(self.rows_containing(added))
        if has_ordinary:
            rows.update(self.random_rows(LENGTH_TRIAL_ROWS))
        for index in sorted(rows):
            with contextlib.suppress(TemplateFailure):
                self.prompt(index, chat_format, limit)


def _tokenized(prompt: Prompt, chat_format: ChatFormat, limit: float) -> Prompt:
    row_format, tools = _checked_format(prompt, chat_format)
    token_ids = np.array(row_format.encode(prompt.content, limit, tools), np.int32)
    return replace(prompt, token_ids=token_ids, tools=tools)


def _checked_format(prompt: Prompt, chat_format: ChatFormat) -> tuple[ChatFormat, Tools]:
    """Return the chat format with the prompt's own settings, and the prompt's tools unless the recipe has any.

    Raises TemplateFailure if the template would hide one of the prompt's messages or tools from the model.
    """
    row_format = chat_format.for_prompt(prompt)
    tools = None if chat_format.tools else prompt.tools
    messages = row_format.messages(prompt.content)
    chat_format.require_tools_shown(messages, tools)
    row_format.require_messages_shown(messages, tools)
    return row_format, tools


# Training prompts

_UNTRIED, _USABLE, _OVERLONG, _FAILED = range(4)


class Draw(NamedTuple):
    """A training prompt, with the indices of its source and row."""

    prompt: Prompt
    source: int
    row: int
    epoch: float  # of its source
    cursor: int | None  # the picker's cursor in its source after this draw; None without informative sampling


class PromptStream:
    """The endless stream of tokenized prompts from `data.train`. Overlong and failing rows are skipped and counted.

    `place` in the mix and the step's weights decide which row comes next. With informative sampling, the `picker`
    replaces each usable row by one of its choice from the same source. So the mix, the epochs and the counts of
    skipped rows are the same with it as without.
    """

    def __init__(self, config: DataConfig, format_of: FormatOf, seed: int, require_reference: bool) -> None:
        if not config.train:
            raise InputError("data.train is missing. Name a file of prompts.")
        self.dropped = 0  # rows skipped as overlong
        self.failed = 0  # rows skipped because a template failed
        self.picker: InformativePicker | None = None
        self._seed = seed
        self._last_tried: dict[tuple[int, int], Prompt] = {}  # holds one row, so that it is tokenized only once
        self._formats = list(map(format_of, config.train_keys))
        self._limits = [prompt_limit(config, each.token_budget) for each in self._formats]
        self._tables = [PromptTable(source, config, TRAIN_SPLITS, require_reference) for source in config.train]
        for table, (chat, _, response_key), limit in zip(self._tables, self._formats, self._limits, strict=True):
            table.require_working_templates(chat)
            table.require_a_usable_row(chat, limit, response_key)
            table.require_embedded_tokens(chat, limit)
            table.report_unused(chat)
        self._status = [bytearray(len(table)) for table in self._tables]  # so that no epoch retries a bad row
        self.order = Order(self._tables, seed, config.shuffle, self._formats[0].chat.given_template)
        self.place = self.order.start

    def check_held_out(self, held_out: Mapping[str, PromptTable]) -> None:
        """Raise InputError if a held-out set fell back on a train split, and warn of rows that this stream also has."""
        check_held_out(self._tables, held_out)

    def pick_by(self, record: PromptRecord, cursors: Sequence[int], decided: Sequence[int]) -> None:
        """Make later draws skip most prompts whose recent groups in `record` had equal rewards (informative sampling).

        `cursors` and `decided` restore a saved InformativePicker. With no cursors, each source continues from where
        the plain order stands.
        """
        self.picker = InformativePicker(self.order.copy(), record, self._seed, cursors or self.place.drawn, decided)

    def draw(self, count: int, step: int = 1) -> list[Draw]:
        """Return the next `count` usable prompts by the weights of `step`, as one round, and advance past them."""
        draws: list[Draw] = []
        upcoming, picker = self.order.after(self.place, step), self.picker
        if picker:
            picker.begin_round()
        while len(draws) < count:
            source, row, self.place = next(upcoming)
            if not self._is_usable(source, row):
                if self._status[source][row] == _OVERLONG:
                    self.dropped += 1
                else:
                    self.failed += 1
                continue
            epoch, cursor = self.order.epoch_of(source, self.place), None
            if picker:
                row = picker.pick(source, epoch, self._is_usable)
                cursor = picker.cursors[source]
            prompt = self._last_tried.pop((source, row), None) or self._prompt(source, row)
            draws.append(Draw(prompt, source, row, epoch, cursor))
        return draws

    def epoch(self, step: int = 1) -> float:
        """Return the rows drawn so far divided by the number of rows in the mix: 1.5 after one and a half passes.

        Unusable rows that come next at `step` count as drawn, so that no step is spent on an epoch with no prompt left.
        """
        upcoming = self.order.after(self.place, step)
        usable = next(place for source, row, place in upcoming if self._is_usable(source, row))
        return (usable.position - 1) / self.order.epoch_size

    def rows(self) -> Iterator[Prompt]:
        """Yield every training row once as a prompt without tokens, except those on which the prompt template fails."""
        for table in self._tables:
            for index in range(len(table)):
                with contextlib.suppress(TemplateFailure):
                    yield table.prompt(index, None)

    def _prompt(self, source: int, row: int) -> Prompt:
        return self._tables[source].prompt(row, self._formats[source].chat, self._limits[source])

    def _is_usable(self, source: int, row: int) -> bool:
        """Return True if a row makes a prompt within the token limit, tokenizing it on the first call.

        A bad row raises no error, since mending it would change the fingerprint and prevent a resume.
        """
        status = self._status[source]
        if status[row] == _UNTRIED:
            try:
                prompt = self._prompt(source, row)
                status[row] = _USABLE if len(prompt.token_ids) <= self._limits[source] else _OVERLONG
                self._last_tried = {(source, row): prompt}
            except TemplateFailure as failure:
                status[row] = _FAILED
                self._tables[source].warn_skipped(failure)
        return status[row] == _USABLE


# Held-out prompts


class HeldOutPrompts(Sequence[Prompt]):
    """The prompts of a held-out set that have at most `limit` tokens. Each is made on access, to save memory."""

    def __init__(self, table: PromptTable, chat_format: ChatFormat, limit: float) -> None:
        self.table, self._chat_format = table, chat_format
        rows = range(len(table))
        self.rows = array("q", (row for row in rows if len(table.prompt(row, chat_format, limit).token_ids) <= limit))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._prompt, self.rows[index]))
        return self._prompt(self.rows[index])

    def _prompt(self, row: int) -> Prompt:
        return replace(self.table.prompt(row, self._chat_format), row=row)


def eval_sets(
    config: DataConfig, format_of: FormatOf, require_reference: bool
) -> dict[str, tuple[HeldOutPrompts, int]]:
    """Open each set of `data.eval`, and return {name: (its prompts, the number of rows dropped as overlong)}.

    A row is overlong above its set's token budget or `data.max_prompt_tokens`. With `require_reference`, a row without
    a reference answer raises InputError.
    """
    sets: dict[str, tuple[HeldOutPrompts, int]] = {}
    for key, (name, source) in zip(config.eval_keys, config.eval.items(), strict=True):
        chat_format, token_budget, response_key = format_of(key)
        limit = prompt_limit(config, token_budget)
        table = PromptTable(source, config, EVAL_SPLITS, require_reference)
        table.require_working_templates(chat_format)
        table.require_a_usable_row(chat_format, limit, response_key)
        table.report_unused(chat_format)
        kept = HeldOutPrompts(table, chat_format, limit)
        sets[name] = kept, len(table) - len(kept)
    return sets


# Prompts from a Python list


def prompts_from(
    items: Iterable[Any], data_config: DataConfig, chat: ChatFormat, max_tokens: int | None
) -> list[Prompt]:
    """Turn a list of texts, chats and rows into tokenized prompts, one for each item and in the same order.

    A row is a dict that is read as a row of a data file is: by the keys of `data_config`, and by those of
    `data.train` if that is one source. It needs no reference. A text or a chat is the prompt itself, so
    `prompt_template` does not apply to it. Raises InputError, with the item's index, if an item is malformed or has
    more tokens than `max_tokens` or `data.max_prompt_tokens`.
    """
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"prompts should be a list of texts, chats or rows, not {items!r:.60}")
    source = data_config.train[0] if len(data_config.train) == 1 else SourceConfig(path="prompts")
    row_layout = PromptLayout(source, data_config, require_reference=False)
    bare_source = source.model_copy(update={"prompt_key": "prompt", "prompt_template": None, "answer_key": None})
    bare_layout = PromptLayout(bare_source, data_config, require_reference=False)

    # As with a file, all rows are checked first, because a layout learns from all of them how to read each.
    records: list[tuple[str, PromptLayout, bytes]] = []
    for index, item in enumerate(items):
        origin = f"prompts[{index}]"
        value = to_json_types(item, origin)
        with errors_from(origin):
            if not isinstance(value, str | list | dict):
                raise BadRow(f"it should be a text, a list of chat messages or a dict of columns, not {item!r:.60}")
            layout, raw = (row_layout, value) if isinstance(value, dict) else (bare_layout, {"prompt": value})
            if not (checked := layout.check(raw)):
                raise BadRow("it is empty")
            records.append((origin, layout, serialize_row(checked[0])))

    prompts, limit = [], prompt_limit(data_config, max_tokens)
    for origin, layout, record in records:
        with errors_from(origin):
            prompt = _tokenized(layout.prompt(json.loads(record), origin), chat, limit)
        if len(prompt.token_ids) > limit:
            raise InputError(
                f"{origin}: it has {len(prompt.token_ids)} tokens or more, and the limit is {limit}. Shorten it, raise "
                f"{_LIMIT_HINT.format('rollout.max_new_tokens')}"
            )
        prompts.append(replace(prompt, source_key=data_config.key_of(source)))
    return prompts
