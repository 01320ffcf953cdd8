"""A job's frozen plan, and what `auto` resolves to on a CPU and with a GPU's memory pretended."""

import json
import sys

import pytest
import torch
import yaml

import rlhf
from rlhf import jobs, plan
from rlhf.runtime.ranks import run_job
from rlhf.samplers.local import sampler
from tests.support.runs import live_settings, merge, train

GIB = 2**30


@pytest.fixture
def gpu(monkeypatch):
    """`gpu(gib)` gives the device that much memory, or makes it a CPU."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    return lambda gib: monkeypatch.setattr(plan, "gpu_memory", lambda device: gib and gib * GIB)


@pytest.mark.parametrize(
    ("memory", "installed", "keys", "expected"),
    [
        (80, True, [], "vllm"),
        (80, False, [], "local"),
        (None, True, [], "local"),
        (80, True, ["rollout.engine=local"], "local"),
        (80, False, ["rollout.vllm.gpus=[1]"], "vllm"),
        (80, True, ["model.unlisted=true"], "local"),
        (None, False, ["rollout.urls=[http://127.0.0.1:8000]"], "vllm"),
        (80, False, ["rollout.vllm.program=/missing/vllm"], "vllm"),
    ],
)
def test_the_engine_is_vllm_on_a_gpu_that_has_it(gpu, monkeypatch, tmp_path, memory, installed, keys, expected):
    gpu(memory)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    if installed:
        (tmp_path / "vllm").touch(0o755)
    recipe = rlhf.load_recipe("quickstart", keys)
    recipe = plan.with_engine(recipe, torch.device("cpu"))
    assert recipe.rollout.engine == expected


@pytest.mark.parametrize(("version", "expected"), [("0.35.1", "vllm"), ("0.11.0", "local")])
def test_a_vllm_of_another_series_is_passed_over(gpu, monkeypatch, tmp_path, caplog, version, expected):
    gpu(80)
    (tmp_path / "vllm").touch(0o755)
    (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    recipe = rlhf.load_recipe("quickstart")
    recipe = plan.with_engine(recipe, torch.device("cpu"))
    assert (recipe.rollout.engine, version in caplog.text) == (expected, expected == "local")


@pytest.mark.parametrize(("keys", "staleness"), [([], 0), (["rollout.vllm.gpus=[1]"], 1)])
def test_only_servers_with_gpus_of_their_own_may_lag(gpu, keys, staleness):
    gpu(80)
    recipe = rlhf.load_recipe("quickstart", ["rollout.vllm.program=mine", "rollout.max_staleness=1", *keys])
    recipe = plan.with_engine(recipe, torch.device("cpu"))
    assert (recipe.rollout.engine, recipe.rollout.max_staleness) == ("vllm", staleness)


@pytest.mark.integration
def test_the_micro_batch_follows_the_gpu_and_a_resume_keeps_it_while_it_fits(gpu, tiny, tmp_path, capsys):
    settings = live_settings(tiny(intermediate_size=20_000), tmp_path)

    def size_of_step(step, memory, **keys):
        gpu(memory)
        train(merge(settings, {"train": {"steps": step, **keys}}))
        recorded = json.loads((tmp_path / f"run/checkpoints/step-{step:06}/state.json").read_text())
        shown = capsys.readouterr().out.partition("micro-batches of ")[2].split()[0]
        return recorded["micro_batch_tokens"], int(shown.replace(",", ""))

    assert size_of_step(1, None) == (None, 2048)
    middling, shown = size_of_step(2, 16)
    assert 4096 < middling == shown < 32_768
    assert size_of_step(3, 140) == (middling, middling)
    assert size_of_step(4, 4) == (4096, 4096)
    assert size_of_step(5, 140, micro_batch_tokens=50) == (None, 50)
    assert size_of_step(6, 140) == (32_768, 32_768)
    assert rlhf.load_recipe(tmp_path / "run/config.yaml").train.micro_batch_tokens == "auto"


@pytest.mark.integration
def test_the_local_batch_follows_the_gpu_and_a_resume_keeps_it_while_it_fits(gpu, tiny, tmp_path, monkeypatch):
    model = tiny(max_position_embeddings=2**16)  # a sample of that length takes 48 MiB
    settings = live_settings(model, tmp_path, data={"max_prompt_tokens": 65_000}, train={"micro_batch_tokens": 64})
    used, start = [], sampler._Scheduler.__init__
    monkeypatch.setattr(sampler._Scheduler, "__init__", lambda *given: used.append(given[2]) or start(*given))

    def size_of_step(step, memory, **keys):
        gpu(memory)
        train(merge(settings, {"train": {"steps": step}, "rollout": {"engine": "local", **keys}}))
        recorded = json.loads((tmp_path / f"run/checkpoints/step-{step:06}/state.json").read_text())
        return recorded["local_batch_size"], used[-1]

    assert size_of_step(1, None) == (None, 64)
    assert size_of_step(2, 20) == (256, 256)
    assert size_of_step(3, 140) == (256, 256)
    assert size_of_step(4, 4) == (64, 64)
    assert size_of_step(5, 140, local_batch_size=5) == (None, 5)
    assert size_of_step(6, 140) == (512, 512)
    assert rlhf.load_recipe(tmp_path / "run/config.yaml").rollout.local_batch_size == "auto"


@pytest.mark.parametrize("key", ["train.micro_batch_tokens", "rollout.local_batch_size"])
@pytest.mark.parametrize("value", ["0", "many", "1.5", "null"])
def test_a_wrong_batch_size_gets_one_message(key, value):
    with pytest.raises(rlhf.InputError) as raised:
        rlhf.load_recipe("quickstart", [f"{key}={value}"])
    assert str(raised.value) == f"{key}={value}: should be `auto` or a whole number of at least 1."


def test_the_plan_is_frozen_and_the_users_recipe_is_not(tiny, tmp_path):
    recipe = rlhf.load_recipe(live_settings(tiny(), tmp_path, model={"lora": {"rank": 2}}, rollout={"engine": "auto"}))
    made = run_job(lambda ranks: plan.make_plan(ranks, recipe, tmp_path / "base"))
    assert made.recipe.rollout.engine == recipe.rollout.engine == "auto" != made.resolved.rollout.engine
    for one in (made.recipe, made.resolved):
        for section, key in ((one, "seed"), (one.train, "steps"), (one.model.lora, "rank"), (one.rewards[0], "weight")):
            with pytest.raises(AttributeError, match=f"{key} cannot be set"):
                setattr(section, key, 3)
    recipe.model.lora.rank = 3
    assert made.resolved.model.lora.rank == 2


def test_a_run_and_its_resume_write_nothing_into_the_users_recipe(tiny, tmp_path):
    keys = {"model": {"lora": {"rank": 2}}, "algorithm": {"name": "dr_grpo"}, "train": {"steps": 1}}
    run = rlhf.train(live_settings(tiny(), tmp_path, **keys))
    recipe = rlhf.load_recipe(run / "config.yaml", ["train.steps=2", "rollout.max_new_tokens=5", "rollout.engine=auto"])
    before = recipe.model_dump(), recipe.model_dump(exclude_unset=True)
    jobs.run_training(recipe)
    assert (recipe.model_dump(), recipe.model_dump(exclude_unset=True)) == before
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (recipe.algorithm.token_budget, stored["algorithm"]["token_budget"]) == (5, 6)
