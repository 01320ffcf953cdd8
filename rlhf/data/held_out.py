"""The held-out sets."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data.sources import EVAL_SPLITS
from rlhf.data.table import Table
from rlhf.data.trial import require_a_usable_row, require_working_templates
from rlhf.types import Prompt


class HeldOutPrompts(Sequence[Prompt]):
    """Those that fit. Each is made when it is asked for, so a large set stays on the disk."""

    def __init__(self, table: Table, chat_format: ChatFormat, limit: float) -> None:
        self.table, self._chat_format = table, chat_format
        rows = range(len(table))
        self.rows = array("q", (row for row in rows if len(table.prompt(row, chat_format, limit).tokens) <= limit))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._prompt, self.rows[at])) if isinstance(at, slice) else self._prompt(self.rows[at])

    def _prompt(self, row: int) -> Prompt:
        return replace(self.table.prompt(row, self._chat_format), row=row)


def eval_sets(
    config: DataConfig, chat_format: ChatFormat, max_prompt_tokens: int | None, require_reference: bool
) -> dict[str, tuple[HeldOutPrompts, int]]:
    """Each set's prompts, and how many more were dropped as overlong."""
    limit = min(config.max_prompt_tokens or math.inf, max_prompt_tokens or math.inf)
    sets: dict[str, tuple[HeldOutPrompts, int]] = {}
    for name, source in config.eval.items():
        table = Table(source, config, EVAL_SPLITS, require_reference)
        require_working_templates(table, chat_format)
        require_a_usable_row(table, chat_format, limit)
        table.report_unused(chat_format)
        kept = HeldOutPrompts(table, chat_format, limit)
        sets[name] = kept, len(table) - len(kept)
    return sets
