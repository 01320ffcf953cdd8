"""The local engine's key-value cache: one entry for each prompt, and one for each live row's own tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.kernels.recurrence import Convolution, DeltaRule
from rlhf.models.packing import to_device
from rlhf.samplers.local.prefill import CachedPrompt, RecurrentState, attention_scores, hidden_states, prefill
from rlhf.types import TokenIds

GROWTH_TOKENS = 256  # growing copies the cache, which costs about what two tokens' attention does
MASKED = -1e30  # finite, so that a prompt wholly outside a sliding window gets weight 0 and not NaN


@dataclass
class _Row:
    """A sequence that is being decoded."""

    prompt: int  # the index of its prompt in the cache
    index_in_group: int = 0  # among that prompt's rows
    length: int = 0  # tokens after the prompt


class SharedPromptCache:
    """The key-value cache of the rows (sequences) that are being decoded, which stores each distinct prompt once.

    Rows join and leave between steps. Every row has as many columns as the longest one needs, and every prompt as many
    as the longest prompt. The caller keeps the whole within `max_bytes` by asking `can_add` and `can_advance`, whose
    answers depend only on token counts.
    """

    def __init__(self, backbone: Any, prefill_tokens: int, max_bytes: float = math.inf) -> None:
        self._backbone, self._device, self._prefill_tokens = backbone, backbone.device, prefill_tokens
        probe = CachedPrompt(np.zeros(1, np.int32))  # shows which layers keep what, and in what shape
        prefill(backbone, [probe], [], prefill_tokens)
        # By layer, each [key or value, rows or prompts, key heads, tokens, head size].
        self._own = {layer: _allocate(states, 0, 0) for layer, states in probe.states.items()}
        self._shared: dict[int, Tensor] = {}
        self._recurrence = _DecodeRecurrence(probe.recurrent_state)
        self._token_bytes = sum(states.nbytes for states in probe.states.values())
        self._state_bytes = sum(state.nbytes for state in probe.recurrent_state.values())
        self._max_bytes = max_bytes
        self._slots = self._capacity = self._prompt_capacity = 0
        self._max_tokens = 0  # the most that any row has been allowed
        self._prompts: list[CachedPrompt] = []
        self._rows: list[_Row] = []

    def can_add(self, prompts: Sequence[TokenIds], max_tokens: int) -> int:
        """Return how many of `prompts`, from the first, fit within `max_bytes`. An empty cache always takes one."""
        distinct = {self._prompts[index].tokens.tobytes() for index in {row.prompt for row in self._rows}}
        longest = max((len(self._prompts[row.prompt].tokens) for row in self._rows), default=0)
        capacity = self._next_capacity(max(self._max_tokens, max_tokens))
        for count, tokens in enumerate(prompts):
            distinct.add(tokens.tobytes())
            longest = max(longest, len(tokens))
            # The new prompts' cache is filled from the old one, and must leave as much memory for the next refill.
            shared = self._bytes(len(distinct), longest)
            needed = self._bytes(len(self._rows) + count + 1, capacity) + shared + max(shared, self._shared_bytes)
            if needed > self._max_bytes:
                return count if self._rows else max(count, 1)
        return len(prompts)

    def can_advance(self) -> bool:
        """Return True if every row's next token fits within `max_bytes`, or if there is only one row."""
        if len(self._rows) <= 1 or (capacity := self._next_capacity(self._max_tokens)) <= self._capacity:
            return True
        return self._bytes(len(self._rows), capacity) + self._shared_bytes <= self._max_bytes

    def shortest_row(self) -> int:
        """Return the index of the row with the fewest tokens after its prompt."""
        return min(range(len(self._rows)), key=lambda row: self._rows[row].length)

    def add(self, prompts: Sequence[TokenIds], max_tokens: int) -> Tensor:
        """Prefill `prompts`, append a row for each, and return their last hidden states.

        `max_tokens` is the most tokens that these rows may generate.
        """
        self._max_tokens = max(self._max_tokens, max_tokens)
        self._resize(len(self._rows) + len(prompts), self._next_capacity(self._max_tokens))
        all_prompts = [*(self._prompts[row.prompt].tokens for row in self._rows), *prompts]
        indices = self._rebuild_prompts(all_prompts)
        self._rows += [_Row(0) for _ in prompts]
        group_sizes: Counter[int] = Counter()
        for row, index in zip(self._rows, indices, strict=True):
            row.prompt, row.index_in_group = index, group_sizes[index]
            group_sizes[index] += 1
        self._group_size = max(group_sizes.values())
        for slot in range(len(self._rows) - len(prompts), len(self._rows)):
            self._recurrence.start(slot, self._prompts[indices[slot]].recurrent_state)
        hidden: list[Any] = [self._prompts[index].last_hidden for index in indices[-len(prompts) :]]
        return torch.stack(hidden)

    def advance(self, tokens: list[int]) -> Tensor:
        """Decode one step: feed each row its next token, and return hidden states of [rows, hidden]."""
        if (capacity := self._next_capacity(self._max_tokens)) > self._capacity:
            self._resize(len(self._rows), capacity)
        columns = [(index, row.prompt, row.index_in_group, row.length) for index, row in enumerate(self._rows)]
        self._row_index, self._prompt_index, self._index_in_group, self._column = (
            to_device(column, self._device) for column in zip(*columns, strict=True)
        )
        for row in self._rows:
            row.length += 1
        self._shortest, self._longest = min(row.length for row in self._rows), max(row.length for row in self._rows)
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}
        positions = self._prompt_lengths[self._prompt_index] + self._column
        return hidden_states(self._backbone, to_device(tokens, self._device), positions, self._attend, self._recurrence)

    def replace_with_last(self, row: int) -> None:
        """Remove the row at index `row` by moving the last row into its slot."""
        last = self._rows.pop()
        if row < len(self._rows):
            for states in self._own.values():
                states[:, row, :, : last.length] = states[:, len(self._rows), :, : last.length]
            self._recurrence.move(len(self._rows), row)
            self._rows[row] = last

    def _next_capacity(self, max_tokens: int) -> int:
        """Return the tokens to allocate per row so that the longest row's next token fits, at most `max_tokens`."""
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
            self._own[layer] = _allocate(before, slots, capacity)
            self._own[layer][live] = before[live]
        self._recurrence.resize(slots, len(self._rows))
        self._slots, self._capacity = slots, capacity

    def _rebuild_prompts(self, prompts: Sequence[TokenIds]) -> list[int]:
        """Rebuild the prompt cache to hold just `prompts`, prefilling the new ones, and return each one's index.

        The keys and values of evicted prompts are still reused as prefixes.
        """
        keys = [tokens.tobytes() for tokens in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        known = {prompt.tokens.tobytes(): prompt for prompt in self._prompts}
        lengths = [len(tokens) for tokens in distinct.values()]
        self._prompt_capacity = max(lengths)
        self._shared = {layer: _allocate(own, len(lengths), max(lengths)) for layer, own in self._own.items()}
        self._prompt_lengths, self._prompts = to_device(lengths, self._device), []
        for index, (key, tokens) in enumerate(distinct.items()):
            views = {layer: states[:, index, :, : len(tokens)] for layer, states in self._shared.items()}
            self._prompts.append(prompt := CachedPrompt(tokens, views))
            if key in known:
                for layer, view in views.items():
                    view.copy_(known[key].states[layer])
                prompt.recurrent_state, prompt.last_hidden = known[key].recurrent_state, known[key].last_hidden
        fresh = [prompt for prompt in self._prompts if prompt.last_hidden is None]
        prefill(self._backbone, fresh, list(known.values()), self._prefill_tokens)
        indices = {key: index for index, key in enumerate(distinct)}
        return [indices[key] for key in keys]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Store each row's new key and value, and attend over its prompt and its own tokens, for one layer."""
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
        grouped = queries.new_zeros(len(prompt_keys), heads, self._group_size, *queries.shape[2:])
        places = self._prompt_index, slice(None), self._index_in_group
        grouped[places] = queries
        scores = attention_scores(grouped.flatten(2, 3), prompt_keys, scale, softcap)
        scores = scores.view(*grouped.shape[:-1], -1).add_(prompt_bias)
        weights = scores.softmax(-1)
        from_prompt = (weights.to(key.dtype).flatten(2, 3) @ prompt_values).view_as(grouped)[places]
        prompt_lse = (scores.amax(-1) - weights.amax(-1).log())[places]

        # The prompt then counts as one more key, whose score is the log-sum-exp of its own.
        columns = [prompt_lse[..., None], attention_scores(queries, own_keys, scale, softcap).add_(own_bias)]
        if sinks is not None:
            columns.insert(0, sinks.view(heads, -1, 1).expand(rows, -1, -1, -1))
        shares = torch.cat(columns, dim=-1).softmax(-1).to(key.dtype)[..., len(columns) - 2 :]
        return (shares[..., 1:] @ own_values).addcmul_(shares[..., :1], from_prompt).view(1, rows, -1, size)

    def _prompt_bias(self, window: int | None) -> Tensor:
        """Return the additive mask over the prompts' keys, as [prompts, 1, group size or 1, 1, tokens]."""
        behind_end = (self._prompt_lengths[:, None] - torch.arange(self._prompt_capacity, device=self._device))[:, None]
        visible = behind_end > 0
        if window:
            columns = self._column.new_zeros(len(self._prompts), self._group_size, 1)
            columns[self._prompt_index, self._index_in_group, 0] = self._column
            visible = visible & (behind_end + columns < window)
        return torch.where(visible, 0.0, MASKED)[:, None, :, None]

    def _own_bias(self, window: int | None) -> Tensor:
        """Return the additive mask over the rows' own keys, as [rows, 1, 1, tokens] from the first visible column."""
        first = max(0, self._shortest - window) if window else 0
        behind = self._column[:, None] - torch.arange(first, self._longest, device=self._device)
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        return torch.where(visible, 0.0, MASKED)[:, None, None]


def _allocate(states: Tensor, entries: int, tokens: int) -> Tensor:
    """Allocate a layer's cache with the heads of `states`. It is zeroed, since a weight of 0 would not hide a NaN."""
    return states.new_zeros(2, entries, states.shape[-3], tokens, states.shape[-1])


class _DecodeRecurrence:
    """The `Recurrence` of decoding: it keeps a recurrent state for each row, and token i of a call advances row i."""

    def __init__(self, example: RecurrentState) -> None:
        self._rows = {key: tensor.new_empty(0, *tensor.shape) for key, tensor in example.items()}

    def resize(self, slots: int, live: int) -> None:
        """Reallocate the states for `slots` rows, keeping those of the first `live`."""
        for key, before in self._rows.items():
            if len(before) != slots:
                self._rows[key] = before.new_empty(slots, *before.shape[1:])
                self._rows[key][:live] = before[:live]

    def start(self, row: int, recurrent_state: RecurrentState) -> None:
        """Set a row's state to the one that its prompt ended with."""
        for key, rows in self._rows.items():
            rows[row] = recurrent_state[key]

    def move(self, source: int, target: int) -> None:
        """Copy the state of row `source` to row `target`."""
        for rows in self._rows.values():
            rows[target] = rows[source]

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        before = self._rows[layer, "inputs"][: len(inputs)]
        read = torch.cat([before, inputs[:, None]], dim=1)
        before.copy_(read[:, 1:])
        return convolution(read, weight)[:, -1]

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        states = self._rows[layer, "state"][: len(inputs[0])]
        output, after = rule([tensor[:, None] for tensor in inputs], states)
        states.copy_(after)
        return output[:, 0]
