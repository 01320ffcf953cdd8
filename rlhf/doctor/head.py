"""The chunked output head against a log-softmax of all the logits, in float64."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf.doctor.findings import Distance, Finding, Visit, judge
from rlhf.doctor.tensors import DTYPES, random_tensor, relative_distance, worst_row
from rlhf.models.heads import HeadOptions, LogprobHead
from rlhf.runtime.topology import connect

HIDDEN_SIZE, TEMPERATURE = 32, 0.8
SMALL, LARGE = 509, 151_936  # vocabularies; the second is Qwen's
LIMITS = {"float32": 1e-4, "bfloat16": 5e-2}
LENGTHS = (33, 127, 128, 129, 1)


@dataclass(frozen=True)
class Case:
    tokens: int
    vocabulary: int
    entropy_gradient: bool
    dtype: str


# The first of each list has more logits than one chunk holds.
GPU_CASES = [
    Case(1801, LARGE, False, "bfloat16"),
    *(Case(tokens, SMALL, False, "bfloat16") for tokens in LENGTHS),
    Case(129, SMALL, True, "float32"),
]
CPU_CASES = [
    Case(449, LARGE, False, "float32"),
    *(Case(*case) for case in itertools.product(LENGTHS, [SMALL], (False, True), DTYPES)),
]


def check_head(visit: Visit) -> Finding:
    device = connect(1).device
    cases = GPU_CASES if device.type == "cuda" else CPU_CASES
    subject = f"{len(cases)} cases of up to {cases[0].tokens:,} × {LARGE:,} logits"
    compile = visit.recipe.train.compile if visit.recipe else None
    return judge(subject, (distance for case in cases for distance in compare(case, device, compile)))


def compare(case: Case, device: torch.device, compile: bool | None = None) -> Iterator[Distance]:
    generator, dtype = torch.Generator().manual_seed(0), DTYPES[case.dtype]
    hidden = random_tensor(generator, device, case.tokens, HIDDEN_SIZE)
    weight = random_tensor(generator, device, case.vocabulary, HIDDEN_SIZE, scale=HIDDEN_SIZE**-0.5)
    targets = torch.randint(case.vocabulary, (case.tokens,), generator=generator).to(device)
    upstream = random_tensor(generator, device, case.tokens, 2).float()
    upstream[:, 1] *= case.entropy_gradient

    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    chunks = torch.arange(case.tokens, device=device).split(16)
    expected = torch.cat([_eager(exact[0][rows], exact[1], targets[rows], upstream[rows]) for rows in chunks])

    head = LogprobHead(nn.Parameter(weight.to(dtype)), TEMPERATURE)
    head.compiled = head.compiled if compile is None else compile
    hidden = hidden.to(dtype).requires_grad_()
    output = head(hidden, targets, HeadOptions(case.entropy_gradient))
    output.backward(upstream)
    assert hidden.grad is not None and head.weight.grad is not None
    assert exact[0].grad is not None and exact[1].grad is not None
    errors = (output.detach() - expected).abs().amax(0).tolist()  # in nats
    for what, value in {
        "a logprob": errors[0],
        "an entropy": errors[1],
        "the input's gradient": worst_row(hidden.grad, exact[0].grad),
        "the weight's gradient": relative_distance(head.weight.grad, exact[1].grad),
    }.items():
        yield Distance(case.dtype, f"{what} at {case.tokens} × {case.vocabulary} logits", value, LIMITS[case.dtype])


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor, upstream: Tensor) -> Tensor:
    """Returns rows of (logprob, entropy), and adds to the inputs' gradients."""
    logprobs = (hidden / TEMPERATURE @ weight.t()).log_softmax(1)
    with torch.set_grad_enabled(bool(upstream[:, 1].any())):
        entropies = -(logprobs.exp() * logprobs).sum(1)
    rows = torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropies], 1)
    rows.backward(upstream.double())
    return rows.detach()
