"""Every family gets the oracle's update on any ranks, samples what it trains, and exports as it was published."""

import functools
import json
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from rlhf.runs.export import export
from tests.support.families import FAMILIES, KINDS
from tests.support.models import load, update_error, update_errors, weights_of
from tests.support.oracle import Oracle
from tests.support.runs import (
    REWARDS,
    live_settings,
    make_rollouts,
    merge,
    replay_settings,
    train,
    train_on_ranks,
    write_rows,
)
from tests.support.small_zero import shrink_thresholds

pytestmark = pytest.mark.integration

TOLERANCE = 5e-4
ROWS = make_rollouts(steps=2, shared=True)
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CASES = {
    "grpo": {"algorithm": {"kl_coef": 0.2, "entropy_coef": 0.03}},
    "ppo": {"algorithm": {"name": "ppo"}, "train": {"activation_checkpointing": True, "offload": "all"}},
}
# (ranks, sequence parallelism, case)
LAYOUTS = [(2, 1, "grpo"), (2, 2, "ppo"), (3, 3, "grpo")]


def each(quick=KINDS):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in FAMILIES]


def stored(folder):
    return load_file(folder / "model.safetensors")


def settings_of(model, folder, case="grpo", **train):
    folder.mkdir(exist_ok=True)
    rollouts = write_rows(folder / "rollouts.jsonl", ROWS)
    return merge(replay_settings(model, rollouts, folder / "run", **CASES[case]), {"train": train})


def toy_settings(*arguments, **sections):
    return live_settings(*arguments, rewards=[{"function": f"{REWARDS}:low_tokens"}], **sections)


def assert_exact(settings):
    model, expected = settings["model"]["name"], Oracle(settings).run(ROWS).policy
    assert update_error(model, expected, f"{settings['output_dir']}/model") < TOLERANCE
    errors = update_errors(model, expected, f"{settings['output_dir']}/model")
    assert {name: error for name, error in errors.items() if error > 0.02} == {}  # none is left frozen


@pytest.fixture(autouse=True)
def zero_releases_and_prefetches(monkeypatch):
    shrink_thresholds(monkeypatch.setattr)


@pytest.fixture(scope="module")
def launched(tiny, tmp_path_factory):
    @functools.cache
    def launch(layout, quick):
        (ranks, shards, case), folder = layout, tmp_path_factory.mktemp("families")
        keys = {"sequence_parallel": shards, "micro_batch_tokens": 120}
        names = [name for name in FAMILIES if (name in KINDS) == quick]
        recipes = {name: settings_of(tiny(name), folder / name, case, **keys) for name in names}
        try:
            train_on_ranks(ranks, list(recipes.values()), folder)
        except AssertionError as error:
            return error  # so that a failed launch is not repeated for each family
        return recipes

    return launch


@pytest.mark.parametrize("family", each())
def test_one_rank(tiny, tmp_path, family):
    train(settings := settings_of(tiny(family), tmp_path, micro_batch_tokens=120))
    assert_exact(settings)


@pytest.mark.parametrize("family", each())
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            one, id=str(one), marks=[pytest.mark.xdist_group(f"families{one[:2]}"), *[pytest.mark.slow] * (one[0] > 2)]
        )
        for one in LAYOUTS
    ],
)
def test_under_the_launcher(launched, layout, family):
    if isinstance(recipes := launched(layout, family in KINDS), Exception):
        raise recipes
    assert_exact(recipes[family])


@pytest.mark.parametrize("family", each())
def test_samples_are_the_trainers_and_the_export_is_laid_out_as_its_base(tiny, tmp_path, family):
    metrics = train(toy_settings(tiny(family), tmp_path, train={"steps": 2}))
    assert max(row["max_seq_mult_prob_error"] for row in metrics) < 1.001
    before, after = stored(tiny(family)), stored(tmp_path / "run/model")
    assert {name: tensor.shape for name, tensor in before.items()} == {name: t.shape for name, t in after.items()}
    assert not any(load(tmp_path / "run/model", output_loading_info=True)[1].values())
    for name in before:
        if any(word in name for word in ("visual", "vision", "multi_modal", "layer_scalar", "e_score")):
            assert before[name].equal(after[name]), name
    assert json.loads((tiny(family) / "config.json").read_text()) == json.loads(
        (tmp_path / "run/model/config.json").read_text()
    )
    export(tmp_path / "run", tmp_path / "exported")
    torch.testing.assert_close(stored(tmp_path / "exported"), after, atol=0, rtol=0)


@pytest.mark.parametrize("family", each(["phi3", "gpt_oss", "qwen3_5_moe"]))
def test_lora_reaches_every_kind_of_layer_and_peft_reads_the_adapter(tiny, tmp_path, family):
    has_experts = any(".experts." in name for name in stored(tiny(family)))
    lora = {"rank": 2, "target_modules": SEVEN + ["experts"] * has_experts}
    keys = {"model": {"lora": lora}, "algorithm": {"kl_coef": 0.1}, "train": {"steps": 2}}
    metrics = train(merge(toy_settings(tiny(family), tmp_path), keys))
    assert max(row["max_seq_mult_prob_error"] for row in metrics) < 1.001
    before, after = (dict(load(one).get_decoder().named_parameters()) for one in (tiny(family), tmp_path / "run/model"))
    still = {name for name, weight in before.items() if weight.ndim > 1 and weight.equal(after[name])}
    spared = ("embed", "per_layer", "router", "gate.", "conv1d", "in_proj_a.", "in_proj_b", "bias")
    assert {name for name in still if not any(word in name for word in spared)} == set()
    merged = PeftModel.from_pretrained(load(tiny(family)), tmp_path / "run/model/adapter").merge_and_unload()
    assert update_error(tiny(family), merged, tmp_path / "run/model") < 1e-4
    export(tmp_path / "run", tmp_path / "exported")
    assert weights_of(tmp_path / "exported").equal(weights_of(tmp_path / "run/model"))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_it_learns_a_toy_task_and_resumes_bit_for_bit(tiny, tmp_path, family):
    def run(output, steps):
        sizes = {"rollout": {"samples_per_prompt": 8}, "train": {"steps": steps}}
        return [row["reward/mean"] for row in train(toy_settings(tiny(family), tmp_path, output, **sizes))]

    rewards = run("whole", 16)
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.25
    assert run("halves", 7) == rewards[:7] and run("halves", 16) == rewards
    assert weights_of(tmp_path / "halves/model").equal(weights_of(tmp_path / "whole/model"))


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("family", each(["glm4_moe"]))
def test_in_bfloat16_it_trains_and_a_routers_bias_keeps_every_bit(tiny, tmp_path, family, stage):
    keys = {"model": {"dtype": "bfloat16"}, "train": {"steps": 1, "zero_stage": stage}}
    (row,) = train(merge(toy_settings(tiny(family), tmp_path), keys))
    assert row["token_mult_prob_error"] < 1.1 and row["grad_norm"] > 0
    before, after = stored(tiny(family)), stored(tmp_path / "run/model")
    assert all(after[name].equal(tensor) for name, tensor in before.items() if "e_score" in name)
    export(tmp_path / "run", tmp_path / "out")
    assert all(tensor.bfloat16().equal(after[name].bfloat16()) for name, tensor in stored(tmp_path / "out").items())
