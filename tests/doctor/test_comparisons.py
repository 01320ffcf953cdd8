"""The doctor's comparisons notice small faults, and its cases and tiny models cover what they should."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from rlhf.config import load_recipe
from rlhf.doctor import decoding_check
from rlhf.doctor import kernel_checks as checks
from rlhf.doctor.installation_checks import SUPPORTED
from rlhf.doctor.parts import Comparison, PartContext, Status, summarize
from rlhf.doctor.tiny_runs import WINDOW, shrink, write_model
from rlhf.models.heads import HeadOptions, LogprobHead, soft_capped
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.local import attention, prefill
from rlhf.samplers.local.graphs import StepGraphs
from tests.support.recording import OperatorRecorder
from tests.support.runs import ROOT

CPU = torch.device("cpu")
GPU_CASES = checks.ATTENTION_CASES["cuda"]


def test_the_gpu_cases_cover_every_length_and_ratio():
    assert {case.tokens for case in GPU_CASES} >= {1, 33, 127, 128, 129}
    assert {case.ratio for case in GPU_CASES if case.tokens > 1} == {1, 2, 3, 4, 7, 8}
    assert all(len(checks.tree_of(layout)) == tokens for tokens, layout in checks.LAYOUTS.items())
    assert min(checks.LAYOUTS[checks.LONG][1]) > 4096
    assert {case.window for case in GPU_CASES if case.tokens == checks.LONG} == {None, 4096}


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
    real = checks.packed_attention

    def packed_attention(tree, device):
        if fault is None:
            return real(checks.tree_of([(0, len(tree))]), device)
        return lambda q, k, v, layer, scale, window, *_: fault(real(tree, device), q, k, v, scale, window)

    case = checks.AttentionCase(512, 3, checks.WINDOW, dtype)
    assert summarize("", checks.compare_attention(case, CPU)).status == Status.OK
    monkeypatch.setattr(checks, "packed_attention", packed_attention)
    assert summarize("", checks.compare_attention(case, CPU)).status == Status.FAILED


@pytest.mark.parametrize("case", [case for case in checks.ATTENTION_CASES["cpu"] if case.large], ids=str)
def test_the_trainers_attention_is_right_on_keys_of_qwen25s_size(case):
    finding = summarize("", checks.compare_attention(case, CPU))
    assert finding.status == Status.OK, finding.text


@pytest.mark.parametrize(("module", "stage"), [(attention, "decoding"), (prefill, "prefill")])
def test_scores_in_bfloat16_show_in_the_local_engine(monkeypatch, module, stage):
    assert summarize("", checks.compare_decoding(CPU)).status == Status.OK
    monkeypatch.setattr(module, "attention_scores", lambda q, k, scale, cap: soft_capped(q * scale @ k.mT, cap))
    finding = summarize("", checks.compare_decoding(CPU))
    assert finding.status == Status.FAILED and stage in finding.text


@pytest.mark.integration
def test_the_decoding_check_fails_on_wrong_logprobs_and_warns_without_graphs(monkeypatch, tmp_path):
    def finding_with(recorder):
        monkeypatch.setattr(decoding_check, "graphs_for", lambda device: StepGraphs(recorder))
        return decoding_check.check_decoding(PartContext(load_recipe("quickstart", ["train.compile=false"]), tmp_path))

    class Refusing(OperatorRecorder):
        def record(self, function):
            raise RuntimeError("no capture here")

    class Forgetful(OperatorRecorder):
        def replay(self):  # it passes the engine's own check, and then repeats its tokens
            result = super().replay()
            self.calls = []
            return result

    monkeypatch.setattr(
        decoding_check, "connect", lambda _: SimpleNamespace(device=CPU, rank=0, gather=lambda _: [None])
    )
    assert finding_with(OperatorRecorder()).status == Status.OK
    assert finding_with(Forgetful()).status == Status.FAILED
    finding = finding_with(Refusing())
    assert finding.status == Status.WARNING and "no capture here" in finding.text


@pytest.mark.slow
@pytest.mark.integration
def test_cases_give_the_same_errors_in_processes_of_their_own():
    cases = [checks.AttentionCase(33, ratio, None, "float32") for ratio in (1, 2, 3)]
    assert checks.compare_attention_cases(cases, CPU, 2) == checks.compare_attention_cases(cases, CPU, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("temperature", "entropy_gradient"), [(1.0, True), (checks.TEMPERATURE, False)])
def test_faults_in_the_head_show(monkeypatch, temperature, entropy_gradient, dtype):
    case = checks.HeadCase(33, checks.SMALL_VOCABULARY, True, dtype)
    assert summarize("", checks.compare_head(case, CPU)).status == Status.OK
    monkeypatch.setattr(checks, "LogprobHead", lambda weight, _: LogprobHead(weight, temperature))
    monkeypatch.setattr(checks, "HeadOptions", lambda **_: HeadOptions(entropy_gradient=entropy_gradient))
    assert summarize("", checks.compare_head(case, CPU)).status == Status.FAILED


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


def test_a_failure_names_the_error_that_is_furthest_over_its_limit():
    comparisons = [Comparison("bfloat16", "rough", 3e-2, 2e-2), Comparison("float32", "fine", 1e-3, 1e-5)]
    assert summarize("", comparisons).text.startswith("float32: fine is off by 1.0e-03")
    assert summarize("", [*comparisons, Comparison("export", "exact", 1e-9, 0)]).text.startswith("export: exact")
    assert summarize("", [Comparison("export", "exact", 0.0, 0)]).status == Status.OK
