"""Model folders as people have them, in and out."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.cli import main
from rlhf.models.pretrained import open_pretrained
from tests.support.adapters import with_sft_adapter
from tests.support.models import load, update_error, weights_of
from tests.support.oracle import Oracle
from tests.support.runs import live_settings, make_rollouts, merge, read_rows, replay_settings, train, write_rows

ONE_STEP = {"train": {"steps": 1}}


def edited(model, folder, tensors=None, **config):
    """A copy with other keys in config.json, or other tensors. A value of `...` drops its key."""
    shutil.copytree(model, folder)
    settings = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: v for key, v in settings.items() if v is not ...}))
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.integration
@pytest.mark.parametrize("with_model", [True, False], ids=["beside its model", "alone"])
def test_training_starts_from_a_model_and_its_sft_adapter(tiny, tmp_path, with_model):
    (both, merged), rows = with_sft_adapter(tiny(), tmp_path / "sft", with_model), make_rollouts()
    rollouts = write_rows(tmp_path / "rollouts.jsonl", rows)
    train(settings := replay_settings(both, rollouts, tmp_path / "run", algorithm={"name": "ppo", "kl_coef": 0.2}))
    expected = Oracle(merge(settings, {"model": {"name": str(merged)}})).run(rows).policy
    assert update_error(merged, expected, tmp_path / "run/model") < 1e-4


@pytest.mark.integration
def test_under_lora_too_and_the_new_adapter_includes_it(tiny, tmp_path):
    both, merged = with_sft_adapter(tiny(), tmp_path / "sft")
    keys = {"model": {"lora": {"rank": 2, "target_modules": ["q_proj", "v_proj"]}}, "train": {"steps": 2}}
    for model, output in ((both, "run"), (merged, "expected")):
        train(merge(live_settings(model, tmp_path, output, algorithm={"kl_coef": 0.1}), keys))
    assert update_error(merged, tmp_path / "expected/model", tmp_path / "run/model") < 1e-4
    adapted = peft.PeftModel.from_pretrained(load(tiny()), tmp_path / "run/model/adapter").merge_and_unload()
    assert update_error(merged, adapted, tmp_path / "run/model") < 1e-4
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert weights_of(tmp_path / "out").equal(weights_of(tmp_path / "run/model"))


def test_an_adapter_that_is_more_than_lora_is_merged_and_no_partial_one_is_written(tiny, tmp_path, caplog):
    both, merged = with_sft_adapter(tiny(), tmp_path / "sft", use_dora=True)
    train(merge(live_settings(both, tmp_path, optimizer={"lr": 0}, **ONE_STEP), {"model": {"lora": {}}}))
    assert update_error(tiny(), merged, tmp_path / "run/model") < 1e-4
    assert not (tmp_path / "run/model/adapter").exists() and "No adapter is written" in caplog.text


def test_an_adapter_whose_tensors_fit_no_layer_is_refused(tiny, tmp_path):
    file = with_sft_adapter(tiny(), tmp_path / "sft")[0] / "adapter_model.safetensors"
    save_file(
        {name.replace(".layers", ".language_model.layers"): t.clone() for name, t in load_file(file).items()}, file
    )
    with pytest.raises(rlhf.InputError, match="cannot be merged"):
        train(live_settings(file.parent, tmp_path))


def test_an_exports_config_keeps_the_keys_that_transformers_4_reads(tiny, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    old = {"rope_parameters": ..., "dtype": ..., "torch_dtype": "float32", "rope_theta": 5e5, "rope_scaling": scaling}
    model = edited(tiny(), tmp_path / "base", **old)
    train(merge(live_settings(model, tmp_path, **ONE_STEP), {"model": {"dtype": "bfloat16"}}))
    expected = json.loads((model / "config.json").read_text()) | {"torch_dtype": "bfloat16"}
    shutil.rmtree(model)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert all(json.loads((tmp_path / out / "config.json").read_text()) == expected for out in ("run/model", "out"))


@pytest.mark.parametrize("stated", [32, 128])
def test_yarn_makes_room_for_longer_prompts(tiny, tmp_path, stated):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    settings = live_settings(tiny("qwen3", max_position_embeddings=stated, rope_parameters=rope), tmp_path, **ONE_STEP)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "w5 " * words} for words in (115, 130)])
    (row,) = train(settings)
    assert {len(one["prompt_tokens"]) for one in read_rows(tmp_path / "run/rollouts.jsonl")} == {118}
    assert row["max_seq_mult_prob_error"] < 1.001


def test_longrope_is_refused_with_a_way_out_that_works(tiny, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
    keys = {"original_max_position_embeddings": 8}
    with pytest.raises(rlhf.InputError, match=r"LongRoPE.*set long_factor to the value of short_factor"):
        open_pretrained(str(edited(tiny("phi3"), tmp_path / "base", rope_parameters=rope, **keys)), "model.name")
    fixed = edited(tiny("phi3"), tmp_path / "fixed", rope_parameters=rope | {"long_factor": [1.0, 1.5]}, **keys)
    assert train(live_settings(fixed, tmp_path, **ONE_STEP))[0]["max_seq_mult_prob_error"] < 1.001


def test_a_processor_and_tensors_that_transformers_skips_are_exported_too(tiny, tmp_path):
    tensors = load_file(tiny("qwen3_5") / "model.safetensors") | {"mtp.fc.weight": torch.arange(6.0)}
    model = edited(tiny("qwen3_5"), tmp_path / "base", tensors)
    (model / "preprocessor_config.json").write_text('{"patch_size": 2}')
    train(live_settings(model, tmp_path, **ONE_STEP))
    moved = model.rename(tmp_path / "moved")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--base", str(moved)]) == 0
    for folder in (tmp_path / "run/model", tmp_path / "out"):
        assert load_file(folder / "model.safetensors")["mtp.fc.weight"].equal(torch.arange(6.0))
        assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 2}'


def as_fp8(name, tensor):
    """The stored tensors, and what they stand for."""
    if not name.endswith(("proj.weight", "mqa.weight")):
        return {name: tensor}, tensor
    scales = 2.0 ** torch.randint(-6, -2, [-(-size // 8) for size in tensor.shape])
    spread = torch.kron(scales, torch.ones(8, 8))[: len(tensor), : tensor.shape[1]]
    narrow = (tensor * 16).to(torch.float8_e4m3fn)
    return {name: narrow, f"{name}_scale_inv": scales}, narrow.float() * spread


def as_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    codes = torch.randint(16, (*tensor.mT.shape[:2], tensor.shape[1] // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(120, 125, codes.shape[:3], dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    wide = torch.cat([sizes, -sizes])[codes.long()] * 2.0 ** (exponents[..., None] - 127.0)
    return {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}, wide.flatten(2).mT


@pytest.mark.parametrize(
    ("family", "quantize", "settings"),
    [
        ("deepseek_v3", as_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}),
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    ],
)
def test_a_quantized_model_is_refused_with_a_command_that_widens_it(tiny, tmp_path, family, quantize, settings):
    plain = tiny(family, hidden_size=32, intermediate_size=32)
    pairs = {name: quantize(name, tensor) for name, tensor in load_file(plain / "model.safetensors").items()}
    tensors = {name: tensor for stored, _ in pairs.values() for name, tensor in stored.items()}
    model = edited(plain, tmp_path / "base", tensors, quantization_config=settings)
    with pytest.raises(rlhf.InputError, match=f"rlhf export {model} FOLDER"):
        train(live_settings(model, tmp_path))
    assert main(["export", str(model), str(tmp_path / "wide")]) == 0
    widened = {name: tensor.float() for name, tensor in load_file(tmp_path / "wide/model.safetensors").items()}
    torch.testing.assert_close(widened, {name: wide for name, (_, wide) in pairs.items()}, atol=0, rtol=2**-8)
    assert train(live_settings(tmp_path / "wide", tmp_path, **ONE_STEP))[0]["max_seq_mult_prob_error"] < 1.001


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w5"}]}]},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]},
        {"prompt": "w5", "image": {"path": "cat.png", "bytes": None}},
        {"prompt": "w5", "images": ["cat.png"]},
    ],
)
def test_a_row_with_an_image_is_refused(tiny, tmp_path, row):
    settings = live_settings(tiny("gemma3"), tmp_path)
    write_rows(tmp_path / "prompts.jsonl", [row])
    with pytest.raises(rlhf.InputError, match="an image, audio or video, and only text"):
        train(settings)


@pytest.mark.integration
def test_an_exported_adapter_names_the_bare_base_and_can_be_trained_on(tiny, tmp_path):
    alone, _ = with_sft_adapter(tiny(), tmp_path / "sft", with_model=False)
    train(merge(live_settings(alone, tmp_path), {"model": {"lora": {"rank": 2}}, "train": {"steps": 1}}))
    adapter = tmp_path / "run/model/adapter"
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path == str(tiny())
    train(live_settings(adapter, tmp_path, "next", optimizer={"lr": 0}, train={"steps": 1}))
    assert update_error(tiny(), tmp_path / "run/model", tmp_path / "next/model") < 1e-4
