"""The doctor's comparisons notice small faults, and its cases and tiny models cover what they should."""

import functools
import re

import pytest
import torch
from transformers import AutoConfig

from rlhf.doctor import attention, decoding, head
from rlhf.doctor.findings import Status, judge
from rlhf.doctor.models import WINDOW, shrink, write_model
from rlhf.doctor.side_by_side import side_by_side
from rlhf.doctor.versions import SUPPORTED
from rlhf.models.heads import soft_capped
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.local import cache, prefill
from tests.support.runs import ROOT

CPU = torch.device("cpu")


def test_the_gpu_cases_cover_every_length_and_ratio():
    assert {case.tokens for case in attention.GPU_CASES} >= {1, 33, 127, 128, 129}
    assert {case.ratio for case in attention.GPU_CASES if case.tokens > 1} == {1, 2, 3, 4, 7, 8}
    assert all(len(attention.tree_of(layout)) == tokens for tokens, layout in attention.LAYOUTS.items())
    assert min(attention.LAYOUTS[attention.LONG][1]) > 4096
    assert {case.window for case in attention.GPU_CASES if case.tokens == attention.LONG} == {None, 4096}


def spoil_one_token(output):
    return torch.cat([output[:, :-100], output[:, -100:-99] * 1.2, output[:, -99:]], 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda attend, q, k, v, scale, window: attend(q, k, v, 0, scale, window - 1),
        lambda attend, q, k, v, scale, window: attend(q, k, v, 0, q.shape[-1] ** -0.5, window),
        lambda attend, q, k, v, scale, window: attend(q, k.flip(2), v.flip(2), 0, scale, window),
        lambda attend, q, k, v, scale, window: attend(q, k + 0.2 * (k - k.detach()), v, 0, scale, window),
        lambda attend, q, k, v, scale, window: spoil_one_token(attend(q, k, v, 0, scale, window)),
        lambda attend, q, k, v, scale, window: attend(q, k, v, 0, scale, window) * torch.nan,
        None,
    ],
    ids=["window", "default scale", "key heads", "key gradient", "one token", "nan", "branches see each other"],
)
def test_faults_in_attention_show(monkeypatch, fault, dtype):
    real = attention.packed_attention

    def packed_attention(tree, device):
        if fault is None:
            return real(attention.tree_of([(0, len(tree))]), device)
        return lambda q, k, v, layer, scale, window, *_: fault(real(tree, device), q, k, v, scale, window)

    case = attention.Case(512, 3, attention.WINDOW, dtype)
    assert judge("", attention.compare(case, CPU)).status == Status.OK
    monkeypatch.setattr(attention, "packed_attention", packed_attention)
    assert judge("", attention.compare(case, CPU)).status == Status.FAILED


@pytest.mark.parametrize("case", [case for case in attention.CPU_CASES if case.large], ids=str)
def test_the_trainers_attention_is_right_on_keys_of_qwen25s_size(case):
    finding = judge("", attention.compare(case, CPU))
    assert finding.status == Status.OK, finding.text


@pytest.mark.parametrize(("module", "stage"), [(cache, "decoding"), (prefill, "prefill")])
def test_scores_in_bfloat16_show_in_the_local_engine(monkeypatch, module, stage):
    assert judge("", decoding.compare_decoding(CPU, 3e-2)).status == Status.OK
    monkeypatch.setattr(module, "attention_scores", lambda q, k, scale, cap: soft_capped(q * scale @ k.mT, cap))
    finding = judge("", decoding.compare_decoding(CPU, 3e-2))
    assert finding.status == Status.FAILED and stage in finding.text


@pytest.mark.slow
@pytest.mark.integration
def test_cases_give_the_same_distances_in_processes_of_their_own():
    groups = [[attention.Case(33, ratio, None, "float32")] for ratio in (1, 2, 3)]
    compare = functools.partial(attention.compare_each, device=CPU)
    assert side_by_side(compare, groups, 2) == side_by_side(compare, groups, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("temperature", "entropy_gradient"), [(1.0, True), (head.TEMPERATURE, False)])
def test_faults_in_the_head_show(monkeypatch, temperature, entropy_gradient, dtype):
    real = head.LogprobHead
    monkeypatch.setattr(head, "LogprobHead", lambda weight, *_: real(weight, temperature, entropy_gradient))
    assert judge("", head.compare(head.Case(33, head.SMALL, True, dtype), CPU)).status == Status.FAILED


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_shrunk_model_keeps_its_familys_ways(architecture, tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
    windows = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 20}
    real = AutoConfig.for_model(
        architecture, hidden_size=1792, head_dim=32, num_attention_heads=56, num_key_value_heads=8, pad_token_id=30000,
        num_hidden_layers=28, max_position_embeddings=32768, rope_parameters=rope, tie_word_embeddings=False,
        **windows if architecture.startswith("qwen") else {},
    )  # fmt: skip
    tiny = open_pretrained(str(write_model(tmp_path, shrink(real, tensor_parallel=4))), "model.name").config
    assert (tiny.model_type, tiny.num_attention_heads, tiny.num_key_value_heads) == (architecture, 28, 4)
    assert (tiny.head_dim, tiny.rope_parameters, tiny.tie_word_embeddings) == (32, real.rope_parameters, False)
    if architecture.startswith("qwen"):
        assert (tiny.layer_types, tiny.sliding_window) == (["full_attention", "sliding_attention"], WINDOW)


def test_the_supported_versions_are_the_requirements():
    ranges = re.findall(r"^(\w+)>=(\S+),<(\S+)", (ROOT / "requirements/trainer.txt").read_text(), re.MULTILINE)
    assert SUPPORTED.items() <= {name: (oldest, beyond) for name, oldest, beyond in ranges}.items()
