"""A job leaves none of its models, optimizers or buffers in the process."""

import gc
import json

import pytest
import torch

import rlhf
from rlhf.models.networks import Network
from rlhf.runtime.accelerator import deepspeed
from tests.support.runs import live_settings, merge

pytestmark = pytest.mark.integration

KINDS = (Network, deepspeed.DeepSpeedEngine, torch.optim.Optimizer, torch.nn.Parameter)
PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1}}


def alive():
    """With no collection of its own: the job must have seen to that."""
    return [one for one in gc.get_objects() if issubclass(type(one), KINDS)]


def tensor_bytes():
    storages = [one.untyped_storage() for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture
def settings(tiny, tmp_path):
    settings = live_settings(tiny(intermediate_size=4000), tmp_path, train={"steps": 1})
    gc.collect()
    gc.freeze()
    return merge(settings, {"data": {"eval": settings["data"]["train"]}})


@pytest.mark.parametrize(
    "sections",
    [
        PPO,
        merge(PPO, {"model": {"lora": {"rank": 2}}}),
        *({"train": {"zero_stage": stage}} for stage in (0, 1, 3)),
        *({"model": {"dtype": "bfloat16"}, "train": {"zero_stage": stage}} for stage in (0, 1, 2, 3)),
        {"train": {"offload": "all", "activation_checkpointing": True}},
    ],
    ids=json.dumps,
)
def test_nothing_of_a_run_is_alive_after_it(settings, sections):
    rlhf.train(merge(settings, sections))
    assert [type(one) for one in alive()] == []
    assert tensor_bytes() < 2**19  # the model has 2.6 MB; a table of rounding thresholds may stay


def test_nothing_of_an_evaluation_is_alive_after_it(settings):
    rlhf.evaluate(settings)
    assert [type(one) for one in alive()] == []


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_traceback_that_is_kept_holds_no_weights(settings, error):
    def fail(event):
        if event.kind == "step":
            raise error

    with pytest.raises(error) as kept:
        rlhf.train(merge(settings, PPO), callbacks=[fail])
    assert tensor_bytes() < 2**19
    assert "event" in kept.traceback[-1].locals


def test_a_clean_up_that_fails_does_not_hide_the_jobs_own_error(settings, monkeypatch):
    def broken_device(engine):
        engine._destroyed = True
        raise RuntimeError("CUDA error")

    monkeypatch.setattr(deepspeed.DeepSpeedEngine, "destroy", broken_device)
    with pytest.raises(ZeroDivisionError):
        rlhf.train(settings, callbacks=[lambda event: 1 / 0])


def test_an_evaluation_inside_a_callback_leaves_the_runs_models_alone(settings, tmp_path):
    def evaluate(event):
        if event.kind == "step":
            rlhf.evaluate(merge(settings, {"output_dir": str(tmp_path / "inner")}))

    folder = rlhf.train(merge(settings, {"train": {"steps": 2}}), callbacks=[evaluate])
    plain = rlhf.train(merge(settings, {"train": {"steps": 2}, "output_dir": str(tmp_path / "plain")}))
    assert (folder / "model/model.safetensors").read_bytes() == (plain / "model/model.safetensors").read_bytes()
