import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.models.kernels import attention as attention_module
from rlhf.models.kernels import cpu_attention
from rlhf.models.kernels.attention import FlexAttention, key_head_copies, packed_attention
from rlhf.models.prefix_tree import PrefixTree
from tests.support.trees import forests, grow

CPU = torch.device("cpu")
shapes = forests(12)
windows = st.none() | st.integers(1, 20)


def layout(shape, dtype=torch.float64, device=CPU, size=32):
    tree = PrefixTree.build(grow(shape))
    tokens = len(tree)
    generator = torch.Generator().manual_seed(tokens)
    states = [torch.randn(1, tokens, heads, size, generator=generator).to(device, dtype) for heads in (6, 2, 2)]
    return tree, [tensor.requires_grad_() for tensor in states]


def each_sequence_alone(tree, query, key, value, window, cap=None, sinks=None):
    rows = {}
    for tokens in (path.tolist() for path in tree.paths):
        for position, token in enumerate(tokens):
            if token not in rows:
                seen = tokens[: position + 1][-(window or len(tokens)) :]
                keys, values = (states[0, seen].double().repeat_interleave(3, dim=1) for states in (key, value))
                scores = torch.einsum("hd,khd->hk", query[0, token].double(), keys) * 0.3
                masses = (cap * (scores / cap).tanh() if cap else scores).exp()
                weights = masses / (masses.sum(1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None]))
                rows[token] = torch.einsum("hk,khd->hd", weights, values)
    return torch.stack([rows[token] for token in sorted(rows)])[None]


def seen_by_paths(tree, tokens, window):
    seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    for path in map(torch.tensor, (*tree.paths, np.arange(len(tree), tokens))):  # the filler is a sequence of its own
        seen[path[:, None], path] = (
            torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or tokens))
        )
    return seen


def assert_same_with_gradients(tree, states, window, tolerance, cap=None, with_sinks=False):
    device, wide = states[0].device, torch.promote_types(states[0].dtype, torch.float32)
    sinks = torch.linspace(-2, 3, 6, dtype=wide, device=device).requires_grad_() if with_sinks else None
    actual = packed_attention(tree, device)(*states, 0, 0.3, window, cap, sinks).double()
    # The oracle has float64 leaves of its own. On bfloat16 ones, autograd would round the sum after every token.
    exact_states = [tensor.detach().double().requires_grad_() for tensor in states]
    expected = each_sequence_alone(tree, *exact_states, window, cap, sinks)
    states, exact_states = ([*leaves, *[sinks] * with_sinks] for leaves in (states, exact_states))
    direction = torch.linspace(-1, 1, actual.numel(), device=actual.device).sin().view(actual.shape)
    results = [
        [tensor.double() for tensor in (output, *torch.autograd.grad((output * direction).sum(), leaves))]
        for output, leaves in ((actual, states), (expected, exact_states))
    ]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@given(shapes, windows, st.sampled_from([3, 512]), st.sampled_from([None, 1.5]), st.booleans())
def test_the_cpu_kernel_equals_attention_on_each_sequence_alone(shape, window, queries, cap, with_sinks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_attention, "WINDOW_QUERIES", queries)
        patch.setattr(cpu_attention, "SCORES_AT_ONCE", 100 * queries)
        assert_same_with_gradients(*layout(shape), window, 1e-9, cap, with_sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(4, 2, 128), (7, 1, 64)])
@pytest.mark.parametrize("window", [None, 1000])
def test_long_samples_on_the_gpu(heads, key_heads, size, window):
    tree, tokens = PrefixTree.build(grow([(0, 0, 9128), (0, 127, 5000), (1, 2000, 2000), (0, 0, 256)])), 16_384
    seen = seen_by_paths(tree, tokens, window).cuda()
    torch.manual_seed(0)
    states = [
        torch.randn(1, tokens, count, size).cuda().bfloat16().requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]
    actual = packed_attention(tree, seen.device)(*states, 0, 0.1, window)
    direction = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, states, direction)
    query, key, value = wide = [tensor.detach().float().requires_grad_() for tensor in states]
    for head in range(heads):
        shared = head * key_heads // heads
        scores = (query[0, :, head] @ key[0, :, shared].T * 0.1).masked_fill_(~seen, -torch.inf)
        expected = scores.softmax(1) @ value[0, :, shared]
        expected.backward(direction[0, :, head].float())
        assert (actual[0, :, head] - expected).norm() < 0.01 * expected.norm()
    assert (
        max((ours - exact.grad).norm() / exact.grad.norm() for ours, exact in zip(gradients, wide, strict=True)) < 0.01
    )


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (
            "Failed to find C compiler",
            r"compile\. On a GPU it needs Triton, gcc and Python.h: Failed to find C compiler$",
        ),
        ("out of resource: shared memory", "compile: out of resource: shared memory$"),
    ],
)
def test_attention_that_does_not_compile_names_its_cause(monkeypatch, cause, message):
    def failing(graph, inputs):
        raise RuntimeError(cause)

    monkeypatch.setattr(attention_module, "_attend", torch.compile(lambda query, *_: query + 1, backend=failing))
    tree, states = layout([(0, 0, 5)])
    with pytest.raises(rlhf.RunError, match=f"^attention does not {message}"):
        FlexAttention(tree, CPU)(*states, 0, 0.3, None)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("tokens", [5, 256])
def test_narrow_heads_reach_the_gpu_kernel_16_wide(monkeypatch, tokens):
    kernel, sizes = attention_module.flex_attention, []

    def recording(query, key, value, *arguments, **keywords):
        sizes.extend(states.shape[3] for states in (query, key, value))
        return kernel(query, key, value, *arguments, **keywords)

    monkeypatch.setattr(attention_module, "flex_attention", recording)
    tree, states = layout([(0, 0, tokens)], size=4)
    with torch.no_grad():
        actual = FlexAttention(tree, CPU)(*(tensor.detach() for tensor in states), 0, 0.3, None)
        torch.testing.assert_close(actual, each_sequence_alone(tree, *states, None), atol=1e-6, rtol=1e-6)
    assert sizes == [16, 16, 16]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("extras", [(), (1.5, torch.linspace(-2, 3, 6))], ids=["plain", "a cap and sinks"])
@settings(max_examples=3)
@given(shapes, windows)
def test_the_gpu_kernels_mask_on_the_cpu(extras, shape, window):
    tree, states = layout([(0, 0, 2), (0, 0, 3), *shape])
    with torch.no_grad():
        actual = FlexAttention(tree, CPU)(*(tensor.detach() for tensor in states), 0, 0.3, window, *extras)
        torch.testing.assert_close(actual, each_sequence_alone(tree, *states, window, *extras), atol=1e-6, rtol=1e-6)


@given(forests(400), st.none() | st.integers(1, 500))
def test_the_gpu_kernel_skips_no_tile_that_is_seen_and_masks_every_tile_that_is_not_whole(shape, window):
    tree = PrefixTree.build(grow(shape))
    tokens = -(-len(tree) // 256) * 256
    seen, attention = seen_by_paths(tree, tokens, window), FlexAttention(tree, CPU)
    ends, positions, earliest, *tables = attention_module._mask_tensors(attention._ends, attention._positions, window)
    key = torch.arange(tokens)
    by_token = (key <= key[:, None]) & (key[:, None] < ends) & (earliest[:, None] <= positions)
    tiles = []
    for counts, indices in zip(tables[::2], tables[1::2], strict=True):
        chosen = torch.zeros(tokens // 128, tokens // 128, dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            chosen[row, indices[0, 0, row, :count]] = True
        tiles.append(chosen.repeat_interleave(128, 0).repeat_interleave(128, 1))
    partial, whole, partial_by_key, whole_by_key = tiles
    assert seen.equal(whole | partial & by_token) and not (whole & partial).any()
    assert partial.equal(partial_by_key.T) and whole.equal(whole_by_key.T)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("window", "cap", "with_sinks", "size"),
    [(None, None, False, 32), (40, None, False, 32), (40, 1.5, True, 32), (None, None, False, 4)],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_the_kernel_in_a_models_dtype(device, window, cap, with_sinks, size, dtype, tolerance):
    shapes = [[(0, 0, 220), (0, 150, 1), (0, 150, 130), (2, 170, 9), (0, 0, 20)], [(0, 0, 1)], [(0, 0, 330)]]
    for shape in shapes if device == "cuda" else [[(0, 0, 60), (0, 45, 20)]]:
        tree, states = layout(shape, dtype, torch.device(device), size)
        assert_same_with_gradients(tree, states, window, tolerance, cap, with_sinks)


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "copies"), [(32, 8, 4, 1), (9, 3, 2, 3), (28, 4, 8, 7), (16, 2, 4, 2)]
)
def test_key_heads_are_repeated_only_where_that_spreads_the_work(heads, key_heads, ranks, copies):
    assert key_head_copies(heads, key_heads, ranks) == copies
