"""Output heads. Each maps the hidden states that predict sampled tokens to a float32 row for each token."""

from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.kernels.compiling import fused
from rlhf.models.kernels.linear import product
from rlhf.models.lora.tokens import TrainedTokens

CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**28}  # logits that exist at a time, whatever the number of tokens


class LogprobHead(nn.Module):
    """Rows of (logprob, entropy). All chunks run inside one call, because ZeRO-3 needs equal calls on all ranks."""

    trained_tokens: TrainedTokens | None = None
    token_rows: nn.Parameter  # of those tokens, in place of the weight's

    def __init__(
        self, weight: nn.Parameter, temperature: float, entropy_gradient: bool, cap: float | None = None
    ) -> None:
        super().__init__()
        self.weight = weight
        self.temperature, self.entropy_gradient, self.cap = temperature, entropy_gradient, cap
        self.compiled = weight.is_cuda
        self.marks_likeliest = False  # in the entropy's place: 1 where no token is likelier than the target

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        ids = rows = None
        if self.trained_tokens and self.trained_tokens.enabled:
            ids, rows = self.trained_tokens.index(hidden.device), self.token_rows
        return _ChunkedLogprobs.apply(hidden, self.weight, rows, ids, targets[:, None], self)


class ValueHead(nn.Module):
    """Rows of (value,)."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return hidden.float() @ self.weight.float().t()


class _ChunkedLogprobs(torch.autograd.Function):
    """The backward pass reuses the last chunk's logits and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, token_rows: Any, ids: Any, targets: Tensor, head: LogprobHead
    ) -> Tensor:
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(max(0, end - rows), end) for end in range(len(hidden), 0, -rows)]
        ctx.head, summarize = head, fused(_summarize_likeliest if head.marks_likeliest else _summarize, head.compiled)
        outputs = hidden.new_empty(len(hidden), 2, dtype=torch.promote_types(hidden.dtype, torch.float32))
        for chunk in reversed(ctx.chunks):
            ctx.logits = None  # freed before the next are made
            ctx.logits = _logits(hidden[chunk], weight, token_rows, ids)
            for part in _parts(ctx.logits):
                outputs[chunk][part] = summarize(ctx.logits[part], targets[chunk][part], head.temperature, head.cap)
        ctx.save_for_backward(hidden, weight, token_rows, ids, targets)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, token_rows, ids, targets = ctx.saved_tensors
        head, for_hidden = ctx.head, torch.empty_like(hidden)
        for_weight: Tensor | None = None
        for_rows: Any = None if ids is None else gradient.new_zeros(token_rows.shape)
        for index, chunk in enumerate(ctx.chunks):
            logits, ctx.logits = _logits(hidden[chunk], weight, token_rows, ids) if index else ctx.logits, None
            of_logits = fused(_logit_gradient, head.compiled)
            settings = head.temperature, head.cap, head.entropy_gradient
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
        return for_hidden, for_weight, None if ids is None else for_rows.to(token_rows.dtype), None, None, None


def _logits(hidden: Tensor, weight: Tensor, token_rows: Tensor, ids: Tensor | None) -> Tensor:
    logits = product(hidden, weight)
    return logits if ids is None else logits.index_copy_(1, ids, product(hidden, token_rows))


def _summarize(logits: Tensor, targets: Tensor, temperature: float, cap: float | None) -> Tensor:
    logprobs = _log_softmax(soft_capped(logits, cap), temperature)
    return torch.stack([logprobs.gather(1, targets)[:, 0], -(logprobs.exp() * logprobs).sum(1)], dim=1)


def _summarize_likeliest(logits: Tensor, targets: Tensor, temperature: float, cap: float | None) -> Tensor:
    logprobs = _log_softmax(soft_capped(logits, cap), temperature)
    own = logprobs.gather(1, targets)[:, 0]
    return torch.stack([own, (own == logprobs.amax(1)).to(own.dtype)], dim=1)


def _logit_gradient(
    logits: Tensor, targets: Tensor, gradient: Tensor, temperature: float, cap: float | None, with_entropy: bool
) -> Tensor:
    capped = soft_capped(logits, cap)
    logprobs = _log_softmax(capped, temperature)
    probabilities = logprobs.exp()
    of_logprob, of_entropy = (gradient / temperature).split(1, dim=1)
    factor = of_logprob
    if with_entropy:
        factor = factor + of_entropy * (logprobs - (probabilities * logprobs).sum(1, keepdim=True))
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter needs the float32 rows in memory
        chosen = torch.arange(logits.shape[1], device=logits.device) == targets
        of_capped = chosen * of_logprob - probabilities * factor
    else:
        of_capped = (probabilities * -factor).scatter_add_(1, targets, of_logprob)
    return (of_capped * (1 - (capped / cap).square()) if cap else of_capped).to(logits.dtype)


def soft_capped(scores: Tensor, cap: float | None) -> Tensor:
    """In at least float32."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.tanh(scores / cap) * cap if cap else scores


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _parts(logits: Tensor) -> list[slice]:
    """On a CPU, a few rows at a time, so that the temporaries stay in its cache."""
    rows = len(logits) if logits.is_cuda else max(1, 2**19 // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]
