"""Tries a source on the model at start-up, at a cost that hardly grows with its size."""

import contextlib
import random

from rlhf.chat.rendering import TemplateFailure
from rlhf.chat.template import ChatFormat
from rlhf.data.store import RowStore
from rlhf.data.table import Table
from rlhf.runtime.errors import InputError

ROWS_TRIED = 2000  # for one that is short enough, before a source is refused
ROWS_RENDERED = 200
MOST_FAILURES = 0.1  # above this share the template is wrong, and not a few rows


def require_working_templates(table: Table, chat_format: ChatFormat) -> None:
    if table.first_chat is not None:
        chat_format.require_template(f"{table.origin(table.first_chat)}: a chat prompt")
    rows, failures = random_rows(table, ROWS_RENDERED), []
    for index in sorted(rows):
        try:
            table.text(index, chat_format)
        except TemplateFailure as failure:
            failures.append(str(failure))
    if len(failures) > MOST_FAILURES * len(rows):
        raise InputError(f"{failures[0]}\nA template fails on {len(failures)} of the {len(rows)} rows that were tried.")


def require_a_usable_row(table: Table, chat_format: ChatFormat, limit: float) -> None:
    lengths, rows = [], random_rows(table, ROWS_TRIED)
    for index in rows:
        with contextlib.suppress(TemplateFailure):
            lengths.append(len(table.prompt(index, chat_format, limit).tokens))
            if lengths[-1] <= limit:
                return
    if not lengths:
        table.prompt(rows[0], chat_format, limit)  # raises what was suppressed
    tried = "every prompt" if len(rows) == len(table) else f"each of {len(rows)} random prompts"
    raise InputError(
        f"{table.source.path}: {tried} is over the limit of {limit} tokens; the shortest has {min(lengths)} or more. "
        "Raise data.max_prompt_tokens or, if the model's context is the limit, lower rollout.max_new_tokens."
    )


def require_embedded_tokens(table: Table, chat_format: ChatFormat, limit: float) -> None:
    """Costs nothing for most models. An added token is spelled out in a row, so a search finds each use of it."""
    added, has_others = chat_format.tokens_without_embedding()
    suspects = {*table.rows_holding(added), *(random_rows(table, ROWS_TRIED) if has_others else ())}
    for index in sorted(suspects):
        with contextlib.suppress(TemplateFailure):
            table.prompt(index, chat_format, limit)


def random_rows(table: RowStore, count: int) -> list[int]:
    return random.Random(0).sample(range(len(table)), min(len(table), count))
