"""Checks the trainer's attention, the local engine's attention and the output head against plain float64 code."""

import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.doctor.monitor import exit_with_parent
from rlhf.doctor.parts import Comparison, Finding, PartContext, summarize
from rlhf.models.heads import HeadOptions, LogprobHead
from rlhf.models.kernels.attention import Attention, packed_attention
from rlhf.models.prefix_tree import PrefixTree
from rlhf.runtime.topology import Topology, connect
from rlhf.samplers.local.cache import SharedPromptCache

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
ATTENTION_LIMITS = {"float32": 1e-4, "bfloat16": 3e-2}
HEAD_LIMITS = {"float32": 1e-4, "bfloat16": 5e-2}

HEAD_SIZE, KEY_HEADS, WINDOW, LONG = 64, 2, 24, 20_480
# Prefix trees, by their number of tokens. Each sequence is (tokens shared with the sequence before it, own tokens).
LAYOUTS: dict[int, list[tuple[int, int]]] = {
    1: [(0, 1)],
    33: [(0, 33)],
    127: [(0, 94), (30, 1), (30, 32)],
    128: [(0, 33), (0, 64), (31, 31)],
    129: [(0, 97), (96, 31), (0, 1)],
    512: [(0, 34), (1, 127), (0, 129), (128, 65), (140, 64), (150, 1), (20, 2), (0, 90)],
    LONG: [(0, 12_283), (4133, 5101), (5000, 3000), (0, 96)],
}
_QUERIES_AT_ONCE = 512  # bounds the memory of the float64 softmax
_MAX_PROCESSES = 5
_PROCESS_GPU_BYTES = 8 * 2**30  # a CUDA context, and the float64 softmax of the longest case

HIDDEN_SIZE, TEMPERATURE = 32, 0.8
SMALL_VOCABULARY, QWEN_VOCABULARY = 509, 151_936


@dataclass(frozen=True)
class AttentionCase:
    """The shapes and options of one comparison of packed attention."""

    tokens: int  # a key of LAYOUTS
    ratio: int  # query heads for each key head
    window: int | None
    dtype: str
    head_size: int = HEAD_SIZE
    softcap: float | None = None
    sinks: bool = False
    large: bool = False  # keys and queries are as large as Qwen2.5's

    @property
    def scale(self) -> float:
        """The softmax scale. It is the default only at the tiny model's ratio, so that its updates reuse the kernel."""
        return HEAD_SIZE**-0.5 if self.ratio == 2 else 0.14

    def __str__(self) -> str:
        options = {
            f"a window of {self.window}": self.window, "a soft cap": self.softcap, "sinks": self.sinks,
            "large keys": self.large,
        }  # fmt: skip
        used = [words for words, value in options.items() if value]
        return ", ".join([f"{self.tokens} tokens", f"{self.ratio} query heads a key head", *used])


@dataclass(frozen=True)
class HeadCase:
    """The shapes and options of one comparison of the output head."""

    tokens: int
    vocabulary: int
    entropy_gradient: bool
    dtype: str


def _short_cases(*ratios_and_dtypes: tuple[int, str]) -> list[AttentionCase]:
    return [
        AttentionCase(tokens, ratio, window, dtype)
        for (ratio, dtype), tokens, window in itertools.product(ratios_and_dtypes, LAYOUTS, (None, WINDOW))
        if tokens != LONG
    ]


ATTENTION_CASES = {
    # Each pair of a ratio and a dtype compiles a kernel, so a GPU gets few.
    "cuda": [
        *_short_cases(*((ratio, "bfloat16") for ratio in (2, 1, 4, 7, 8)), (2, "float32"), (3, "float32")),
        AttentionCase(LONG, 7, None, "bfloat16", 128),
        AttentionCase(LONG, 2, 4096, "bfloat16"),
        AttentionCase(512, 2, WINDOW, "bfloat16", 256, softcap=2.0),
        AttentionCase(512, 8, WINDOW, "bfloat16", sinks=True),
        AttentionCase(512, 7, None, "bfloat16", 128, large=True),
        AttentionCase(512, 8, WINDOW, "bfloat16", sinks=True, large=True),
    ],
    "cpu": [
        *_short_cases(*((ratio, "float32") for ratio in (1, 2, 3, 4, 7, 8)), (1, "bfloat16"), (3, "bfloat16")),
        *(AttentionCase(512, 2, *pair, softcap=2.0, sinks=True) for pair in itertools.product((None, WINDOW), DTYPES)),
        AttentionCase(512, 7, None, "bfloat16", 128, large=True),
        AttentionCase(512, 2, WINDOW, "bfloat16", softcap=2000.0, sinks=True, large=True),
    ],
}
_HEAD_TOKENS = (33, 127, 128, 129, 1)
# The first of each list has more logits than one chunk holds.
HEAD_CASES = {
    "cuda": [
        HeadCase(1801, QWEN_VOCABULARY, False, "bfloat16"),
        *(HeadCase(tokens, SMALL_VOCABULARY, False, "bfloat16") for tokens in _HEAD_TOKENS),
        HeadCase(129, SMALL_VOCABULARY, True, "float32"),
    ],
    "cpu": [
        HeadCase(449, QWEN_VOCABULARY, False, "float32"),
        *(HeadCase(*case) for case in itertools.product(_HEAD_TOKENS, [SMALL_VOCABULARY], (False, True), DTYPES)),
    ],
}


def check_attention(context: PartContext) -> Finding:
    """Compare the trainer's packed attention and the local engine's with a softmax over each whole sequence."""
    topology = connect(1)
    cases = ATTENTION_CASES[topology.device.type]
    title = f"{len(cases)} cases of up to {max(case.tokens for case in cases):,} tokens"
    comparisons = compare_attention_cases(cases, topology.device, _process_count(topology))
    return summarize(title, [*comparisons, *compare_decoding(topology.device)])


def check_head(context: PartContext) -> Finding:
    """Compare the chunked output head with a log-softmax of all the logits."""
    device = connect(1).device
    cases = HEAD_CASES[device.type]
    title = f"{len(cases)} cases of up to {cases[0].tokens:,} × {QWEN_VOCABULARY:,} logits"
    compile = context.recipe.train.compile if context.recipe else None
    return summarize(title, (each for case in cases for each in compare_head(case, device, compile)))


def compare_attention_cases(cases: list[AttentionCase], device: torch.device, processes: int) -> list[Comparison]:
    """Run `compare_attention` on all cases, in that many new processes, or in this one if that is 1.

    On a GPU most of the time goes to compiling, and a process compiles one kernel at a time.
    """
    if processes == 1:
        return _compare_in_turn(cases, device)
    by_kernel: dict[object, list[AttentionCase]] = {}
    for case in cases:
        by_kernel.setdefault((case.ratio, case.dtype, case.head_size, case.softcap, case.sinks), []).append(case)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _prepare_process) as pool:
        return list(itertools.chain(*pool.map(functools.partial(_compare_in_turn, device=device), by_kernel.values())))


def _process_count(topology: Topology) -> int:
    """Count the processes that this rank has cores and GPU memory for. A CPU compiles nothing, and gets one."""
    if topology.device.type != "cuda":
        return 1
    cores = len(os.sched_getaffinity(0)) // topology.local_size
    return max(1, min(_MAX_PROCESSES, cores // 2, torch.cuda.mem_get_info(topology.device)[0] // _PROCESS_GPU_BYTES))


def _prepare_process() -> None:
    exit_with_parent()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of compilers of its own


def _compare_in_turn(cases: list[AttentionCase], device: torch.device) -> list[Comparison]:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # a new process starts on GPU 0
    return [each for case in cases for each in compare_attention(case, device)]


def compare_attention(case: AttentionCase, device: torch.device) -> Iterator[Comparison]:
    """Yield packed attention's errors against a float64 reference, on random inputs.

    One is for the output. Unless `case.large`, one is for the q, k and v gradients together, and one for any sinks'.
    """
    generator, heads, limit = torch.Generator().manual_seed(0), KEY_HEADS * case.ratio, ATTENTION_LIMITS[case.dtype]
    *inputs, upstream = (
        _random_tensor(generator, device, case.tokens, count, case.head_size)
        for count in (heads, KEY_HEADS, KEY_HEADS, heads)
    )
    if case.large:
        _enlarge_like_qwen25(*inputs[:2])
    tree = tree_of(LAYOUTS[case.tokens])
    exact = [states.double().requires_grad_() for states in inputs]
    sinks = torch.linspace(-1, 3, heads, device=device).requires_grad_() if case.sinks else None
    exact_sinks = (torch.full((heads,), -torch.inf, device=device) if sinks is None else sinks.detach()).double()
    expected = _exact_attention(tree, [*exact, exact_sinks.requires_grad_()], upstream.double(), case)

    query, key, value = (states.to(DTYPES[case.dtype]).requires_grad_() for states in inputs)
    attend = packed_attention(tree, device)
    output = attend(query[None], key[None], value[None], 0, case.scale, case.window, case.softcap, sinks)[0]
    yield Comparison(case.dtype, f"the output at {case}", _worst_row_error(output, expected), limit)
    if case.large:  # every fused kernel rounds the scores' gradients, and large keys magnify that
        return
    output.backward(upstream.to(output.dtype))
    # The three are compared as one, since a lone token's query and key have no gradient to scale the error by.
    gradients = (torch.cat([_gradient(states) for states in three], 1) for three in ([query, key, value], exact))
    yield Comparison(case.dtype, f"the gradient at {case}", _worst_row_error(*gradients), limit)
    if sinks is not None:
        error = relative_error(_gradient(sinks), _gradient(exact_sinks))
        yield Comparison(case.dtype, f"the sinks' gradient at {case}", error, limit)


def tree_of(layout: list[tuple[int, int]]) -> PrefixTree:
    """Build a prefix tree from one (tokens shared with the previous sequence, own tokens) pair for each sequence."""
    sequences, start = [np.empty(0, np.int32)], 0
    for shared, own in layout:
        sequences.append(np.concatenate([sequences[-1][:shared], np.arange(start, start + own, dtype=np.int32)]))
        start += own
    return PrefixTree.build(sequences[1:])


def _exact_attention(tree: PrefixTree, inputs: list[Tensor], upstream: Tensor, case: AttentionCase) -> Tensor:
    """Return attention's output, one sequence at a time, and backpropagate `upstream` into `inputs`."""
    query, key, value, sinks = inputs
    output = torch.zeros_like(upstream)
    done = np.zeros(len(tree), bool)
    for sequence in tree.paths:
        first, done[sequence] = int(done[sequence].sum()), True  # a shared token is a query only in its first sequence
        tokens, places = torch.tensor(sequence, device=query.device), torch.arange(len(sequence), device=query.device)
        for query_places in places[first:].split(_QUERIES_AT_ONCE):
            rows, distance = tokens[query_places], query_places[:, None] - places
            masked = (distance < 0) | (distance >= (case.window or len(sequence)))
            keys, values = (states[tokens].repeat_interleave(case.ratio, dim=1) for states in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[rows] * case.scale, keys)
            if case.softcap:
                scores = case.softcap * (scores / case.softcap).tanh()
            sink_scores = sinks[:, None, None].expand(-1, len(rows), 1)
            scores = torch.cat([scores.masked_fill(masked, -torch.inf), sink_scores], 2)
            mixed = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], values)
            mixed.backward(upstream[rows])
            output[rows] = mixed.detach()
    return output


class _OneLayer:
    """A model of one attention layer. It looks up each token's query, key and value, so that all inputs are exact."""

    HEAD_SIZE, RATIO, VOCABULARY = 128, 7, 64
    SCALE = HEAD_SIZE**-0.5
    config = SimpleNamespace(model_type="one attention")

    def __init__(self, device: torch.device, with_sinks: bool) -> None:
        generator, self.device = torch.Generator().manual_seed(0), device
        self._query, self._key, self._value = (
            _random_tensor(generator, device, self.VOCABULARY, heads, self.HEAD_SIZE)
            for heads in (self.RATIO * KEY_HEADS, KEY_HEADS, KEY_HEADS)
        )
        _enlarge_like_qwen25(self._query, self._key)
        # A sink takes a share of the softmax only if it is as large as the scores.
        typical_scores = (self._query[0, :, -1].float() * self._key[0, 0, -1]) * self.SCALE
        self._sinks = typical_scores if with_sinks else None

    def __call__(self, input_ids: Tensor, attention: Attention, **_: Any) -> Any:
        query, key, value = (table[input_ids] for table in (self._query, self._key, self._value))
        return SimpleNamespace(last_hidden_state=attention(query, key, value, 0, self.SCALE, None, None, self._sinks))

    def exact_output(self, tokens: list[int]) -> Tensor:
        """Compute the last token's output in float64."""
        keys, values = (table[tokens].double().repeat_interleave(self.RATIO, 1) for table in (self._key, self._value))
        scores = torch.einsum("hd,khd->hk", self._query[tokens[-1]].double(), keys) * self.SCALE
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks.double()[:, None]], 1)
        return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(tokens)], values)


@torch.inference_mode()
def compare_decoding(device: torch.device, steps: int = 8) -> Iterator[Comparison]:
    """Yield the errors of the local engine's prefill and decoding in bfloat16, with keys as large as Qwen2.5's."""
    for with_sinks in (False, True):
        model, rows = _OneLayer(device, with_sinks), [list(range(33)), list(range(33)), list(range(40, 45))]
        cache = SharedPromptCache(model, prefill_tokens=64, bucketed=device.type == "cuda")
        rng = np.random.default_rng(0)
        output = cache.add([np.array(row, np.int32) for row in rows], steps)
        for step in range(steps):
            if step:
                for row in rows:
                    row.append(int(rng.integers(model.VOCABULARY)))
                cache.feed(torch.tensor([row[-1] for row in rows], device=device))
                output = cache.advance().hidden_states(model)[: len(rows)]
            error = _worst_row_error(output, torch.stack([model.exact_output(row) for row in rows]))
            stage, sinks = "decoding" if step else "prefill", "with sinks" if with_sinks else "without sinks"
            yield Comparison("bfloat16", f"the local engine's {stage} {sinks}", error, ATTENTION_LIMITS["bfloat16"])


def compare_head(case: HeadCase, device: torch.device, compile: bool | None = None) -> Iterator[Comparison]:
    """Yield the errors of the head's logprobs, entropies and gradients, on random inputs."""
    generator, dtype = torch.Generator().manual_seed(0), DTYPES[case.dtype]
    hidden = _random_tensor(generator, device, case.tokens, HIDDEN_SIZE)
    weight = _random_tensor(generator, device, case.vocabulary, HIDDEN_SIZE, scale=HIDDEN_SIZE**-0.5)
    targets = torch.randint(case.vocabulary, (case.tokens,), generator=generator).to(device)
    upstream = _random_tensor(generator, device, case.tokens, 2).float()
    if not case.entropy_gradient:
        upstream[:, 1] = 0

    exact_hidden, exact_weight = (tensor.double().requires_grad_() for tensor in (hidden, weight))
    chunks = torch.arange(case.tokens, device=device).split(16)
    expected = torch.cat([_exact_head(exact_hidden[at], exact_weight, targets[at], upstream[at]) for at in chunks])

    head = LogprobHead(nn.Parameter(weight.to(dtype)), TEMPERATURE)
    head.compiled = device.type == "cuda" if compile is None else compile
    hidden = hidden.to(dtype).requires_grad_()
    output = head(hidden, targets, HeadOptions(entropy_gradient=case.entropy_gradient))
    output.backward(upstream)
    logprob_error, entropy_error = (output.detach() - expected).abs().amax(0).tolist()  # in nats
    for subject, error in {
        "a logprob": logprob_error,
        "an entropy": entropy_error,
        "the input's gradient": _worst_row_error(_gradient(hidden), _gradient(exact_hidden)),
        "the weight's gradient": relative_error(_gradient(head.weight), _gradient(exact_weight)),
    }.items():
        size = f"{case.tokens} × {case.vocabulary} logits"
        yield Comparison(case.dtype, f"{subject} at {size}", error, HEAD_LIMITS[case.dtype])


def _exact_head(hidden: Tensor, weight: Tensor, targets: Tensor, upstream: Tensor) -> Tensor:
    """Return rows of (logprob, entropy), and backpropagate `upstream` into `hidden` and `weight`."""
    logprobs = (hidden / TEMPERATURE @ weight.t()).log_softmax(1)
    with torch.set_grad_enabled(bool(upstream[:, 1].any())):
        entropies = -(logprobs.exp() * logprobs).sum(1)
    rows = torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropies], 1)
    rows.backward(upstream.double())
    return rows.detach()


def _random_tensor(generator: torch.Generator, device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    """Draw normal values in bfloat16, so that every precision starts from the same numbers."""
    return (torch.randn(shape, generator=generator) * scale).bfloat16().to(device)


def _enlarge_like_qwen25(query: Tensor, key: Tensor) -> None:
    """Give one dimension the size of Qwen2.5's biases. Scores are then in the thousands, and still differ by units."""
    query[..., -1], key[..., -1] = 69, 175


def _gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over the norm of `expected`."""
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm()).item() if difference else 0.0


def _worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any row, as one wrong token among thousands would vanish in a whole norm.

    The error of a row that is smaller than a typical one is measured against the typical size.
    """
    actual, expected = (rows.detach().double().flatten(1) for rows in (actual, expected))
    sizes = expected.norm(dim=1)
    return ((actual - expected).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())).max().item()
