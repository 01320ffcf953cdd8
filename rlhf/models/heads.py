"""Output heads, which map the hidden state that predicts each sampled token to that token's outputs.

A head returns one float32 matrix, and `name_outputs` names its columns afterwards. ZeRO-3 hooks each tensor that a
module returns, so ranks whose losses read different outputs would otherwise gather weights out of step.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.kernels.compiling import fused
from rlhf.models.kernels.linear import product
from rlhf.models.lora.tokens import TrainedTokens

CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**28}  # logits that exist at a time, whatever the number of tokens


@dataclass(frozen=True)
class HeadOptions:
    """What a pass wants of the logprob head, beside each sampled token's logprob and its entropy."""

    entropy_gradient: bool = False  # the loss may read the entropy
    marks_likeliest: bool = False  # in place of the entropy: 1 where no token is likelier than the sampled one
    top_k: int = 0  # the ids and logprobs of this many likeliest tokens


PLAIN = HeadOptions()


class LogprobHead(nn.Module):
    """Computes logprobs and entropies, with the logits of only a chunk of tokens in memory at a time.

    All chunks run inside one call, because ZeRO-3 needs equal calls on all ranks.
    """

    trained_tokens: TrainedTokens | None = None
    token_rows: nn.Parameter  # of the trained tokens, in place of their rows in `weight`

    def __init__(self, weight: nn.Parameter, temperature: float, cap: float | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.temperature, self.cap = temperature, cap
        self.compiled = weight.is_cuda

    def forward(
        self, hidden: Tensor, targets: Tensor, options: HeadOptions = PLAIN, candidates: Tensor | None = None
    ) -> Tensor:
        """Return [tokens, 2 + K + 2·top_k]: target logprob, entropy, candidates' logprobs, top logprobs, top ids.

        `targets` is [tokens] and `candidates` is [tokens, K]. With `options.marks_likeliest`, the second column is
        instead 1 where no token is likelier than the target, and else 0.
        """
        ids = rows = None
        if self.trained_tokens and self.trained_tokens.enabled:
            ids, rows = self.trained_tokens.index(hidden.device), self.token_rows
        targets = targets[:, None] if candidates is None else torch.cat([targets[:, None], candidates], dim=1)
        return _ChunkedLogprobs.apply(hidden, self.weight, rows, ids, targets, options, self)

    def name_outputs(self, rows: Tensor, options: HeadOptions) -> dict[str, Tensor]:
        """Split the result of `forward` into named outputs."""
        top_k = options.top_k
        own, candidates, top_logprobs, top_tokens = rows.split([2, rows.shape[1] - 2 - 2 * top_k, top_k, top_k], dim=1)
        logprobs, second = own.unbind(1)
        return {
            "logprobs": logprobs,
            "is_likeliest" if options.marks_likeliest else "entropy": second,
            "candidate_logprobs": candidates,
            "top_logprobs": top_logprobs,
            "top_tokens": top_tokens,  # float32 holds every id below 2**24 exactly
        }


class ValueHead(nn.Module):
    """Computes one number for each token: a critic's value, or a reward model's score."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, hidden: Tensor, *_: Any) -> Tensor:
        return hidden.float() @ self.weight.float().t()

    def name_outputs(self, rows: Tensor, options: HeadOptions) -> dict[str, Tensor]:
        return {"values": rows[:, 0]}


class _ChunkedLogprobs(torch.autograd.Function):
    """The head's forward and backward pass. The backward reuses the last chunk's logits, and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, token_rows: Any, ids: Any, targets: Tensor, options: Any, head: Any
    ) -> Tensor:
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(max(0, end - rows), end) for end in range(len(hidden), 0, -rows)]
        ctx.head, ctx.options = head, options
        summarize = fused(_summarize_likeliest if options.marks_likeliest else _summarize, head.compiled)
        width = 1 + targets.shape[1] + 2 * options.top_k
        outputs = hidden.new_empty(len(hidden), width, dtype=torch.promote_types(hidden.dtype, torch.float32))
        for chunk in reversed(ctx.chunks):
            ctx.logits = None  # freed before the next are made
            ctx.logits = _logits(hidden[chunk], weight, token_rows, ids)
            for part in _parts(ctx.logits):
                logits, wanted, settings = ctx.logits[part], targets[chunk][part], (head.temperature, head.cap)
                outputs[chunk][part, :2] = summarize(logits, wanted[:, :1], *settings)
                if width > 2:
                    outputs[chunk][part, 2:] = _other_logprobs(logits, wanted[:, 1:], options.top_k, *settings)
                del logits
        if options.top_k:  # their logprobs follow the candidates', and take their gradient in the same way
            targets = torch.cat([targets, outputs[:, -options.top_k :].to(targets.dtype)], dim=1)
        ctx.save_for_backward(hidden, weight, token_rows, ids, targets)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, token_rows, ids, targets = ctx.saved_tensors
        head, for_hidden = ctx.head, torch.empty_like(hidden)
        gradient = gradient[:, : 1 + targets.shape[1]]
        # On a GPU the entropy's term fuses into the same kernel, and looking at its gradient would stall the host.
        with_entropy = ctx.options.entropy_gradient and (gradient.is_cuda or bool(gradient[:, 1].any()))
        for_weight: Tensor | None = None
        for_rows: Any = None if ids is None else gradient.new_zeros(token_rows.shape)
        for index, chunk in enumerate(ctx.chunks):
            logits, ctx.logits = _logits(hidden[chunk], weight, token_rows, ids) if index else ctx.logits, None
            of_logits = fused(_logit_gradient, head.compiled)
            settings = head.temperature, head.cap, with_entropy
            if logits.is_cuda:  # in one part, which needs no copying back
                logits = of_logits(logits, targets[chunk], gradient[chunk], *settings)
            else:
                for part in _parts(logits):
                    logits[part] = of_logits(logits[part], targets[chunk][part], gradient[chunk][part], *settings)
            if ids is None:
                for_hidden[chunk] = product(logits, weight.t())
            else:
                of_tokens = logits[:, ids].to(gradient.dtype)
                through_weight = product(logits.index_fill_(1, ids, 0), weight.t())
                for_hidden[chunk] = through_weight + of_tokens @ token_rows.to(gradient.dtype)
                for_rows += of_tokens.t() @ hidden[chunk].to(gradient.dtype)
            if ctx.needs_input_grad[1]:
                # On a CPU it is this way round so that the logits are not copied.
                share = logits.t() @ hidden[chunk] if logits.is_cuda else product(hidden[chunk].t(), logits.t()).t()
                for_weight = share.to(gradient.dtype) if for_weight is None else for_weight.add_(share)
            del logits
        if ctx.needs_input_grad[1]:
            for_weight = torch.zeros_like(weight) if for_weight is None else for_weight.to(weight.dtype)
        return for_hidden, for_weight, None if ids is None else for_rows.to(token_rows.dtype), None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, token_rows: Tensor, ids: Tensor | None) -> Tensor:
    """Compute the logits, with `token_rows` in place of the rows `ids` of `weight`."""
    logits = product(hidden, weight)
    return logits if ids is None else logits.index_copy_(1, ids, product(hidden, token_rows))


def _summarize(logits: Tensor, targets: Tensor, temperature: float, cap: float | None) -> Tensor:
    """Return each target's logprob and the entropy, as [tokens, 2]."""
    logprobs = _log_softmax(soft_capped(logits, cap), temperature)
    return torch.stack([logprobs.gather(1, targets)[:, 0], -(logprobs.exp() * logprobs).sum(1)], dim=1)


def _summarize_likeliest(logits: Tensor, targets: Tensor, temperature: float, cap: float | None) -> Tensor:
    """Return each target's logprob, and 1 if no token is likelier, as [tokens, 2]."""
    logprobs = _log_softmax(soft_capped(logits, cap), temperature)
    own = logprobs.gather(1, targets)[:, 0]
    return torch.stack([own, (own == logprobs.amax(1)).to(own.dtype)], dim=1)


def _other_logprobs(logits: Tensor, candidates: Tensor, top_k: int, temperature: float, cap: float | None) -> Tensor:
    """Return the candidates' logprobs, then the `top_k` greatest logprobs, then their token ids, side by side."""
    logprobs = _log_softmax(soft_capped(logits, cap), temperature)
    top = logprobs.topk(top_k)
    return torch.cat([logprobs.gather(1, candidates), top.values, top.indices.to(logprobs.dtype)], dim=1)


def _logit_gradient(
    logits: Tensor, targets: Tensor, gradient: Tensor, temperature: float, cap: float | None, with_entropy: bool
) -> Tensor:
    """Return the gradient of the logits, from that of the target's logprob, the entropy and the candidates'."""
    capped = soft_capped(logits, cap)
    logprobs = _log_softmax(capped, temperature)
    probabilities = logprobs.exp()
    of_logprob, of_entropy, of_candidates = (gradient / temperature).split([1, 1, targets.shape[1] - 1], dim=1)
    factor = of_logprob
    if has_candidates := targets.shape[1] > 1:
        of_logprob = torch.cat([of_logprob, of_candidates], dim=1)
        factor = of_logprob.sum(1, keepdim=True)
    if with_entropy:
        factor = factor + of_entropy * (logprobs - (probabilities * logprobs).sum(1, keepdim=True))
    if torch.compiler.is_compiling() and not has_candidates:
        # A comparison fuses, where a scatter needs the float32 rows in memory.
        chosen = torch.arange(logits.shape[1], device=logits.device) == targets
        of_capped = chosen * of_logprob - probabilities * factor
    else:
        of_capped = (probabilities * -factor).scatter_add_(1, targets, of_logprob)
    return (of_capped * (1 - (capped / cap).square()) if cap else of_capped).to(logits.dtype)


def soft_capped(scores: Tensor, cap: float | None) -> Tensor:
    """Return `scores` in at least float32, squashed into ±`cap` by tanh if the model has such a cap."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.tanh(scores / cap) * cap if cap else scores


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _parts(logits: Tensor) -> list[slice]:
    """Split a chunk's rows into parts whose temporaries stay in a CPU's cache. A GPU takes them all at once."""
    rows = len(logits) if logits.is_cuda else max(1, 2**19 // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]
