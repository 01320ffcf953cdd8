"""The layers' fused parts, eager and through Inductor, against transformers' own in float64."""

import logging

import pytest
import torch
from peft import PeftModel
from torch.utils._pytree import tree_map_only

import rlhf
from rlhf.config.recipe import TrainConfig
from rlhf.memory.training import saved_per_layer
from rlhf.models import heads
from rlhf.models.compile_check import compiled_matches_eager
from rlhf.models.kernels import compiling, fused_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.networks import language_model
from rlhf.models.packing import pack
from rlhf.models.pretrained import open_pretrained
from rlhf.models.shape import ModelShape
from rlhf.trainer import engine
from tests.support.models import load, update_error
from tests.support.oracle import Oracle
from tests.support.own_loop import make_items, pair_loss, plain_outputs, policy_settings
from tests.support.runs import (
    command,
    finish,
    make_rollouts,
    merge,
    replay_settings,
    start,
    train,
    write_recipe,
    write_rows,
)
from tests.support.samples import sequence
from tests.support.small_zero import shrink_thresholds

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def network_of(folder, dtype=torch.float32):
    return language_model(open_pretrained(str(folder), "model.name"), dtype, 0.8)


def compiled_run(tiny, folder):
    rows = make_rollouts()
    rollouts = write_rows(folder / "rollouts.jsonl", rows)
    keys = {"train": {"compile": True, "micro_batch_tokens": 90}, "algorithm": {"entropy_coef": 0.03, "kl_coef": 0.2}}
    settings = replay_settings(tiny("qwen3"), rollouts, folder / "run", **keys)
    return settings, lambda: update_error(tiny("qwen3"), Oracle(settings).run(rows).policy, folder / "run/model")


@pytest.mark.integration
def test_a_compiled_update_equals_the_oracles(tiny, tmp_path, caplog, monkeypatch):
    settings, error = compiled_run(tiny, tmp_path)
    train(merge(settings, {"output_dir": str(tmp_path / "first"), "train": {"steps": 1}}))  # compiles
    monkeypatch.setattr(engine, "compiled_matches_eager", lambda *_: True)  # that comparison runs eager layers too
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(settings)
    assert error() < 1e-4 and "without compiled layers" not in caplog.text
    names = {event.name for event in profile.events()}
    assert any(name.startswith("Torch-Compiled Region") for name in names)
    assert "aten::silu_backward" not in names, "the gate's gradient ran eagerly"


@pytest.mark.parametrize(
    ("module", "name"),
    [(fused_layers, f"_{block}_{way}") for block in ("norm", "mlp", "qkv") for way in ("forward", "backward")]
    + [(heads, "_summarize")],
)
def test_compiled_code_that_differs_falls_back_to_eager_with_a_warning(tiny, monkeypatch, caplog, module, name):
    def miscompile(function, enabled):
        def wrong(*arguments):
            result = function(*arguments)
            return tree_map_only(torch.Tensor, lambda tensor: tensor * 1.01, result)

        return wrong if enabled and function is getattr(module, name) else function

    for each in (fused_layers, heads):
        monkeypatch.setattr(each, "fused", miscompile)
    with caplog.at_level(logging.WARNING):
        assert not compiled_matches_eager(network_of(tiny("qwen3")), torch.float32, DEVICE, 64)
    assert "differs from eager PyTorch" in caplog.text and "train.compile=false" in caplog.text


def test_a_variant_that_does_not_build_in_mid_run_falls_back_to_eager(monkeypatch, caplog):
    def no_single_rows(graph, inputs):
        if len(inputs[-1]) == 1:
            raise RuntimeError("a compiler's bug")
        return graph.forward

    monkeypatch.setattr(compiling, "_build_failures", [])
    monkeypatch.setattr(compiling, "compiled", lambda function: torch.compile(function, backend=no_single_rows))
    doubled = compiling.fused(lambda rows: rows * 2, True)
    assert doubled(torch.ones(3, 2)).sum() == 12 and "does not build" not in caplog.text
    assert [doubled(torch.ones(1, 2)).sum() for _ in range(2)] == [4, 4]
    assert caplog.text.count("the compiled code does not build") == 1


@pytest.mark.integration
def test_with_no_compiler_a_run_warns_and_trains_all_the_same(tiny, tmp_path):
    settings, error = compiled_run(tiny, tmp_path)
    environment = {
        "DS_ACCELERATOR": "cpu",
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    status, output = finish(start(command("train", write_recipe(tmp_path / "r.yaml", settings)), env=environment))
    assert status == 0 and "compiled code does not build" in " ".join(output.split()), output
    assert error() < 1e-4


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"hidden_act": "gelu", "attention_bias": True, "sliding_window": 3}),  # Llama ignores the window
        ("mistral", {"sliding_window": 3}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ],
)
def test_fused_layers_give_the_gradients_of_transformers(tiny, architecture, config):
    folder, tokens = tiny(architecture, **config), list(range(5, 17))
    network, plain = network_of(folder, torch.float64), load(folder)
    fused_layers.fuse_layers(network.model)
    speed_up_linear_layers(network)
    batch = pack([sequence(prompt=tokens[:1], response_tokens=tokens[1:])], 0, 1, CPU)
    network(batch)[:, 0].sum().backward()
    (plain(torch.tensor([tokens])).logits[0] / 0.8).log_softmax(1)[range(11), tokens[1:]].sum().backward()
    ours, theirs = ({name: p.grad for name, p in model.named_parameters()} for model in (network, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    ("architecture", "compile"),
    [("qwen2", False), ("qwen3", False), ("phi3", False), pytest.param("qwen3", True, marks=pytest.mark.integration)],
)
def test_with_lora_the_update_is_pefts(tiny, tmp_path, monkeypatch, caplog, architecture, compile, stage):
    """The second step is the one that counts, since LoRA's first has a factor of 0."""
    shrink_thresholds(monkeypatch.setattr)
    folder, pairs = tiny(architecture), make_items(0)[1]
    settings = policy_settings(folder, tmp_path, zero_stage=stage, compile=compile)
    with rlhf.Policy(settings, ["model.lora={rank: 3, alpha: 7}"]) as policy:
        for name in ("first", "second"):
            policy.forward_backward(pairs, pair_loss)
            policy.optim_step(0.1)
            policy.export(tmp_path / name)
    model = PeftModel.from_pretrained(load(folder), tmp_path / "first/adapter", is_trainable=True).eval()
    sum(pair_loss(pair, [plain_outputs(model, one) for one in pair]) for pair in pairs).backward()
    ours = dict(PeftModel.from_pretrained(load(folder), tmp_path / "second/adapter").named_parameters())
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in trained.items():
        assert ((weight - ours[name]) / 0.1 - weight.grad).norm() < 1e-3 * weight.grad.norm(), name
    assert trained and "without compiled layers" not in caplog.text


def kept_and_estimated(tiny, architecture, layer_type=None, dtype=torch.float32, **sizes):
    """The numbers that a third layer adds for each token."""
    batch = pack([sequence(prompt=[5] * 201, response_tokens=[token] * 250) for token in (6, 7)], 0, 1, CPU)

    def kept(layers):
        kinds = {"layer_types": ["full_attention"] + [layer_type] * (layers - 1)} if layer_type else {}
        network, sizes_ = network_of(tiny(architecture, num_hidden_layers=layers, **kinds, **sizes), dtype), {}
        fused_layers.fuse_layers(network.model)
        speed_up_linear_layers(network)

        def note(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                sizes_[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            graph = network(batch)  # alive, so that no two of its tensors have had one address
        assert graph.requires_grad
        shape = ModelShape.of(network.model.config)
        return sum(sizes_.values()) / (699 * dtype.itemsize), layers * saved_per_layer(
            shape, TrainConfig(), dtype.itemsize
        )

    return [three - two for two, three in zip(kept(2), kept(3), strict=True)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_layer_keeps_what_the_memory_estimate_says(tiny, architecture):
    kept, estimated = kept_and_estimated(tiny, architecture)
    assert kept == pytest.approx(estimated, rel=0.03)


PUBLISHED_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}


@pytest.mark.parametrize(
    ("architecture", "layer_type", "sizes"),
    [("phi3", None, {}), ("gemma3_text", "full_attention", {}), ("qwen3_5_text", "linear_attention", PUBLISHED_HEADS)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_for_other_layers_the_estimate_is_within_a_fifth(tiny, architecture, layer_type, sizes, dtype):
    kept, estimated = kept_and_estimated(tiny, architecture, layer_type, dtype, **sizes)
    assert estimated == pytest.approx(kept, rel=0.2)
