"""The local engine's key-value cache: one entry for each prompt, and one for each live row's own tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.packing import to_device
from rlhf.samplers.local.carried import RowStates
from rlhf.samplers.local.prefill import CachedPrompt, hidden_states, prefill
from rlhf.samplers.local.scores import attention_scores
from rlhf.types import TokenIds

GROWTH_TOKENS = 256  # growing copies the cache, which costs about what two tokens' attention does
HIDDEN = -1e30  # finite, so that a prompt wholly outside a sliding window gets weight 0 and not NaN


@dataclass
class _Row:
    prompt: int
    seat: int = 0  # among that prompt's rows
    length: int = 0  # of its own tokens


class SharedPromptCache:
    """Keys and values of the rows that are being decoded. Rows join and leave between steps.

    Every row has as many columns as the longest one needs, and every prompt as many as the longest prompt. The caller
    keeps the whole within `max_bytes` by asking `can_add` and `can_advance`, whose answers depend only on token counts.
    """

    def __init__(self, backbone: Any, prefill_tokens: int, max_bytes: float = math.inf) -> None:
        self._backbone, self._device, self._prefill_tokens = backbone, backbone.device, prefill_tokens
        probe = CachedPrompt(np.zeros(1, np.int32))  # shows which layers keep what, and in what shape
        prefill(backbone, [probe], [], prefill_tokens)
        # By layer, each [key or value, rows or prompts, key heads, tokens, head size].
        self._own = {layer: _zeros_like(states, 0, 0) for layer, states in probe.states.items()}
        self._shared: dict[int, Tensor] = {}
        self._recurrence = RowStates(probe.carried)
        self._token_bytes = sum(states.nbytes for states in probe.states.values())
        self._state_bytes = sum(state.nbytes for state in probe.carried.values())
        self._max_bytes = max_bytes
        self._slots = self._capacity = self._prompt_capacity = 0
        self._max_tokens = 0  # the most that any row has been allowed
        self._prompts: list[CachedPrompt] = []
        self._rows: list[_Row] = []

    def can_add(self, prompts: Sequence[TokenIds], max_tokens: int) -> int:
        """Count how many of `prompts`, from the first, `add` has room for. An empty cache always takes one."""
        distinct = {self._prompts[index].tokens.tobytes() for index in {row.prompt for row in self._rows}}
        longest = max((len(self._prompts[row.prompt].tokens) for row in self._rows), default=0)
        capacity = self._next_capacity(max(self._max_tokens, max_tokens))
        for count, tokens in enumerate(prompts):
            distinct.add(tokens.tobytes())
            longest = max(longest, len(tokens))
            # The new prompts' cache is filled from the old one, and must leave as much room for the next refill.
            shared = self._bytes(len(distinct), longest)
            needed = self._bytes(len(self._rows) + count + 1, capacity) + shared + max(shared, self._shared_bytes)
            if needed > self._max_bytes:
                return count if self._rows else max(count, 1)
        return len(prompts)

    def can_advance(self) -> bool:
        """True if there is room for every row's next token. A lone row always goes on."""
        if len(self._rows) <= 1 or (capacity := self._next_capacity(self._max_tokens)) <= self._capacity:
            return True
        return self._bytes(len(self._rows), capacity) + self._shared_bytes <= self._max_bytes

    def shortest_row(self) -> int:
        return min(range(len(self._rows)), key=lambda row: self._rows[row].length)

    def add(self, prompts: Sequence[TokenIds], max_tokens: int) -> Tensor:
        """Append a row for each prompt, and return the prompts' last hidden states."""
        self._max_tokens = max(self._max_tokens, max_tokens)
        self._resize(len(self._rows) + len(prompts), self._next_capacity(self._max_tokens))
        everyones = [*(self._prompts[row.prompt].tokens for row in self._rows), *prompts]
        indices = self._keep_only(everyones)
        self._rows += [_Row(0) for _ in prompts]
        seats: Counter[int] = Counter()
        for row, index in zip(self._rows, indices, strict=True):
            row.prompt, row.seat = index, seats[index]
            seats[index] += 1
        self._seats = max(seats.values())
        for slot in range(len(self._rows) - len(prompts), len(self._rows)):
            self._recurrence.start(slot, self._prompts[indices[slot]].carried)
        hidden: list[Any] = [self._prompts[index].last_hidden for index in indices[-len(prompts) :]]
        return torch.stack(hidden)

    def advance(self, tokens: list[int]) -> Tensor:
        """Feed each row one token, and return its hidden state."""
        if (capacity := self._next_capacity(self._max_tokens)) > self._capacity:
            self._resize(len(self._rows), capacity)
        columns = [(index, row.prompt, row.seat, row.length) for index, row in enumerate(self._rows)]
        self._row_index, self._prompt_index, self._seat_index, self._column = (
            to_device(column, self._device) for column in zip(*columns, strict=True)
        )
        for row in self._rows:
            row.length += 1
        self._shortest, self._longest = min(row.length for row in self._rows), max(row.length for row in self._rows)
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}
        positions = self._prompt_lengths[self._prompt_index] + self._column
        return hidden_states(self._backbone, to_device(tokens, self._device), positions, self._attend, self._recurrence)

    def replace_with_last(self, row: int) -> None:
        """Drops a finished row at the cost of one row's copy."""
        last = self._rows.pop()
        if row < len(self._rows):
            for states in self._own.values():
                states[:, row, :, : last.length] = states[:, len(self._rows), :, : last.length]
            self._recurrence.move(len(self._rows), row)
            self._rows[row] = last

    def _next_capacity(self, max_tokens: int) -> int:
        """The columns that hold the longest row's next token."""
        longest = max((row.length for row in self._rows), default=0)
        return min((longest // GROWTH_TOKENS + 1) * GROWTH_TOKENS, max_tokens)

    def _bytes(self, entries: int, tokens: int) -> int:
        return entries * (tokens * self._token_bytes + self._state_bytes)

    @property
    def _shared_bytes(self) -> int:
        return self._bytes(len(self._prompts), self._prompt_capacity)

    def _resize(self, slots: int, capacity: int) -> None:
        """Reallocate the rows' cache one layer at a time, so that only one layer exists twice."""
        if (slots, capacity) == (self._slots, self._capacity):
            return
        live = slice(None), slice(len(self._rows)), slice(None), slice(min(capacity, self._capacity))
        for layer, before in self._own.items():
            self._own[layer] = _zeros_like(before, slots, capacity)
            self._own[layer][live] = before[live]
        self._recurrence.resize(slots, len(self._rows))
        self._slots, self._capacity = slots, capacity

    def _keep_only(self, prompts: Sequence[TokenIds]) -> list[int]:
        """Rebuild the prompts' cache and return each prompt's index. Evicted prompts are still reused as prefixes."""
        keys = [tokens.tobytes() for tokens in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        known = {prompt.tokens.tobytes(): prompt for prompt in self._prompts}
        lengths = [len(tokens) for tokens in distinct.values()]
        self._prompt_capacity = max(lengths)
        self._shared = {layer: _zeros_like(own, len(lengths), max(lengths)) for layer, own in self._own.items()}
        self._prompt_lengths, self._prompts = to_device(lengths, self._device), []
        for index, (key, tokens) in enumerate(distinct.items()):
            views = {layer: states[:, index, :, : len(tokens)] for layer, states in self._shared.items()}
            self._prompts.append(prompt := CachedPrompt(tokens, views))
            if key in known:
                for layer, view in views.items():
                    view.copy_(known[key].states[layer])
                prompt.carried, prompt.last_hidden = known[key].carried, known[key].last_hidden
        fresh = [prompt for prompt in self._prompts if prompt.last_hidden is None]
        prefill(self._backbone, fresh, list(known.values()), self._prefill_tokens)
        indices = {key: index for index, key in enumerate(distinct)}
        return [indices[key] for key in keys]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        _, rows, heads, size = key.shape
        if window not in self._biases:
            self._biases[window] = self._prompt_bias(window), self._own_bias(window)
        prompt_bias, own_bias = self._biases[window]
        own_keys, own_values = self._own[layer]
        own_keys[self._row_index, :, self._column], own_values[self._row_index, :, self._column] = key[0], value[0]
        own_keys, own_values = self._own[layer][:, :rows, :, self._longest - own_bias.shape[-1] : self._longest]
        queries = query[0].unflatten(1, (heads, -1))  # rows, key heads, query heads of each, size

        # A prompt's rows read its keys in one product.
        prompt_keys, prompt_values = self._shared[layer]
        seated = queries.new_zeros(len(prompt_keys), heads, self._seats, *queries.shape[2:])
        places = self._prompt_index, slice(None), self._seat_index
        seated[places] = queries
        scores = attention_scores(seated.flatten(2, 3), prompt_keys, scale, softcap)
        scores = scores.view(*seated.shape[:-1], -1).add_(prompt_bias)
        weights = scores.softmax(-1)
        from_prompt = (weights.to(key.dtype).flatten(2, 3) @ prompt_values).view_as(seated)[places]
        log_mass = (scores.amax(-1) - weights.amax(-1).log())[places]

        # The prompt then counts as one more key, whose score is the log-sum-exp of its own.
        columns = [log_mass[..., None], attention_scores(queries, own_keys, scale, softcap).add_(own_bias)]
        if sinks is not None:
            columns.insert(0, sinks.view(heads, -1, 1).expand(rows, -1, -1, -1))
        shares = torch.cat(columns, dim=-1).softmax(-1).to(key.dtype)[..., len(columns) - 2 :]
        return (shares[..., 1:] @ own_values).addcmul_(shares[..., :1], from_prompt).view(1, rows, -1, size)

    def _prompt_bias(self, window: int | None) -> Tensor:
        """[prompts, 1, seats or 1, 1, tokens]"""
        behind_end = (self._prompt_lengths[:, None] - torch.arange(self._prompt_capacity, device=self._device))[:, None]
        visible = behind_end > 0
        if window:
            columns = self._column.new_zeros(len(self._prompts), self._seats, 1)
            columns[self._prompt_index, self._seat_index, 0] = self._column
            visible = visible & (behind_end + columns < window)
        return torch.where(visible, 0.0, HIDDEN)[:, None, :, None]

    def _own_bias(self, window: int | None) -> Tensor:
        """[rows, 1, 1, tokens], from the first column that any row sees."""
        first = max(0, self._shortest - window) if window else 0
        behind = self._column[:, None] - torch.arange(first, self._longest, device=self._device)
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        return torch.where(visible, 0.0, HIDDEN)[:, None, None]


def _zeros_like(states: Tensor, entries: int, tokens: int) -> Tensor:
    """Allocate a layer's cache with the heads of `states`. Zeroed, since a weight of 0 would not hide a NaN."""
    return states.new_zeros(2, entries, states.shape[-3], tokens, states.shape[-1])
