"""One source of prompts."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlhf.chat.rendering import Tools
from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.layout import Layout
from rlhf.data.messages import BadRow
from rlhf.data.passed import plain_row
from rlhf.data.sources import read_source
from rlhf.data.store import RowStore, serialize_row
from rlhf.runtime.errors import InputError
from rlhf.types import Prompt


class Table(RowStore):
    def __init__(self, source: SourceConfig, config: DataConfig, splits: Sequence[str], require_reference: bool):
        self._layout = layout = Layout(source, config, require_reference)
        super().__init__(source, read_source(source, splits, layout.prompt_columns), layout, layout.template_text or "")
        self.first_chat, layout.unused.finished_answers = layout.first_chat, layout.endings.finished

    def report_unused(self, chat_format: ChatFormat | None) -> None:
        """Log what the rows hold and the model does not see. A generator's columns are not the user's."""
        if chat_format and chat_format.tools and self._layout.has_tools:  # the recipe's take their place
            self._layout.unused.columns["tools"] = None
        if not self.source.is_generated:
            self._layout.unused.report(self.source.path, chat_format, self.origin, is_rl=True)

    def prompt(self, index: int, chat_format: ChatFormat | None, limit: float = math.inf) -> Prompt:
        """Has no tokens without a `chat_format`, and not all of them if they are far over `limit`."""
        with self.naming(index):
            prompt = self._layout.prompt(self.row(index), self.origin(index))
            if not chat_format:
                return prompt
            own, tools = _checked_format(prompt, chat_format)
            return replace(prompt, tokens=own.encode(prompt.content, limit, tools), tools=tools)

    def text(self, index: int, chat_format: ChatFormat) -> str:
        prompt = self.prompt(index, None)
        with self.naming(index):
            own, tools = _checked_format(prompt, chat_format)
            return own.text(prompt.content, tools)


def _checked_format(prompt: Prompt, chat_format: ChatFormat) -> tuple[ChatFormat, Tools]:
    """Return the row's format and tools. Raises TemplateFailure if the model would not see all of the prompt."""
    own = chat_format.for_prompt(prompt)
    tools = None if chat_format.tools else prompt.tools  # those that the recipe runs take the place of the row's
    messages = own.messages(prompt.content)
    chat_format.require_tools_shown(messages, tools)
    own.require_messages_shown(messages, tools)
    return own, tools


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
    row_layout = Layout(source, data_config, require_reference=False)
    bare_source = SourceConfig(path="prompts", prompt_key="prompt", data_source=source.data_source)
    bare_layout = Layout(bare_source, data_config, require_reference=False)

    # As with a file, all rows are checked first: a layout learns from all of them how to read each.
    checked: list[tuple[Layout, bytes]] = []
    for index, item in enumerate(items):
        value = plain_row(item, f"prompts[{index}]")
        with _naming(f"prompts[{index}]"):
            if not isinstance(value, str | list | dict):
                raise BadRow(f"it should be a text, a list of chat messages or a dict of columns, not {item!r:.60}")
            layout = row_layout if isinstance(value, dict) else bare_layout
            if not (row := layout.checked(value if isinstance(value, dict) else {"prompt": value})):
                raise BadRow("it is empty")
            checked.append((layout, serialize_row(row)))

    limit = min((one for one in (data_config.max_prompt_tokens, max_tokens) if one is not None), default=math.inf)
    prompts = []
    for index, (layout, record) in enumerate(checked):
        with _naming(f"prompts[{index}]"):
            prompt = layout.prompt(json.loads(record), f"prompts[{index}]")
            own, tools = _checked_format(prompt, chat)
            tokens = own.encode(prompt.content, limit, tools)
            if len(tokens) > limit:
                raise BadRow(
                    f"it has {len(tokens)} tokens or more, and the limit is {limit}. Shorten it, raise "
                    "data.max_prompt_tokens or, if the model's context is the limit, lower rollout.max_new_tokens."
                )
            prompts.append(replace(prompt, tokens=tokens, tools=tools))
    return prompts


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except (BadRow, InputError) as error:
        raise InputError(f"{origin}: {error}") from None
