"""The local engine's prefill: it computes prompts' keys, values and recurrent states, and copies cached prefixes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlhf.models.families import family_of
from rlhf.models.heads import soft_capped
from rlhf.models.kernels.attention import Attention
from rlhf.models.kernels.recurrence import Convolution, DeltaRule, Recurrence
from rlhf.models.packing import to_device
from rlhf.models.prefix_tree import sort_by_prefix
from rlhf.types import TokenIds

QUERIES_AT_ONCE = 512  # bounds the size of the causal mask, and the work wasted on masked pairs
MIN_SHARED_PREFIX = 16  # a shorter shared prefix is not worth a recurrent state of its own

RecurrentState = dict[tuple[int, str], Tensor]  # one sequence's, by (layer, "inputs" or "state")


@dataclass(eq=False)
class CachedPrompt:
    """A prompt's tokens, with the keys, values and recurrent state that its prefill computes."""

    tokens: TokenIds
    states: dict[int, Tensor] = field(default_factory=dict)  # by layer: [key or value, key heads, tokens, head size]
    recurrent_state: RecurrentState = field(default_factory=dict)  # convolution inputs and delta-rule state
    last_hidden: Tensor | None = None  # the last token's hidden state; None until the prompt is prefilled


@dataclass(frozen=True)
class _Suffix:
    """The tokens of a prompt from `start` on, which must be computed. Earlier ones are copied from `prefix_source`."""

    prompt: CachedPrompt
    start: int
    prefix_source: CachedPrompt

    @property
    def tokens(self) -> TokenIds:
        return self.prompt.tokens[self.start :]


def hidden_states(
    backbone: Any, tokens: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence
) -> Tensor:
    """Run the backbone on one row of tokens with the given attention and recurrence, and return [tokens, hidden]."""
    mixers: dict[str, Any] = {"attention": attention}
    if family_of(backbone.config).recurrent:
        mixers["recurrence"] = recurrence
    output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **mixers)
    return output.last_hidden_state[0]


def prefill(backbone: Any, fresh: Sequence[CachedPrompt], known: Sequence[CachedPrompt], budget: int) -> None:
    """Compute the keys, values and last hidden state of each `fresh` prompt, in place.

    A prefix that it shares with a `known` or another fresh prompt is copied. Prompts are packed into passes of up to
    `budget` tokens, and a longer one runs alone.
    The `known` prompts must have been prefilled already.
    """
    packed: list[_Suffix] = []
    size = 0
    find_suffixes = _recurrent_suffixes if family_of(backbone.config).recurrent else _suffixes
    for suffix in find_suffixes([*known, *fresh]):
        if packed and size + len(suffix.tokens) > budget:
            _run_pass(backbone, packed)
            packed, size = [], 0
        packed.append(suffix)
        size += len(suffix.tokens)
    if packed:
        _run_pass(backbone, packed)


def _suffixes(prompts: Sequence[CachedPrompt]) -> Iterator[_Suffix]:
    """Return the suffix to compute for each prompt that is not yet prefilled, each after its prefix's source.

    In sorted order, the longest available prefix is that of the previous prompt or of the next prefilled one.
    """
    order, overlaps = sort_by_prefix([prompt.tokens for prompt in prompts])
    ordered = [prompts[index] for index in order]
    suffixes = []
    after, shared_after = ordered[-1], 0  # the next known prompt
    for place, prompt in reversed(list(enumerate(ordered))):
        if prompt.last_hidden is None:
            shared = max(overlaps[place], shared_after)
            prefix_source = ordered[place - 1] if shared == overlaps[place] else after
            start = min(shared, len(prompt.tokens) - 1)  # the last token is always computed, for its logits
            suffixes.append(_Suffix(prompt, start, prefix_source))
            shared_after = min(shared_after, overlaps[place])
        else:
            after, shared_after = prompt, overlaps[place]
    return reversed(suffixes)


def _recurrent_suffixes(prompts: Sequence[CachedPrompt]) -> Iterator[_Suffix]:
    """Return the suffixes to compute for a recurrent model, which can only continue from the end of a whole prompt.

    Its state is kept nowhere else, so each long prefix that new prompts share is prefilled as a prompt of its own.
    """
    fresh = [prompt.tokens for prompt in prompts if prompt.last_hidden is None]
    shared_prefixes = (
        fresh[index][:shared]
        for index, shared in zip(*sort_by_prefix(fresh), strict=True)
        if shared >= MIN_SHARED_PREFIX
    )
    distinct = {tokens.tobytes(): CachedPrompt(tokens) for tokens in shared_prefixes}
    distinct |= {prompt.tokens.tobytes(): prompt for prompt in prompts}
    candidates = list(distinct.values())
    suffixes, prefixes = [], list[CachedPrompt]()  # `prefixes` are the prompts that the current one starts with
    for index, shared in zip(*sort_by_prefix([prompt.tokens for prompt in candidates]), strict=True):
        prompt, prefixes = candidates[index], [prefix for prefix in prefixes if len(prefix.tokens) <= shared]
        if prompt.last_hidden is None:
            prefix_source = prefixes[-1] if prefixes else prompt
            suffixes.append(_Suffix(prompt, len(prefix_source.tokens) if prefixes else 0, prefix_source))
        prefixes.append(prompt)
    needed = set(prompts)  # a shared prefix is skipped if its prompts continue from cached earlier turns
    for suffix in reversed(suffixes):
        if suffix.prompt in needed:
            needed.add(suffix.prefix_source)
    return (suffix for suffix in suffixes if suffix.prompt in needed)


def _run_pass(backbone: Any, suffixes: list[_Suffix]) -> None:
    """Run one forward pass over the packed `suffixes`, and store the results in their prompts."""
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
                states[:, :, :start] = suffix.prefix_source.states[layer][:, :, :start]
            for index, part in enumerate(queries.split(QUERIES_AT_ONCE)):
                outputs.append(_attend(part, start + index * QUERIES_AT_ONCE, states, scale, window, softcap, sinks))
        return torch.cat(outputs)[None]

    recurrence = _PrefillRecurrence(suffixes)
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
    """Return causal attention of `queries`, [tokens, heads, head size] from position `start` on, over a prompt.

    `states` holds the prompt's keys and values, as [key or value, key heads, tokens, head size].
    """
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


class _PrefillRecurrence:
    """The `Recurrence` of a prefill pass: it runs each packed suffix from its prefix's state, and stores the result."""

    def __init__(self, suffixes: Sequence[_Suffix]) -> None:
        self._lengths = [len(suffix.tokens) for suffix in suffixes]
        # Each suffix's initial state, which is empty at a prompt's start, and the dict that receives its final state.
        self._states = [
            (suffix.prefix_source.recurrent_state if suffix.start else {}, suffix.prompt.recurrent_state)
            for suffix in suffixes
        ]

    def convolve(self, inputs: Tensor, weight: Tensor, convolution: Convolution, layer: int) -> Tensor:
        outputs, zeros = [], inputs.new_zeros(weight.shape[1] - 1, inputs.shape[1])
        for (before, after), own in zip(self._states, inputs.split(self._lengths), strict=True):
            read = torch.cat([before.get((layer, "inputs"), zeros), own])
            after[layer, "inputs"] = read[len(own) :].clone()
            outputs.append(convolution(read[None], weight)[0, -len(own) :])
        return torch.cat(outputs)

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule, layer: int) -> Tensor:
        outputs, parts = [], (tensor[None].split(self._lengths, dim=1) for tensor in inputs)
        for (before, after), *own in zip(self._states, *parts, strict=True):
            output, state = rule(own, before[layer, "state"][None] if before else None)
            after[layer, "state"] = state[0]
            outputs.append(output[0])
        return torch.cat(outputs)


def attention_scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Return scaled, soft-capped float32 scores of [batch, key heads, queries, keys].

    Both inputs are [batch, key heads, tokens, head size]. Qwen2.5's keys and queries reach 175 and 69, so its scores
    are in the thousands and differ by units. Bfloat16 can hold neither those scores nor the scaled queries closely
    enough, so the product is float32 and is scaled afterwards.
    """
    if queries.dtype == torch.bfloat16 and _has_mixed_product(queries.device):
        products = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        products = products.unflatten(0, queries.shape[:2])
    else:
        products = queries.float() @ keys.float().mT
    return soft_capped(products.mul_(scale), softcap)


@functools.cache
def _has_mixed_product(device: torch.device) -> bool:
    """Return True if the device multiplies bfloat16 matrices straight into float32, as cuBLAS does from Ampere on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
