"""Packed attention against a softmax over each whole sequence, in float64."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.doctor.decoding import compare_decoding
from rlhf.doctor.findings import Distance, Finding, Visit, judge
from rlhf.doctor.side_by_side import process_count, side_by_side
from rlhf.doctor.tensors import DTYPES, enlarge_like_qwen25, random_tensor, relative_distance, worst_row
from rlhf.models.kernels.attention import packed_attention
from rlhf.models.prefix_tree import PrefixTree
from rlhf.runtime.topology import connect

HEAD_SIZE, KEY_HEADS, WINDOW, LONG = 64, 2, 24, 20_480
_EAGER_QUERIES = 512  # at a time, to bound the memory
LIMITS = {"float32": 1e-4, "bfloat16": 3e-2}
RATIOS = (1, 2, 3, 4, 7, 8)
# By their number of tokens. Each sequence is (how many tokens it shares with the one before it, how many follow).
LAYOUTS: dict[int, list[tuple[int, int]]] = {
    1: [(0, 1)],
    33: [(0, 33)],
    127: [(0, 94), (30, 1), (30, 32)],
    128: [(0, 33), (0, 64), (31, 31)],
    129: [(0, 97), (96, 31), (0, 1)],
    512: [(0, 34), (1, 127), (0, 129), (128, 65), (140, 64), (150, 1), (20, 2), (0, 90)],
    LONG: [(0, 12_283), (4133, 5101), (5000, 3000), (0, 96)],
}


@dataclass(frozen=True)
class Case:
    tokens: int
    ratio: int  # query heads for each key head
    window: int | None
    dtype: str
    head_size: int = HEAD_SIZE
    softcap: float | None = None
    sinks: bool = False
    large: bool = False  # keys and queries of Qwen2.5's size

    @property
    def scale(self) -> float:
        """The usual one only at the tiny model's ratio, whose updates then reuse the compiled kernel."""
        return HEAD_SIZE**-0.5 if self.ratio == 2 else 0.14

    @property
    def kernel(self) -> tuple[object, ...]:
        """Cases that agree in this share one compiled kernel on a GPU."""
        return self.ratio, self.dtype, self.head_size, self.softcap, self.sinks

    def __str__(self) -> str:
        window = f", a window of {self.window}" if self.window else ""
        extras = ", a soft cap" * bool(self.softcap) + ", sinks" * self.sinks + ", large keys" * self.large
        return f"{self.tokens} tokens, {self.ratio} query heads a key head{window}{extras}"


def _short_cases(*kernels: tuple[int, str]) -> list[Case]:
    return [
        Case(tokens, ratio, window, dtype)
        for (ratio, dtype), tokens, window in itertools.product(kernels, LAYOUTS, (None, WINDOW))
        if tokens != LONG
    ]


# Each pair of a ratio and a dtype compiles a kernel, so a GPU gets few.
GPU_CASES = [
    *_short_cases(*((ratio, "bfloat16") for ratio in (2, 1, 4, 7, 8)), (2, "float32"), (3, "float32")),
    Case(LONG, 7, None, "bfloat16", 128),
    Case(LONG, 2, 4096, "bfloat16"),
    Case(512, 2, WINDOW, "bfloat16", 256, softcap=2.0),
    Case(512, 8, WINDOW, "bfloat16", sinks=True),
    Case(512, 7, None, "bfloat16", 128, large=True),
    Case(512, 8, WINDOW, "bfloat16", sinks=True, large=True),
]
CPU_CASES = [
    *_short_cases(*((ratio, "float32") for ratio in RATIOS), (1, "bfloat16"), (3, "bfloat16")),
    *(Case(512, 2, window, dtype, softcap=2.0, sinks=True) for window in (None, WINDOW) for dtype in DTYPES),
    Case(512, 7, None, "bfloat16", 128, large=True),
    Case(512, 2, WINDOW, "bfloat16", softcap=2000.0, sinks=True, large=True),
]


def check_attention(visit: Visit) -> Finding:
    device = connect(1).device
    cases = GPU_CASES if device.type == "cuda" else CPU_CASES
    subject = f"{len(cases)} cases of up to {max(case.tokens for case in cases):,} tokens"
    by_kernel: dict[object, list[Case]] = {}
    for case in cases:
        by_kernel.setdefault(case.kernel, []).append(case)
    compare_on_device = functools.partial(compare_each, device=device)
    results = side_by_side(compare_on_device, list(by_kernel.values()), process_count(device))
    return judge(subject, itertools.chain(*results, compare_decoding(device, LIMITS["bfloat16"])))


def compare_each(cases: list[Case], device: torch.device) -> list[Distance]:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # this may be a process of its own
    return [distance for case in cases for distance in compare(case, device)]


def compare(case: Case, device: torch.device) -> Iterator[Distance]:
    generator, heads = torch.Generator().manual_seed(0), KEY_HEADS * case.ratio
    *inputs, upstream = (
        random_tensor(generator, device, case.tokens, count, case.head_size)
        for count in (heads, KEY_HEADS, KEY_HEADS, heads)
    )
    if case.large:
        enlarge_like_qwen25(*inputs[:2])
    tree = tree_of(LAYOUTS[case.tokens])
    exact = [states.double().requires_grad_() for states in inputs]
    sinks = torch.linspace(-1, 3, heads, device=device).requires_grad_() if case.sinks else None
    exact_sinks = (torch.full((heads,), -torch.inf, device=device) if sinks is None else sinks.detach()).double()
    expected = _eager(tree, [*exact, exact_sinks.requires_grad_()], upstream.double(), case)

    query, key, value = (states.to(DTYPES[case.dtype]).requires_grad_() for states in inputs)
    attend = packed_attention(tree, device)
    output = attend(query[None], key[None], value[None], 0, case.scale, case.window, case.softcap, sinks)[0]
    yield Distance(case.dtype, f"the output at {case}", worst_row(output, expected), LIMITS[case.dtype])
    if case.large:  # every fused kernel rounds the scores' gradients, and large keys magnify that
        return
    output.backward(upstream.to(output.dtype))
    # Side by side, since a lone token's query and key have no gradient to measure by.
    gradients = (torch.cat([states.grad for states in three], 1) for three in ([query, key, value], exact))  # type: ignore[misc]
    yield Distance(case.dtype, f"the gradient at {case}", worst_row(*gradients), LIMITS[case.dtype])
    if sinks is not None:
        assert sinks.grad is not None and exact_sinks.grad is not None
        distance = relative_distance(sinks.grad, exact_sinks.grad)
        yield Distance(case.dtype, f"the sinks' gradient at {case}", distance, LIMITS[case.dtype])


def tree_of(layout: list[tuple[int, int]]) -> PrefixTree:
    sequences, start = [np.empty(0, np.int32)], 0
    for shared, own in layout:
        sequences.append(np.concatenate([sequences[-1][:shared], np.arange(start, start + own, dtype=np.int32)]))
        start += own
    return PrefixTree.build(sequences[1:])


def _eager(tree: PrefixTree, inputs: list[Tensor], upstream: Tensor, case: Case) -> Tensor:
    """Returns the output, and leaves the gradients on `inputs`."""
    query, key, value, sinks = inputs
    output = torch.zeros_like(upstream)
    done = np.zeros(len(tree), bool)
    for sequence in tree.paths:
        first, done[sequence] = int(done[sequence].sum()), True  # a shared token asks only in its first sequence
        tokens, places = torch.tensor(sequence, device=query.device), torch.arange(len(sequence), device=query.device)
        for asking in places[first:].split(_EAGER_QUERIES):
            rows, behind = tokens[asking], asking[:, None] - places
            hidden = (behind < 0) | (behind >= (case.window or len(sequence)))
            keys, values = (states[tokens].repeat_interleave(case.ratio, dim=1) for states in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[rows] * case.scale, keys)
            if case.softcap:
                scores = case.softcap * (scores / case.softcap).tanh()
            scores = torch.cat(
                [scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, len(rows), 1)], 2
            )
            mixed = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], values)
            mixed.backward(upstream[rows])
            output[rows] = mixed.detach()
    return output
