"""Runs that start from a checkpoint or an adapter."""

import shutil

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from tests.support.models import load, update_error, weights_of
from tests.support.offline import offline_settings
from tests.support.oracle import token_outputs
from tests.support.runs import live_settings, make_rollouts, merge, read_rows, replay_settings, write_rows

pytestmark = pytest.mark.integration

ONE_STEP = {"train": {"steps": 1}}
FILE = "adapter_model.safetensors"


def lora(**keys):
    return {"model": {"lora": keys}}


def peft_adapter(model, folder, **keys):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **keys)
    peft.get_peft_model(load(model).float(), config).save_pretrained(folder)
    return folder


def test_a_checkpoint_is_evaluated_and_trained_on_like_its_export_even_once_it_has_gone(tiny, tmp_path, capsys):
    first = rlhf.train(live_settings(tiny(), tmp_path, "first", **ONE_STEP))
    checkpoint, rows = first / "checkpoints/step-000001", [{"prompt": "w5"}, {"prompt": "w6 w7"}]

    def settings(model, output, steps=2):
        algorithm = {"kl_coef": 0.1, "reference_model": str(model)}
        return live_settings(model, tmp_path, output, algorithm=algorithm, train={"steps": steps})

    scored = [rlhf.evaluate(settings(model, "scored"), data=rows) for model in (checkpoint, first / "model")]
    assert scored[0] == scored[1] and not list((tmp_path / "scored").rglob("*.safetensors"))
    expected = weights_of(rlhf.train(settings(first / "model", "expected")) / "model")
    run = rlhf.train(settings(checkpoint, "next", 1))
    assert main(["check", str(run / "config.yaml"), "--show", "1", "--memory"]) == 0
    with pytest.raises(rlhf.InputError, match="is a run folder"):
        rlhf.train(settings(first, "wrong"))
    shutil.rmtree(first)
    assert weights_of(rlhf.train(settings(checkpoint, "next")) / "model").equal(expected)


@pytest.mark.parametrize("keys", [{}, {"use_rslora": True}], ids=["plain", "rslora"])
def test_an_adapter_trains_on_as_it_would_in_peft(tiny, tmp_path, keys):
    adapter = peft_adapter(tiny(), tmp_path / "adapter", **keys)
    rows = [row for row in make_rollouts(steps=1) if row["group"] == "g3"]
    rows = [{key: row[key] for key in row if key not in ("action_mask", "turns")} for row in rows]
    settings = replay_settings(adapter, write_rows(tmp_path / "r.jsonl", rows), tmp_path / "run", **ONE_STEP)
    run = rlhf.train(merge(settings, lora() | {"algorithm": {"name": "dr_grpo", "kl_coef": 0.5}}))

    expected = peft.PeftModel.from_pretrained(load(tiny()), adapter, is_trainable=True)
    mean = sum(row["reward"] for row in rows) / len(rows)
    loss = -sum((row["reward"] - mean) * token_outputs(expected, row, 0.8)[0].sum() for row in rows) / (len(rows) * 20)
    loss.backward()
    torch.optim.SGD([p for p in expected.parameters() if p.requires_grad], 0.1).step()
    start, got = (peft.PeftModel.from_pretrained(load(tiny()), one) for one in (adapter, run / "model/adapter"))
    assert got.peft_config["default"].r == 3
    start, expected = start.merge_and_unload(), expected.merge_and_unload()
    assert update_error(start, expected, got.merge_and_unload()) < 1e-3
    assert update_error(start, expected, run / "model") < 1e-3
    assert read_rows(run / "metrics.jsonl")[0]["kl"] < 1e-9  # the reference is the start, adapter and all


def test_it_resumes_exports_and_trains_on_again_from_a_checkpoint(tiny, tmp_path):
    adapter = peft_adapter(tiny(), tmp_path / "adapter")
    settings = merge(live_settings(adapter, tmp_path, train={"steps": 2}), lora())
    expected = weights_of(rlhf.train(settings | {"output_dir": str(tmp_path / "whole")}) / "model")
    rlhf.train(merge(settings, ONE_STEP))
    run = rlhf.train(settings)
    assert weights_of(run / "model").equal(expected)
    checkpoint = run / "checkpoints/step-000002"
    again = rlhf.train(merge(live_settings(checkpoint, tmp_path, "again", optimizer={"lr": 0}, **ONE_STEP), lora()))
    torch.testing.assert_close(*(load_file(one / "model/adapter" / FILE) for one in (run, again)), atol=0, rtol=0)
    shutil.rmtree(run)
    assert main(["export", str(again), str(tmp_path / "out")]) == 0
    assert weights_of(tmp_path / "out").equal(expected)


@pytest.mark.parametrize(
    ("family", "method", "keys"),
    [
        ("qwen3_moe", "sft", {"target_modules": ["experts", "v_proj"]}),
        ("qwen3_5", "sft", {}),
        ("llama", "reward_model", {}),
    ],
)
def test_experts_hybrids_and_reward_models_go_on_from_their_adapters(tiny, tmp_path, family, method, keys):
    first = rlhf.train(merge(offline_settings(tiny(family), tmp_path, method, **ONE_STEP), lora(rank=2, **keys)))
    still = offline_settings(first / "model/adapter", tmp_path, method, output="next", optimizer={"lr": 0}, **ONE_STEP)
    second = rlhf.train(merge(still, lora(reuse=True)))
    torch.testing.assert_close(*(load_file(one / "model/adapter" / FILE) for one in (first, second)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("stored", "asked", "why"),
    [({}, {"rank": 4}, "model.lora.rank is 4, and its own is 3"), ({"layers_to_transform": [0]}, {}, "every block")],
)
def test_one_that_cannot_train_on_is_merged_or_refused(tiny, tmp_path, capsys, stored, asked, why):
    settings = live_settings(peft_adapter(tiny(), tmp_path / "adapter", **stored), tmp_path, **ONE_STEP)
    with pytest.raises(rlhf.InputError, match=why):
        rlhf.train(merge(settings, lora(reuse=True, **asked)))
    run = rlhf.train(merge(settings, lora(**asked)))
    assert why in capsys.readouterr().out
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["lora"]["reuse"] is False


def test_a_run_from_before_the_key_goes_on_with_its_new_adapter(tiny, tmp_path, monkeypatch):
    settings = live_settings(peft_adapter(tiny(), tmp_path / "adapter"), tmp_path, train={"steps": 2})
    keys = {"rank": 3, "alpha": 5, "target_modules": ["q_proj", "up_proj"]}
    expected = rlhf.train(merge(settings | {"output_dir": str(tmp_path / "whole")}, lora(reuse=False, **keys)))
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.plan.starting_lora", lambda recipe: (recipe.model.lora, None))
        rlhf.train(merge(settings, lora(**keys) | ONE_STEP))
    assert weights_of(rlhf.train(merge(settings, lora(**keys))) / "model").equal(weights_of(expected / "model"))


def test_the_order_of_target_modules_does_not_hinder_a_resume(tiny, tmp_path):
    adapter = peft_adapter(tiny(), tmp_path / "adapter")
    settings = merge(live_settings(adapter, tmp_path, train={"steps": 2}), lora(target_modules=["up_proj", "q_proj"]))
    rlhf.train(merge(settings, ONE_STEP))
    run = rlhf.train(settings)
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["lora"]["reuse"] is True
    (run / "checkpoints/step-000002/config.yaml").write_text("")
    with pytest.raises(rlhf.InputError, match=r"go back to .*step-000001"):
        rlhf.train(settings)


def test_a_try_that_trained_nothing_keeps_its_start_for_that_name_alone(tiny, tmp_path):
    checkpoint = rlhf.train(live_settings(tiny(), tmp_path, "first", **ONE_STEP)) / "checkpoints/step-000001"
    for output in ("same", "other"):
        with pytest.raises(rlhf.InputError, match="no rows"):
            rlhf.train(live_settings(checkpoint, tmp_path, output), data=[])
    other = merge(live_settings(tiny(), tmp_path, "other", train={"steps": 2}), lora(rank=2))
    rlhf.train(merge(other, ONE_STEP))
    assert not (rlhf.train(other) / "base/model.name").exists()
    expected = weights_of(tmp_path / "first/model")
    shutil.rmtree(tmp_path / "first")
    same = rlhf.train(live_settings(checkpoint, tmp_path, "same", optimizer={"lr": 0}, **ONE_STEP))
    assert weights_of(same / "model").equal(expected)
