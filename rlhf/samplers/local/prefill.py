"""Computes prompts' keys and values for the local engine. A prefix that is in the cache already is only copied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlhf.models.attention import Attention
from rlhf.models.families import family_of
from rlhf.models.packing import to_device
from rlhf.models.prefix_tree import sort_by_prefix
from rlhf.models.recurrence import Recurrence
from rlhf.samplers.local.carried import Carried, Continuations
from rlhf.samplers.local.scores import attention_scores
from rlhf.types import TokenIds

QUERIES_AT_ONCE = 512  # bounds the mask, and the work that it hides
LEAST_STEM = 16  # a shorter shared prefix is not worth a recurrent state of its own


@dataclass(eq=False)
class CachedPrompt:
    tokens: TokenIds
    states: dict[int, Tensor] = field(default_factory=dict)  # by layer: key or value, key heads, tokens, head size
    carried: Carried = field(default_factory=dict)  # after the last token
    last_hidden: Tensor | None = None  # once it is computed


@dataclass(frozen=True)
class _Suffix:
    """A prompt's tokens from `start` on. Those before are the `donor`'s too."""

    prompt: CachedPrompt
    start: int
    donor: CachedPrompt

    @property
    def tokens(self) -> TokenIds:
        return self.prompt.tokens[self.start :]


def hidden_states(
    backbone: Any, tokens: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence
) -> Tensor:
    mixers = {"attention": attention} | ({"recurrence": recurrence} if family_of(backbone.config).recurrent else {})
    output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **mixers)
    return output.last_hidden_state[0]


def prefill(backbone: Any, fresh: Sequence[CachedPrompt], known: Sequence[CachedPrompt], budget: int) -> None:
    """Fills in the `fresh` prompts, packed up to `budget` tokens per pass."""
    packed: list[_Suffix] = []
    size = 0
    for suffix in (_after_whole_prompts if family_of(backbone.config).recurrent else _suffixes)([*known, *fresh]):
        if packed and size + len(suffix.tokens) > budget:
            _compute(backbone, packed)
            packed, size = [], 0
        packed.append(suffix)
        size += len(suffix.tokens)
    if packed:
        _compute(backbone, packed)


def _suffixes(prompts: Sequence[CachedPrompt]) -> Iterator[_Suffix]:
    """Of the fresh prompts, each after its donor. In sorted order, the best donor is the nearest on one side."""
    order, overlaps = sort_by_prefix([prompt.tokens for prompt in prompts])
    ordered = [prompts[index] for index in order]
    suffixes = []
    after, shared_after = ordered[-1], 0  # the next known prompt
    for place, prompt in reversed(list(enumerate(ordered))):
        if prompt.last_hidden is None:
            shared = max(overlaps[place], shared_after)
            donor = ordered[place - 1] if shared == overlaps[place] else after
            suffixes.append(_Suffix(prompt, min(shared, len(prompt.tokens) - 1), donor))  # the last gives the logits
            shared_after = min(shared_after, overlaps[place])
        else:
            after, shared_after = prompt, overlaps[place]
    return reversed(suffixes)


def _after_whole_prompts(prompts: Sequence[CachedPrompt]) -> Iterator[_Suffix]:
    """A recurrent state is known only at a prompt's end. So each prefix that fresh prompts share becomes a prompt."""
    fresh = [prompt.tokens for prompt in prompts if prompt.last_hidden is None]
    stems = (
        fresh[index][:shared] for index, shared in zip(*sort_by_prefix(fresh), strict=True) if shared >= LEAST_STEM
    )
    distinct = {stem.tobytes(): CachedPrompt(stem) for stem in stems} | {one.tokens.tobytes(): one for one in prompts}
    everyone = list(distinct.values())
    suffixes, prefixes = [], list[CachedPrompt]()  # of the prompt at hand
    for index, shared in zip(*sort_by_prefix([prompt.tokens for prompt in everyone]), strict=True):
        prompt, prefixes = everyone[index], [prefix for prefix in prefixes if len(prefix.tokens) <= shared]
        if prompt.last_hidden is None:
            donor = prefixes[-1] if prefixes else prompt
            suffixes.append(_Suffix(prompt, len(donor.tokens) if prefixes else 0, donor))
        prefixes.append(prompt)
    needed = set(prompts)  # a stem is not, if its prompts go on from earlier turns
    for suffix in reversed(suffixes):
        if suffix.prompt in needed:
            needed.add(suffix.donor)
    return (suffix for suffix in suffixes if suffix.prompt in needed)


def _compute(backbone: Any, suffixes: list[_Suffix]) -> None:
    lengths = [len(suffix.tokens) for suffix in suffixes]

    def attend(
        query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None,
        softcap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        both, outputs = torch.cat([key, value]).transpose(1, 2), []
        for suffix, queries, own in zip(suffixes, query[0].split(lengths), both.split(lengths, 2), strict=True):
            prompt, start = suffix.prompt, suffix.start
            if (states := prompt.states.get(layer)) is None:
                states = prompt.states[layer] = own.new_empty(*own.shape[:2], len(prompt.tokens), own.shape[3])
            states[:, :, start:] = own
            if start:
                states[:, :, :start] = suffix.donor.states[layer][:, :, :start]
            for index, part in enumerate(queries.split(QUERIES_AT_ONCE)):
                outputs.append(_attend(part, start + index * QUERIES_AT_ONCE, states, scale, window, softcap, sinks))
        return torch.cat(outputs)[None]

    recurrence = Continuations(
        [(s.donor.carried if s.start else {}, len(s.tokens), s.prompt.carried) for s in suffixes]
    )
    tokens = np.concatenate([suffix.tokens for suffix in suffixes])
    positions = np.concatenate([np.arange(suffix.start, len(suffix.prompt.tokens)) for suffix in suffixes])
    hidden = hidden_states(
        backbone, to_device(tokens, backbone.device), to_device(positions, backbone.device), attend, recurrence
    )
    for suffix, last in zip(suffixes, hidden[to_device(np.cumsum(lengths) - 1, backbone.device)], strict=True):
        suffix.prompt.last_hidden = last


def _attend(
    queries: Tensor,
    start: int,
    states: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`queries` are [tokens, heads, head size], from position `start` on."""
    count, heads, size = queries.shape
    key_heads, first, end = states.shape[1], max(0, start + 1 - window) if window else 0, start + count
    # The heads that share a key head become more queries of it, as not every kernel takes both them and a mask.
    folded = queries.transpose(0, 1).reshape(1, key_heads, -1, size)
    positions = torch.arange(first, end, device=queries.device)
    behind = positions[-count:, None] - positions
    visible = (behind >= 0) & (behind < window) if window else behind >= 0
    keys, values = states[:, None, :, first:end]
    visible = visible.repeat(heads // key_heads, 1)
    if not softcap and sinks is None:
        output = scaled_dot_product_attention(folded, keys, values, visible, scale=scale)
    else:
        scores = attention_scores(folded, keys, scale, softcap).masked_fill_(~visible, -torch.inf)
        output = (scores.softmax(3).to(values.dtype) @ values).view(heads, count, size)
        if sinks is not None:
            output *= torch.sigmoid(scores.logsumexp(3).view(heads, count) - sinks[:, None])[..., None]
    return output.reshape(heads, count, size).transpose(0, 1)
