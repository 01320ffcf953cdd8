"""Packed attention against a softmax over each whole sequence, in float64."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.doctor.findings import Distance, Finding, Visit, judge
from rlhf.doctor.tensors import DTYPES, random_tensor, worst_row
from rlhf.training.attention import packed_attention
from rlhf.training.packing import Span
from rlhf.training.topology import connect

HEAD_SIZE, KEY_HEADS, SCALE, WINDOW = 64, 2, 0.14, 24
LIMITS = {"float32": 1e-4, "bfloat16": 3e-2}
RATIOS = (1, 2, 3, 4, 7, 8)
# By their number of tokens. Each span is a prefix, then the branches that share it.
LAYOUTS: dict[int, list[tuple[int, ...]]] = {
    1: [(1,)],
    33: [(33,)],
    127: [(30, 64, 1, 32)],
    128: [(0, 33), (31, 64)],
    129: [(96, 1, 31), (1,)],
    512: [(1, 33, 127), (128, 129, 1), (0, 1, 2), (90,)],
    12800: [(4133, 4099, 4225), (343,)],
}


@dataclass(frozen=True)
class Case:
    tokens: int
    ratio: int  # query heads for each key head
    window: int | None
    dtype: str

    def __str__(self) -> str:
        window = f", a window of {self.window}" if self.window else ""
        return f"{self.tokens} tokens, {self.ratio} query heads a key head{window}"


# Each of these compiles a kernel, so they only cover every length and every ratio.
GPU_CASES = [
    Case(512, 2, None, "bfloat16"),
    Case(12800, 2, None, "bfloat16"),
    Case(1, 2, None, "bfloat16"),
    Case(33, 4, None, "bfloat16"),
    Case(127, 8, WINDOW, "bfloat16"),
    Case(128, 7, None, "bfloat16"),
    Case(129, 3, WINDOW, "float32"),
    Case(512, 1, None, "float32"),
]
CPU_CASES = [
    Case(tokens, ratio, window, dtype)
    for dtype, ratios in (("float32", RATIOS), ("bfloat16", (1, 3)))
    for tokens, ratio, window in itertools.product(list(LAYOUTS)[:-1], ratios, (None, WINDOW))
]


def check_attention(visit: Visit) -> Finding:
    device = connect(1).device
    cases = GPU_CASES if device.type == "cuda" else CPU_CASES
    subject = f"{len(cases)} cases of up to {max(case.tokens for case in cases):,} tokens"
    return judge(subject, (distance for case in cases for distance in compare(case, device)))


def compare(case: Case, device: torch.device) -> Iterator[Distance]:
    generator, heads = torch.Generator().manual_seed(0), KEY_HEADS * case.ratio
    *inputs, upstream = (
        random_tensor(generator, device, case.tokens, count, HEAD_SIZE)
        for count in (heads, KEY_HEADS, KEY_HEADS, heads)
    )
    spans = _spans(case.tokens)
    exact = [states.double().requires_grad_() for states in inputs]
    expected = _eager(spans, exact, upstream.double(), case.window)

    query, key, value = (states.to(DTYPES[case.dtype]).requires_grad_() for states in inputs)
    output = packed_attention(spans, device)(query[None], key[None], value[None], 0, SCALE, case.window)[0]
    output.backward(upstream.to(output.dtype))
    # Side by side, since a lone token's query and key have no gradient to measure by.
    gradients = (torch.cat([states.grad for states in three], 1) for three in ([query, key, value], exact))  # type: ignore[misc]
    yield Distance(case.dtype, f"the output at {case}", worst_row(output, expected), LIMITS[case.dtype])
    yield Distance(case.dtype, f"the gradient at {case}", worst_row(*gradients), LIMITS[case.dtype])


def _spans(tokens: int) -> list[Span]:
    starts = itertools.accumulate(map(sum, LAYOUTS[tokens]), initial=0)
    return [Span(start, lengths[0], lengths[1:]) for start, lengths in zip(starts, LAYOUTS[tokens], strict=False)]


def _eager(spans: list[Span], inputs: list[Tensor], upstream: Tensor, window: int | None) -> Tensor:
    """Returns the output, and leaves the gradients on `inputs`. One head at a time, to bound the memory."""
    query, key, value = inputs
    output, ratio = torch.zeros_like(upstream), query.shape[1] // KEY_HEADS
    for own, sequence in _sequences(spans):
        places = torch.arange(len(sequence), device=query.device)
        behind = places[len(sequence) - len(own) :, None] - places
        hidden = (behind < 0) | (behind >= (window or len(sequence)))
        for head in range(KEY_HEADS):
            sharing = slice(head * ratio, (head + 1) * ratio)
            scores = torch.einsum("qhd,kd->hqk", query[own, sharing], key[sequence, head]) * SCALE
            mixed = torch.einsum(
                "hqk,kd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), value[sequence, head]
            )
            mixed.backward(upstream[own, sharing])
            output[own, sharing] = mixed.detach()
    return output


def _sequences(spans: list[Span]) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens of each prefix and branch, and those of the plain sequence that they end."""
    for span in spans:
        end = span.start + span.prefix
        prefix = list(range(span.start, end))
        if prefix:
            yield prefix, prefix
        for length in span.branches:
            branch, end = list(range(end, end + length)), end + length
            yield branch, prefix + branch
