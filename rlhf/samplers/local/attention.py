"""The attention and the recurrence of one decoding step, over tensors that the local engine's cache has allocated.

Nothing here reads a tensor on the host or copies one from it, so a CUDA graph can record all of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.models.kernels.recurrence import Convolution, DeltaRule
from rlhf.samplers.local.prefill import attention_scores, hidden_states

MASKED = -1e30  # finite, so that a prompt wholly outside a sliding window gets weight 0 and not NaN

RowStates = dict[tuple[int, str], Tensor]  # a `RecurrentState` with a first dimension of rows


class CacheView(NamedTuple):
    """The tensors of the cache that one decoding step reads and writes. Its rows may include padding."""

    tokens: Tensor  # [rows]: what each row is fed
    places: Tensor  # [4, rows]: each row's prompt, index in its group, prompt's length, and column for the new key
    members: Tensor  # [prompts, group size]: each prompt's rows, padded with row 0
    own: dict[int, Tensor]  # by layer: [key or value, rows or more, key heads, tokens, head size]
    shared: dict[int, Tensor]  # by layer: [key or value, prompts, key heads, tokens, head size]
    recurrent: RowStates
    columns: range  # it holds every row's column

    def tensors(self) -> list[Tensor]:
        by_layer = *self.own.values(), *self.shared.values(), *self.recurrent.values()
        return [self.tokens, self.places, self.members, *by_layer]

    def hidden_states(self, backbone: Any) -> Tensor:
        """Feed each row its token, store its keys, values and recurrent state, and return [rows, hidden]."""
        positions = self.places[2] + self.places[3]
        return hidden_states(backbone, self.tokens, positions, _Attention(self), _Recurrence(self.recurrent))


class _Attention:
    """The `Attention` of decoding: each row attends over its prompt and its own tokens.

    A prompt's rows read its keys in one product. The prompt then counts as one more key of each row, whose score is the
    log-sum-exp of its own.
    """

    def __init__(self, view: CacheView) -> None:
        self._view = view
        self._rows = torch.arange(len(view.tokens), device=view.tokens.device)
        self._prompt, self._index_in_group, self._prompt_length, self._column = view.places
        # Layers of one kind share these.
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        _, rows, heads, size = key.shape
        own, (prompt_keys, prompt_values) = self._view.own[layer], self._view.shared[layer]
        own[:, self._rows, :, self._column] = torch.stack([key[0], value[0]], 1)
        prompts, _, prompt_tokens, _ = prompt_keys.shape
        first, end = max(0, self._view.columns.start + 1 - window) if window else 0, self._view.columns.stop
        own_keys, own_values = own[:, :rows, :, first:end]
        if window not in self._masks:
            self._masks[window] = self._prompt_mask(prompt_tokens, window), self._own_mask(first, end, window)
        if heads not in self._orders:
            self._orders[heads] = self._order(heads)
        (prompt_mask, own_mask), (by_prompt, by_row) = self._masks[window], self._orders[heads]
        ratio = query.shape[2] // heads

        def to_rows(grouped: Tensor, width: int) -> Tensor:
            return grouped.view(-1, ratio, width).index_select(0, by_row).view(rows, heads, ratio, width)

        queries = query.reshape(rows, heads, ratio, size)
        grouped = queries.flatten(0, 1).index_select(0, by_prompt).view(prompts, heads, -1, size)
        scores = attention_scores(grouped, prompt_keys, scale, softcap)
        scores.view(prompts, heads, -1, ratio, prompt_tokens).add_(prompt_mask)
        weights = scores.softmax(3)
        from_prompt = to_rows(weights.to(key.dtype) @ prompt_values, size)
        prompt_lse = to_rows(scores.amax(3).sub_(weights.amax(3).log_()), 1)

        columns = [attention_scores(queries, own_keys, scale, softcap).add_(own_mask), prompt_lse]
        if sinks is not None:
            columns.append(sinks.view(heads, ratio, 1).expand(rows, -1, -1, -1))
        shares, count = torch.cat(columns, 3).softmax(3), end - first
        output = shares[..., :count].to(key.dtype) @ own_values
        return output.addcmul_(shares[..., count : count + 1], from_prompt).view(1, rows, -1, size)

    def _prompt_mask(self, tokens: int, window: int | None) -> Tensor:
        """Return the additive mask over the prompts' keys, as [prompts, 1, group size, 1, tokens]."""
        members = self._view.members[:, :, None]
        behind_end = self._prompt_length[members] - torch.arange(tokens, device=members.device)
        visible = behind_end > 0
        if window:
            visible &= behind_end + self._column[members] < window
        return torch.where(visible, 0.0, MASKED)[:, None, :, None]

    def _own_mask(self, first: int, end: int, window: int | None) -> Tensor:
        """Return the additive mask over the rows' own keys from `first` to `end`, as [rows, 1, 1, tokens]."""
        behind = self._column[:, None] - torch.arange(first, end, device=self._column.device)
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        return torch.where(visible, 0.0, MASKED)[:, None, None]

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return the indices that reorder a flat [rows, heads] as [prompts, heads, group size], and the reverse."""
        head, members = torch.arange(heads, device=self._rows.device), self._view.members
        by_prompt = members[:, None] * heads + head[:, None]
        by_row = (self._prompt[:, None] * heads + head) * members.shape[1] + self._index_in_group[:, None]
        return by_prompt.flatten(), by_row.flatten()


class _Recurrence:
    """The `Recurrence` of decoding: token i of a call advances the state of row i, in place."""

    def __init__(self, states: RowStates) -> None:
        self._states = states

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        before = self._states[layer, "inputs"][: len(inputs)]
        read = torch.cat([before, inputs[:, None]], dim=1)
        before.copy_(read[:, 1:])
        return convolution(read, weight)[:, -1]

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        states = self._states[layer, "state"][: len(inputs[0])]
        output, after = rule([tensor[:, None] for tensor in inputs], states)
        states.copy_(after)
        return output[:, 0]
