"""The local engine's key-value cache: one entry for each prompt, and one for each live row's own tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.models.packing import to_device
from rlhf.samplers.local.attention import CacheView
from rlhf.samplers.local.prefill import CachedPrompt, prefill
from rlhf.types import TokenIds

GROWTH_TOKENS = 256  # growing copies the cache, which costs about what two tokens' attention does
ALIGNED_TOKENS = 8  # cuBLAS's fast kernels need rows of a multiple of 16 bytes
SPARE_BYTES = 2**31  # a refill keeps this much padding to keep its CUDA graph; an H100 reads it in under 1 ms


@dataclass
class _Row:
    """The place of one decoding sequence in the cache: its prompt's index and its length. It holds no tokens."""

    prompt: int  # the index of its prompt in the cache
    index_in_group: int = 0  # among that prompt's rows
    length: int = 0  # tokens after the prompt


class _Sizes(NamedTuple):
    """What the cache has allocated."""

    slots: int = 0  # for rows
    capacity: int = 0  # tokens in each slot
    prompts: int = 0
    prompt_capacity: int = 0
    group_size: int = 0  # the most rows of one prompt


class SharedPromptCache:
    """The key-value cache of the rows (sequences) that are being decoded, which stores each distinct prompt once.

    Rows join and leave between steps. Every row has as many columns as the longest one needs, and every prompt as many
    as the longest prompt. The caller keeps the whole within `max_bytes` by asking `can_add` and `can_advance`, whose
    answers depend only on token counts.

    If `bucketed`, sizes are rounded up and a step covers the padding too. Tensors then keep their shapes and addresses
    for many steps, as a CUDA graph needs.
    """

    def __init__(self, backbone: Any, prefill_tokens: int, max_bytes: float = math.inf, bucketed: bool = False) -> None:
        self._backbone, self._device, self._prefill_tokens = backbone, backbone.device, prefill_tokens
        probe = CachedPrompt(np.zeros(1, np.int32))  # shows which layers keep what, and in what shape
        prefill(backbone, [probe], [], prefill_tokens)
        # By layer, each [key or value, rows or prompts, key heads, tokens, head size].
        self._own = {layer: _allocate(states, 0, 0) for layer, states in probe.states.items()}
        self._shared: dict[int, Tensor] = {}
        self._recurrent = {key: state.new_zeros(0, *state.shape) for key, state in probe.recurrent_state.items()}
        self._tokens = self._places = self._members = torch.zeros(0, dtype=torch.int64, device=self._device)
        self._token_bytes = sum(states.nbytes for states in probe.states.values())
        self._state_bytes = sum(state.nbytes for state in probe.recurrent_state.values())
        if bucketed:  # a new graph is checked against a step from a copy of the states
            self._state_bytes *= 2
        self._max_bytes, self._bucketed, self._sizes = max_bytes, bucketed, _Sizes()
        self._max_tokens = 0  # the most that any row has been allowed
        self._prompts: list[CachedPrompt] = []
        self._rows: list[_Row] = []

    def can_add(self, prompts: Sequence[TokenIds], max_tokens: int) -> int:
        """Return how many of `prompts`, from the first, `add` can take within `max_bytes`. An empty cache takes one.

        Rows count at the size that they need now, not at `max_tokens`, so they may outgrow the cache later.
        """
        distinct = {self._prompts[index].tokens.tobytes() for index in {row.prompt for row in self._rows}}
        longest = max((len(self._prompts[row.prompt].tokens) for row in self._rows), default=0)
        capacity = self._next_capacity(max(self._max_tokens, max_tokens))
        for count, tokens in enumerate(prompts):
            distinct.add(tokens.tobytes())
            longest = max(longest, len(tokens))
            if not self._can_refill(
                self._rounded(_Sizes(len(self._rows) + count + 1, capacity, len(distinct), longest))
            ):
                return count if self._rows else max(count, 1)
        return len(prompts)

    def can_advance(self) -> bool:
        """Return True if every row's next token fits within `max_bytes`, or if there is only one row."""
        if len(self._rows) <= 1 or (grown := self._grown()) is None:
            return True
        return sum(self._bytes(grown)) <= self._max_bytes

    def shortest_row(self) -> int:
        """Return the index of the row with the fewest tokens after its prompt."""
        return min(range(len(self._rows)), key=lambda row: self._rows[row].length)

    def add(self, prompts: Sequence[TokenIds], max_tokens: int) -> Tensor:
        """Prefill `prompts`, append a row for each, and return their last hidden states.

        `max_tokens` is the most tokens that these rows may generate. Give them their first ones with `feed`.
        """
        self._max_tokens = max(self._max_tokens, max_tokens)
        all_prompts = [*(self._prompts[row.prompt].tokens for row in self._rows), *prompts]
        self._resize(self._sizes_for(all_prompts))
        indices = self._rebuild_prompts(all_prompts)
        self._rows += [_Row(0) for _ in prompts]
        group_sizes: Counter[int] = Counter()
        for row, index in zip(self._rows, indices, strict=True):
            row.prompt, row.index_in_group = index, group_sizes[index]
            group_sizes[index] += 1
        for key, states in self._recurrent.items():
            for slot in range(len(self._rows) - len(prompts), len(self._rows)):
                states[slot] = self._prompts[indices[slot]].recurrent_state[key]
        hidden: list[Any] = [self._prompts[index].last_hidden for index in indices[-len(prompts) :]]
        return torch.stack(hidden)

    def feed(self, tokens: Tensor) -> None:
        """Set the tokens that the last `len(tokens)` rows read in the next step."""
        self._tokens[len(self._rows) - len(tokens) : len(self._rows)] = tokens

    def advance(self) -> CacheView:
        """Reserve room for one more token in every row, and return the tensors for that decoding step.

        It runs no model: the caller must run the step, which writes the keys and values.
        """
        if grown := self._grown():
            self._resize(grown)
        sizes, live = self._sizes, len(self._rows)
        # A row of padding writes only to its own slot, and is in no prompt's `members`, so no live row reads it.
        places = np.zeros((4, sizes.slots if self._bucketed else live), np.int64)
        places.T[:live] = [
            (row.prompt, row.index_in_group, len(self._prompts[row.prompt].tokens), row.length) for row in self._rows
        ]
        prompt, index_in_group, _, column = places[:, :live]
        members = np.zeros((sizes.prompts, sizes.group_size), np.int64)
        members[prompt, index_in_group] = range(live)
        self._places, self._members = upload(places, self._places), upload(members, self._members)
        for row in self._rows:
            row.length += 1
        columns = range(sizes.capacity) if self._bucketed else range(column.min(), column.max() + 1)
        tokens = self._tokens[: places.shape[1]]
        return CacheView(tokens, self._places, self._members, self._own, self._shared, self._recurrent, columns)

    def replace_with_last(self, row: int) -> None:
        """Remove the row at index `row` by moving the last row into its slot."""
        last = self._rows.pop()
        if row < len(self._rows):
            for states in self._own.values():
                states[:, row, :, : last.length] = states[:, len(self._rows), :, : last.length]
            for states in (self._tokens, *self._recurrent.values()):
                states[row] = states[len(self._rows)]
            self._rows[row] = last

    def _next_capacity(self, max_tokens: int) -> int:
        """Return the tokens to allocate per row so that the longest row's next token fits, at most `max_tokens`."""
        longest = max((row.length for row in self._rows), default=0)
        return min((longest // GROWTH_TOKENS + 1) * GROWTH_TOKENS, max_tokens)

    def _grown(self) -> _Sizes | None:
        """Return the sizes that the next step needs, or None if the present ones will do."""
        if (capacity := self._next_capacity(self._max_tokens)) <= self._sizes.capacity:
            return None
        return self._rounded(self._sizes._replace(slots=len(self._rows), capacity=capacity))

    def _sizes_for(self, prompts: Sequence[TokenIds]) -> _Sizes:
        """Return the sizes to allocate for rows with these prompts."""
        groups, capacity = Counter(tokens.tobytes() for tokens in prompts), self._next_capacity(self._max_tokens)
        least = self._rounded(_Sizes(len(prompts), capacity, len(groups), max(map(len, prompts)), max(groups.values())))
        kept = _Sizes(*map(max, least, self._sizes))
        is_cheap = sum(self._bytes(kept)) - sum(self._bytes(least)) <= SPARE_BYTES
        return kept if self._bucketed and is_cheap and self._can_refill(kept) else least

    def _rounded(self, sizes: _Sizes) -> _Sizes:
        if not self._bucketed:
            return sizes
        slots, capacity, prompts, prompt_capacity, group_size = sizes
        capacity, prompt_capacity = (_round_up(size, ALIGNED_TOKENS) for size in (capacity, _bucket(prompt_capacity)))
        return _Sizes(_bucket(slots), capacity, _bucket(prompts), prompt_capacity, _bucket(group_size))

    def _bytes(self, sizes: _Sizes) -> tuple[int, int]:
        """Return the bytes of the rows' cache and of the prompts'."""
        own = sizes.slots * (sizes.capacity * self._token_bytes + self._state_bytes)
        return own, sizes.prompts * (sizes.prompt_capacity * self._token_bytes + self._state_bytes)

    def _can_refill(self, sizes: _Sizes) -> bool:
        # The new prompts' cache is filled from the old one, and must leave as much memory for the next refill.
        own, shared = self._bytes(sizes)
        return own + shared + max(shared, self._bytes(self._sizes)[1]) <= self._max_bytes

    def _resize(self, sizes: _Sizes) -> None:
        """Take on `sizes`, and reallocate the rows' cache one layer at a time, so that only one layer exists twice."""
        old, self._sizes, rows = self._sizes, sizes, len(self._rows)
        if (sizes.slots, sizes.capacity) != (old.slots, old.capacity):
            live = slice(None), slice(rows), slice(None), slice(min(sizes.capacity, old.capacity))
            for layer, before in self._own.items():
                self._own[layer] = _allocate(before, sizes.slots, sizes.capacity)
                self._own[layer][live] = before[live]
        if sizes.slots != old.slots:
            self._tokens = _with_slots(self._tokens[:rows], sizes.slots)
            for key, before in self._recurrent.items():
                self._recurrent[key] = _with_slots(before[:rows], sizes.slots)

    def _rebuild_prompts(self, prompts: Sequence[TokenIds]) -> list[int]:
        """Rebuild the prompt cache to hold just `prompts`, prefilling the new ones, and return each one's index.

        The keys and values of evicted prompts are still reused as prefixes.
        """
        keys = [tokens.tobytes() for tokens in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        known, before = {prompt.tokens.tobytes(): prompt for prompt in self._prompts}, self._shared
        self._prompts = [CachedPrompt(tokens) for tokens in distinct.values()]
        shape = self._sizes.prompts, self._sizes.prompt_capacity
        self._keep_prompts_in({layer: _allocate(own, *shape) for layer, own in self._own.items()})
        for key, prompt in zip(distinct, self._prompts, strict=True):
            if key in known:
                for layer, view in prompt.states.items():
                    view.copy_(known[key].states[layer])
                prompt.recurrent_state, prompt.last_hidden = known[key].recurrent_state, known[key].last_hidden
        fresh = [prompt for prompt in self._prompts if prompt.last_hidden is None]
        prefill(self._backbone, fresh, list(known.values()), self._prefill_tokens)
        if self._bucketed and before and all(before[layer].shape == new.shape for layer, new in self._shared.items()):
            # A CUDA graph reads the old addresses.
            self._keep_prompts_in({layer: before[layer].copy_(new) for layer, new in self._shared.items()})
        indices = {key: index for index, key in enumerate(distinct)}
        return [indices[key] for key in keys]

    def _keep_prompts_in(self, shared: dict[int, Tensor]) -> None:
        self._shared = shared
        for index, prompt in enumerate(self._prompts):
            prompt.states = {layer: states[:, index, :, : len(prompt.tokens)] for layer, states in shared.items()}


def upload(values: np.ndarray, buffer: Tensor) -> Tensor:
    """Copy `values` to the device without waiting for it, into `buffer` if that has their shape. Return the copy."""
    uploaded = to_device(values, buffer.device, values.dtype)
    return buffer.copy_(uploaded) if buffer.shape == uploaded.shape else uploaded


def _bucket(size: int) -> int:
    """Round `size` up by less than a quarter, to one of four sizes between two powers of two."""
    return _round_up(size, 1 << max(0, size.bit_length() - 3))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _allocate(states: Tensor, entries: int, tokens: int) -> Tensor:
    """Allocate a layer's cache with the heads of `states`. It is zeroed, since a weight of 0 would not hide a NaN."""
    return states.new_zeros(2, entries, states.shape[-3], tokens, states.shape[-1])


def _with_slots(rows: Tensor, slots: int) -> Tensor:
    """Return a copy of `rows` that is padded with zeros to `slots` rows."""
    padded = rows.new_zeros(slots, *rows.shape[1:])
    padded[: len(rows)] = rows
    return padded
