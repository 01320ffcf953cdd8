import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rlhf
from rlhf.models.kernels import attention as attention_module
from rlhf.models.kernels import block_attention, cudnn_attention
from rlhf.models.kernels.attention import FlexAttention, key_head_copies, packed_attention
from rlhf.models.kernels.block_attention import FLASH, BlockAttention, MergedBlocks, Tiling, tree_blocks
from rlhf.models.kernels.cudnn_attention import CUDNN, TILING, CudnnAttention, cudnn_is_faster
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


def assert_same_with_gradients(tree, states, window, tolerance, cap=None, with_sinks=False, make=packed_attention):
    device, wide = states[0].device, torch.promote_types(states[0].dtype, torch.float32)
    sinks = torch.linspace(-2, 3, 6, dtype=wide, device=device).requires_grad_() if with_sinks else None
    actual = make(tree, device)(*states, 0, 0.3, window, cap, sinks).double()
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
        patch.setattr(block_attention, "WINDOW_QUERIES", queries)
        patch.setattr(block_attention, "SCORES_AT_ONCE", 100 * queries)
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


class CudnnOnACpu(TorchDispatchMode):
    """Answers cuDNN's two operators with the CPU's kernel, and insists on the layouts that PyTorch's plans assume."""

    def __init__(self, spoil_output=lambda output: output, spoil_gradient=lambda gradient: gradient):
        super().__init__()
        self.spoil_output, self.spoil_gradient, self.shapes = spoil_output, spoil_gradient, []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if "cudnn_attention" not in operator.name():
            return operator(*arguments, **keywords or {})
        is_backward = "backward" in operator.name()
        states = arguments[: 5 if is_backward else 3]
        for tensor in states:
            _, heads, tokens, size = tensor.shape
            assert tensor.stride()[1:] == (size, heads * size, 1)
            assert tokens == 1 or tensor.stride(0) == tokens * heads * size
        if is_backward:
            lse, causal = arguments[5], arguments[14]
            assert lse.is_contiguous() and lse.shape == (*states[0].shape[:3], 1)
            return tuple(map(self.spoil_gradient, FLASH.backward(*states, lse[..., 0], 0.0, causal, **keywords)))
        causal = len(arguments) > 6 and arguments[6]
        self.shapes.append((states[0].shape[2], states[1].shape[2], causal))
        output, lse = FLASH.forward(*states, is_causal=causal, **keywords)
        return self.spoil_output(output), lse.contiguous()[..., None], None, None, 0, 0, None, None, None


def on_cudnn(tiling):
    def make(tree, device):
        blocks = tree_blocks(tree, tiling)
        return lambda query, key, value, layer, scale, window, cap=None, sinks=None: MergedBlocks.apply(
            query, key, value, sinks, blocks, CUDNN, scale
        )

    return make


@pytest.mark.integration
@given(shapes, st.sampled_from([0, 3, 1000]), st.integers(1, 8), st.integers(1, 3), st.booleans())
def test_cudnns_rounded_blocks_equal_attention_on_each_sequence_alone(shape, row_cost, unit, units, with_sinks):
    make = on_cudnn(Tiling(row_cost, unit, unit * units))
    with CudnnOnACpu() as cudnn:
        assert_same_with_gradients(*layout(shape), None, 1e-9, with_sinks=with_sinks, make=make)
    assert cudnn.shapes
    for rows, keys, causal in cudnn.shapes:
        assert keys % unit == 0 and (rows == keys if causal else rows % (unit * units) == 0)


@pytest.mark.parametrize("shape", [[(0, 0, 64)], [(0, 0, 60), (0, 0, 4)], [(0, 0, 60), (0, 45, 20), (0, 45, 9)]])
def test_cudnns_blocks_in_bfloat16(shape):
    with CudnnOnACpu():
        assert_same_with_gradients(*layout(shape, torch.bfloat16), None, 0.1, make=on_cudnn(Tiling(3, 16, 32)))


def test_cudnn_gets_dense_tensors_from_sliced_projections_and_the_gradient_of_a_sum():
    tree, _ = layout([(0, 0, 20), (0, 10, 12)])
    fused = torch.randn(1, len(tree), 10, 32, dtype=torch.float64, requires_grad=True)
    with CudnnOnACpu():
        actual = on_cudnn(Tiling(0, 4, 8))(tree, CPU)(*fused.split([6, 2, 2], 2), 0, 0.3, None)
        [gradient] = torch.autograd.grad(actual.sum(), fused)
    expected = each_sequence_alone(tree, *fused.split([6, 2, 2], 2), None)
    torch.testing.assert_close((actual, gradient), (expected, *torch.autograd.grad(expected.sum(), fused)))


def test_one_padded_sequence_gets_cudnns_own_results_with_no_copy():
    tree = PrefixTree.build(grow([(0, 0, 250)])).padded(256)
    states = [torch.randn(1, 256, 2, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    results = []

    def keep(tensor):
        results.append(tensor)
        return tensor

    with CudnnOnACpu(keep, keep) as cudnn:
        output = on_cudnn(Tiling(60, 8, 8))(tree, CPU)(*states, 0, 0.3, None)
        gradients = torch.autograd.grad(output, states, output)
    assert cudnn.shapes == [(256, 256, True), (8, 8, True)]
    assert {tensor.data_ptr() for tensor in (output, *gradients)} < {tensor.data_ptr() for tensor in results}


def groups_of(groups, size, prompt, response):
    lengths = [prompt, response]
    return PrefixTree.build([np.repeat([group, 100 + row], lengths) for group in range(groups) for row in range(size)])


@pytest.mark.parametrize(
    ("shape", "is_faster"),
    [((1, 1, 0, 16_384), True), ((1, 4, 256, 4032), True), ((2, 8, 1024, 896), False), ((8, 8, 128, 240), False)],
)
def test_the_cost_rule_chooses_the_kernel_that_was_faster_on_an_h100(shape, is_faster):
    tree = groups_of(*shape)
    assert cudnn_is_faster(tree, tree_blocks(tree, TILING)) == is_faster


def test_the_start_up_check_has_every_kind_of_block():
    tree = cudnn_attention._probe_tree()
    kinds = {
        (block.causal, block.real_rows.start > 0, block.real_rows.stop < block.rows.size)
        for block in tree_blocks(tree, TILING)
    }
    assert kinds >= {(True, False, True), (True, True, True), (False, False, True)}


def cpu_fallback(tree, device):
    return BlockAttention(tree)


@pytest.fixture
def hopper(monkeypatch):
    """Lets a CPU choose cuDNN for a short tree, and returns a function that runs a checkpointed layer on it."""
    monkeypatch.setattr(cudnn_attention, "_is_hopper_or_later", lambda device: True)
    monkeypatch.setattr(cudnn_attention, "BLOCK_COST", 0)
    monkeypatch.setattr(cudnn_attention, "TILING", Tiling(3, 4, 8))
    monkeypatch.setattr(cudnn_attention, "PROBE", ((0, 41), (21, 11), (21, 9)))
    cudnn_attention._passes_check.cache_clear()

    def make(tree, device):
        attention = CudnnAttention(tree, device, cpu_fallback)
        return lambda *arguments: checkpoint(attention, *arguments, use_reentrant=False)

    def run(dtype=torch.bfloat16, size=64, window=None, cap=None):
        assert_same_with_gradients(*layout([(0, 0, 63)], dtype, size=size), window, 0.15, cap, make=make)

    yield run
    cudnn_attention._passes_check.cache_clear()


@pytest.mark.parametrize(
    "layer", [{}, {"dtype": torch.float32}, {"size": 32}, {"window": 9}, {"cap": 1.5}], ids=lambda layer: str(*layer)
)
def test_cudnn_gets_only_the_layers_that_it_suits(hopper, caplog, layer):
    with CudnnOnACpu() as cudnn:
        hopper(**layer)
    assert ((64, 64, True) in cudnn.shapes) == (not layer) and not caplog.text


def refuse(tensor):
    raise RuntimeError("No execution plans support the graph.")


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ({"spoil_gradient": refuse}, "does not run here: No execution plans"),
        ({"spoil_gradient": lambda gradient: gradient * 1.1}, "differs from it here by 10%"),
        ({"spoil_gradient": lambda gradient: gradient * torch.nan}, "differs from it here by nan"),
        ({"spoil_output": lambda output: output + torch.randn_like(output) / 1000}, "gives two outputs for one input"),
    ],
    ids=["no plan", "wrong gradients", "NaN", "not repeatable"],
)
def test_a_faulty_cudnn_is_left_out_with_one_warning(hopper, caplog, faults, reason):
    with CudnnOnACpu(**faults) as cudnn:
        hopper()
        hopper()
    assert caplog.text.count(f"cuDNN's {reason}") == 1 and (64, 64, True) not in cudnn.shapes


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 0, 16_300), (1, 4, 256, 4032), (1, 3, 4200, 4000)])
def test_on_the_gpu_cudnn_runs_only_if_asked_for_and_agrees_with_the_default_which_repeats_itself(shape, caplog):
    device, tree = torch.device("cuda", 0), groups_of(*shape)
    tree = tree.padded(-(-len(tree) // 256) * 256)
    upstream, *states = (
        torch.randn(1, len(tree), heads, 128, device=device).bfloat16().requires_grad_() for heads in (16, 16, 8, 8)
    )
    results, used_cudnn = [], []
    for deterministic in (True, True, False):
        output = packed_attention(tree, device, None, deterministic)(*states, 0, 0.1, None)
        used_cudnn.append("MergedBlocks" in output.grad_fn.name())
        results.append([output, *torch.autograd.grad(output, states, upstream)])
    assert used_cudnn == [False, False, torch.cuda.get_device_capability(device) >= (9, 0)]
    assert "cuDNN" not in caplog.text
    for default, again, fast in zip(*results, strict=True):
        assert default.equal(again) and (fast.float() - default).norm() < 0.01 * default.float().norm()
