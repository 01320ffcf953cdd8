"""The order in which prompts are trained on, and the held-out sets."""

import hashlib
import math
import random
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from rlhf.config.data import DataConfig
from rlhf.data.chat import ChatFormat
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.data.table import Table
from rlhf.errors import InputError
from rlhf.samples import Prompt

_ROWS_TRIED = 2000  # for one that is short enough, before a source is refused


class PromptStream:
    """`data.train` for ever. `position` counts the rows drawn, and alone decides which comes next."""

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
        self.dropped = 0
        self._chat_format, self._seed, self._shuffle = chat_format, seed, config.shuffle
        self._limit = _limit(config, max_prompt_tokens)
        self._tables = [Table(source, config, TRAIN_SPLITS, require_reference) for source in config.train]
        for table in self._tables:
            _require_a_usable_row(table, chat_format, self._limit)
        by_size = all(source.weight is None for source in config.train)
        weights = [Fraction(len(table) if by_size else str(table.source.weight or 1)) for table in self._tables]
        self._shares = [weight / sum(weights) for weight in weights]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        mix = [(table.fingerprint, str(share)) for table, share in zip(self._tables, self._shares, strict=True)]
        self.fingerprint = hashlib.sha256(repr(mix).encode()).hexdigest()[:16]

    def take(self, count: int) -> list[Prompt]:
        prompts: list[Prompt] = []
        drawn = _draws_before(self.position, self._shares)
        while len(prompts) < count:
            source = _next_source(drawn, self._shares)
            prompt = self._tables[source].prompt(self._row(source, drawn[source]), self._chat_format)
            drawn[source] += 1
            self.position += 1
            if len(prompt.tokens) > self._limit:
                self.dropped += 1
            else:
                prompts.append(prompt)
        return prompts

    def rows(self) -> Iterator[Prompt]:
        """Each row once, without tokens."""
        return (table.prompt(index, None) for table in self._tables for index in range(len(table)))

    def _row(self, source: int, draw: int) -> int:
        size = len(self._tables[source])
        epoch, index = divmod(draw, size)
        if not self._shuffle:
            return index
        if source not in self._orders or self._orders[source][0] != epoch:
            # NumPy promises that RandomState, unlike Generator, gives the same order in every release.
            generator = np.random.RandomState(np.random.MT19937([source, epoch, self._seed]))
            self._orders[source] = epoch, generator.permutation(size)
        return int(self._orders[source][1][index])


def eval_sets(
    config: DataConfig, chat_format: ChatFormat, max_prompt_tokens: int | None, require_reference: bool
) -> dict[str, tuple[list[Prompt], int]]:
    """Each set's prompts, and how many more were dropped as overlong."""
    limit, sets = _limit(config, max_prompt_tokens), {}
    for name, source in config.eval.items():
        table = Table(source, config, EVAL_SPLITS, require_reference)
        _require_a_usable_row(table, chat_format, limit)
        prompts = (table.prompt(index, chat_format) for index in range(len(table)))
        kept = [prompt for prompt in prompts if len(prompt.tokens) <= limit]
        sets[name] = kept, len(table) - len(kept)
    return sets


def _next_source(drawn: list[int], shares: list[Fraction]) -> int:
    """A source's k-th row is due at time (k + ½) / share, which spreads each source evenly."""
    return min(range(len(shares)), key=lambda source: (2 * drawn[source] + 1) / shares[source])


def _draws_before(position: int, shares: list[Fraction]) -> list[int]:
    a_little_earlier = max(position - len(shares), 0)
    drawn = [math.ceil(a_little_earlier * share - Fraction(1, 2)) for share in shares]
    while sum(drawn) < position:
        drawn[_next_source(drawn, shares)] += 1
    return drawn


def _limit(config: DataConfig, room: int | None) -> float:
    return min((limit for limit in (config.max_prompt_tokens, room) if limit is not None), default=math.inf)


def _require_a_usable_row(table: Table, chat_format: ChatFormat, limit: float) -> None:
    if table.first_chat is not None:
        chat_format.require_template(f"{table.origin(table.first_chat)}: a chat prompt")
    lengths = []
    for index in random.Random(0).sample(range(len(table)), min(len(table), _ROWS_TRIED)):
        lengths.append(len(table.prompt(index, chat_format).tokens))
        if lengths[-1] <= limit:
            return
    tried = "every prompt" if len(lengths) == len(table) else f"each of {len(lengths)} random prompts"
    raise InputError(
        f"{table.source.path}: {tried} is over the limit of {limit} tokens; the shortest has {min(lengths)}. "
        "Raise data.max_prompt_tokens or, if the model's context is the limit, lower rollout.max_new_tokens."
    )
