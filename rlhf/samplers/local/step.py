"""One decoding step as a function of tensors: the backbone, the head, drawing each row's token and feeding it back.

A step reads no tensor on the host and copies none from it, so a CUDA graph can record it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.models.heads import soft_capped
from rlhf.samplers.local.attention import CacheView

GREEDY = "greedy"
Rule = tuple[int | None, float] | str  # a top-k and a top-p, or GREEDY
UNFILTERED: Rule = (None, 1.0)


class Decoder(NamedTuple):
    """A model to decode from."""

    backbone: Any
    head: nn.Module
    logit_divisor: float
    logit_cap: float | None


class Draws(NamedTuple):
    """How each row's next token is drawn."""

    table: Tensor  # float64 [3, rows]: a uniform draw, a temperature that is not 0, and an index in `rules`
    rules: tuple[Rule, ...]


class Step(NamedTuple):
    """The inputs of one decoding step."""

    decoder: Decoder
    cache: CacheView
    draws: Draws

    def run(self) -> Tensor:
        """Sample each row's token, and store it as the next input. Return tokens and logprobs, as float64 [2, rows]."""
        drawn = draw_tokens(self.decoder, self.cache.hidden_states(self.decoder.backbone), self.draws)
        self.cache.tokens.copy_(drawn[0])
        return drawn

    def overwritten(self) -> list[Tensor]:
        """Return the tensors that must be restored to run this step again. Its keys and values are just rewritten."""
        return [self.cache.tokens, *self.cache.recurrent.values()]

    def signature(self) -> object:
        """Return the addresses, shapes and sampling rules that must stay equal to reuse this step's CUDA graph."""
        layout = [(tensor.data_ptr(), tensor.shape) for tensor in (*self.cache.tensors(), self.draws.table)]
        return layout, self.cache.columns, self.draws.rules


def draw_tokens(decoder: Decoder, hidden: Tensor, draws: Draws) -> Tensor:
    """Draw a token for each row of `hidden`. Return the tokens and their logprobs, as float64 [2, rows]."""
    uniform, temperature, rule_index = draws.table[:, :, None]
    logits = soft_capped(decoder.head(hidden), decoder.logit_cap)
    logprobs = logits.div_((decoder.logit_divisor * temperature).to(logits.dtype)).log_softmax(1)
    for index, rule in enumerate(draws.rules):
        if not isinstance(rule, str) and rule != UNFILTERED:
            logprobs = torch.where(rule_index == index, apply_top_k_top_p(logprobs, *rule), logprobs)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    if GREEDY in draws.rules:
        tokens = torch.where(rule_index == draws.rules.index(GREEDY), logprobs.argmax(1, keepdim=True), tokens)
    return torch.stack([tokens[:, 0].double(), logprobs.gather(1, tokens)[:, 0].double()])


def apply_top_k_top_p(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Filter `logprobs`, [rows, vocabulary], by top-k and then top-p, and renormalize. Ties with the k-th stay."""
    if top_k and top_k < logprobs.shape[1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ranked, order = logprobs.sort(descending=True, stable=True)
        probabilities = ranked.softmax(1, dtype=torch.float64)
        is_beyond = probabilities.cumsum(1) - probabilities >= top_p  # the likelier tokens reach top_p without it
        logprobs = logprobs.scatter(1, order, ranked.masked_fill(is_beyond, -math.inf))
    return logprobs.log_softmax(1)
