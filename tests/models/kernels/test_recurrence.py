"""The choice of a kernel for recurrent layers, and the packed calls that flash-linear-attention's gets."""

import functools
import itertools
import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_5 import modeling_qwen3_5

from rlhf.models.kernels import recurrence
from rlhf.models.kernels.recurrence import TreeRecurrence
from rlhf.models.prefix_tree import PrefixTree
from tests.support.trees import grow

CHUNKED, STEPWISE = (
    recurrence.plain_pytorch(getattr(modeling_qwen3_5, f"torch_{kind}_gated_delta_rule"))
    for kind in ("chunk", "recurrent")
)
# Three levels: a shared prefix, two prompts, and responses whose lengths would make several padded batches.
TREE = PrefixTree.build(grow([(0, 0, 230), (0, 30, 5), (0, 30, 120), (0, 10, 40), (3, 25, 1), (0, 0, 7)]))


def packed_kernel(q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
    """Stands in for flash-linear-attention, which needs a GPU, with its rules for a packed row."""
    assert len(q) == 1 and len(initial_state) == len(cu_seqlens) - 1 and cu_seqlens.equal(cu_seqlens_cpu)
    results = [
        CHUNKED(*(x[:, start:end] for x in (q, k, v, g, beta)), initial_state=state[None], **options)
        for (start, end), state in zip(itertools.pairwise(cu_seqlens.tolist()), initial_state, strict=True)
    ]
    return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])


def with_backward(hook):
    def kernel(*inputs, **keywords):
        output, states = packed_kernel(*inputs, **keywords)
        output.register_hook(hook)
        return output, states

    return kernel


def refuse(gradient):
    raise RuntimeError("Triton 3.6 is wrong on Hopper")


@pytest.fixture(autouse=True)
def unchecked():
    recurrence._checked_kernel.cache_clear()


@pytest.fixture
def install(monkeypatch):
    def install(kernel):
        module = kernel and types.SimpleNamespace(chunk_gated_delta_rule=kernel)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
        monkeypatch.setattr(recurrence, "_suits_kernel", lambda key: True)

    return install


def error_over_the_tree(dtype=torch.float32, device="cpu"):
    """Against the stepwise rule on each sequence alone, in value and gradient. The layer is checkpointed."""
    generator, shape = torch.Generator().manual_seed(0), (len(TREE), 2)
    inputs = [torch.randn(*shape, size, generator=generator).to(dtype) for size in (16, 16, 32)]
    inputs += [-0.1 * torch.rand(shape, generator=generator), torch.rand(shape, generator=generator).to(dtype)]
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    tree, rule = TreeRecurrence(TREE, torch.device(device)), recurrence.DeltaRule(STEPWISE)
    actual = checkpoint(tree.scan, inputs, rule, 0, use_reentrant=False)
    expected = torch.zeros_like(actual)
    for path in (path.tolist() for path in TREE.paths):
        expected[path] = STEPWISE(*(tensor[None, path] for tensor in inputs), use_qk_l2norm_in_kernel=True)[0][0]
    direction = torch.randn(actual.shape, generator=generator).to(actual)
    results = ((output, *torch.autograd.grad(output, inputs, direction)) for output in (actual, expected))
    return max(((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(*results, strict=True))


def test_an_unwrapped_function_is_the_models_own_code_and_cannot_choose_a_kernel():
    assert CHUNKED.__code__.co_filename == modeling_qwen3_5.__file__


def test_the_kernel_gets_each_level_of_a_tree_as_one_row(install, caplog):
    calls = []

    def kernel(*inputs, **keywords):
        calls.append(keywords["cu_seqlens"].diff().tolist())
        return packed_kernel(*inputs, **keywords)

    install(kernel)
    assert error_over_the_tree() < 1e-4 and not caplog.text
    assert calls[:4] == [list(recurrence.PROBE_LENGTHS), [10], [20, 15], [200, 120, 25, 7, 5, 1]]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (None, "is not installed. Run `pip install flash-linear-attention`"),
        (with_backward(refuse), "does not run here: Triton 3.6 is wrong on Hopper"),
        (with_backward(lambda gradient: gradient * 1.2), "differs from PyTorch here by 2"),
    ],
    ids=["absent", "refuses the backward pass", "wrong gradients"],
)
def test_without_a_sound_kernel_it_warns_once_and_is_still_right(install, caplog, kernel, reason):
    install(kernel)
    assert error_over_the_tree() < 1e-4
    assert caplog.text.count(f"flash-linear-attention {reason}") == 1


def test_the_kernel_can_be_checked_while_sampling(install):
    install(packed_kernel)
    with torch.inference_mode():
        assert recurrence.DeltaRule(STEPWISE).accepts_packed([torch.zeros(1, 2, 16)] * 3)


def test_an_installed_kernel_never_gets_a_cpus_tensors():
    @functools.wraps(lambda tensor: "PyTorch")
    def as_transformers_wraps_it(tensor):
        return "kernel"

    call = recurrence._plain_on_a_cpu(as_transformers_wraps_it)
    assert [call(torch.zeros(1, device=device)) for device in ("cpu", "meta")] == ["PyTorch", "kernel"]


def test_a_cpu_is_not_warned(caplog):
    assert error_over_the_tree(torch.bfloat16) < 0.03 and not caplog.text


@pytest.mark.gpu
def test_on_a_gpu_with_whichever_kernel_is_installed():
    assert error_over_the_tree(torch.bfloat16, "cuda") < 0.03
