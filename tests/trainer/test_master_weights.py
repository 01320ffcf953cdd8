"""Trained float32 weights reach bfloat16 without bias, and alike wherever they are rounded."""

import json
import math
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rlhf.cli import main
from rlhf.models.networks import language_model
from rlhf.models.precision import cast_trained, round_into
from rlhf.models.pretrained import open_pretrained
from tests.support.models import load, update_error, weights_of
from tests.support.runs import (
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    train,
    train_on_ranks,
    write_rows,
)

GAP = 2**-7  # between bfloat16 numbers from 1 to 2
BFLOAT16 = {"model": {"dtype": "bfloat16"}}
LORA = {"model": {"lora": {"rank": 4}}}
WIDE = {"hidden_size": 99, "intermediate_size": 701}  # a matrix is longer than one block of thresholds


def rounded(values, key="key", name="name"):
    return cast_trained(values, torch.bfloat16, key, name)


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1), st.text(st.characters(codec="utf-8")))
def test_a_value_goes_to_one_of_its_two_neighbours(words, key):
    values = torch.tensor(words, dtype=torch.int32).view(torch.float32)
    for word, value, got in zip(words, values.tolist(), rounded(values, key), strict=True):
        if math.isnan(value):
            assert got.isnan()
        else:
            assert got.view(torch.int16).item() - (word >> 16) in ((0, 1) if word & 0xFFFF else (0,))


def test_every_bfloat16_number_stays_as_it_is():
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(rounded(numbers.float()), numbers, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fraction", [2**-10, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_share_that_rounds_away_is_the_fraction_dropped(fraction, sign):
    count = 2**20
    away = rounded(torch.full((count,), sign * (1 + fraction * GAP))) == sign * (1 + GAP)
    assert away.double().mean().item() == pytest.approx(fraction, abs=4 * math.sqrt(fraction * (1 - fraction) / count))


def test_thresholds_are_independent_across_keys_names_and_rows():
    halves = torch.full((8, 2**16), 1 + GAP / 2)
    patterns = torch.cat([rounded(halves), rounded(halves, key="other"), rounded(halves, name="other")]).float()
    assert (patterns.corrcoef() - torch.eye(24)).abs().max() < 0.025


def test_a_weight_that_keeps_growing_changes_once():
    steps = torch.stack([rounded(torch.full((1000,), 1 + GAP * step / 50)) for step in range(51)])
    assert (steps[1:] != steps[:-1]).sum(0).eq(1).all()


@given(st.integers(0, 600_000), st.integers(0, 600_000))
def test_a_shard_rounds_as_its_part_of_the_whole(start, length):
    values = torch.randn(600_000, generator=torch.Generator().manual_seed(0))
    shard = torch.empty_like(values[start : start + length], dtype=torch.bfloat16)
    round_into(shard, values[start : start + length], "key", "name", start)
    assert shard.equal(rounded(values.view(600, -1)).flatten()[start : start + length])


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """A model that is stored in bfloat16, as published ones are."""
    folder = shutil.copytree(tiny(**WIDE), tmp_path_factory.mktemp("bfloat16") / "model")
    load(folder).bfloat16().save_pretrained(folder)
    return folder


def export(source, folder, *flags):
    assert main(["export", str(source), str(folder), *flags]) == 0
    return folder


def kept(start, wanted, got):
    """The share of the update from `start` to `wanted` that `got` has."""
    wanted, got = (weights_of(one) - weights_of(start) for one in (wanted, got))
    return (wanted @ got / (wanted @ wanted)).item()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_small_update_reaches_the_model_and_its_export(base, tmp_path, stage):
    keys = {"optimizer": {"lr": 1e-5}, "train": {"steps": 2, "zero_stage": stage}}
    train(merge(live_settings(base, tmp_path, **keys), BFLOAT16))
    master = export(tmp_path / "run", tmp_path / "master", "--dtype", "float32")
    assert kept(base, master, load(master).bfloat16().double()) < 0.2
    assert kept(base, master, tmp_path / "run/model") == pytest.approx(1, abs=0.06)
    assert weights_of(export(tmp_path / "run", tmp_path / "out")).equal(weights_of(tmp_path / "run/model"))


def test_a_float32_run_keeps_its_update_in_a_bfloat16_export(base, tmp_path):
    train(live_settings(base, tmp_path, optimizer={"lr": 1e-5}, train={"steps": 2}))
    narrow = export(tmp_path / "run", tmp_path / "out", "--dtype", "bfloat16")
    assert kept(base, tmp_path / "run/model", narrow) == pytest.approx(1, abs=0.06)


@pytest.mark.integration
def test_a_small_adapter_survives_each_merge(base, tmp_path):
    train(merge(merge(live_settings(base, tmp_path, optimizer={"lr": 3e-5}, train={"steps": 3}), BFLOAT16), LORA))
    model, out = tmp_path / "run/model", export(tmp_path / "run", tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(load(base), model / "adapter").merge_and_unload()
    assert kept(base, adapted, model) == pytest.approx(1, abs=0.1)
    assert weights_of(out).equal(weights_of(model))
    torch.testing.assert_close(*(load_file(one / "adapter/adapter_model.safetensors") for one in (out, model)))
    assert update_error(base, adapted, export(tmp_path / "run", tmp_path / "wide", "--dtype", "float32")) < 0.01

    source = open_pretrained(str(model / "adapter"), "model.name")
    policy, reference = (weights_of(language_model(source, dtype)) for dtype in (None, torch.bfloat16))
    assert policy.equal(reference)
    wanted, got = weights_of(adapted) - weights_of(base), policy - weights_of(base)
    assert (wanted @ got / (wanted @ wanted)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.integration
def test_the_reference_starts_as_the_policy_on_an_adapter_that_is_merged_at_loading(base, tmp_path):
    train(merge(merge(live_settings(base, tmp_path, "first", train={"steps": 1}), BFLOAT16), LORA))
    keys = {"algorithm": {"kl_coef": 0.1}, "train": {"steps": 1}}
    (row,) = train(merge(live_settings(tmp_path / "first/model/adapter", tmp_path, **keys), BFLOAT16))
    assert row["kl"] == 0


@pytest.mark.integration
def test_the_key_follows_the_seed_and_the_starting_weights(base, tiny, tmp_path):
    def key(name, model, seed):
        train(live_settings(model, tmp_path, name, seed=seed, train={"steps": 1}))
        return json.loads((tmp_path / name / "checkpoints/step-000001/state.json").read_text())["rounding_key"]

    first = key("first", base, 0)
    assert first == key("moved", shutil.copytree(base, tmp_path / "copy"), 0)
    assert len({first, key("seed", base, 1), key("next", tmp_path / "first/model", 0)}) == 3


@pytest.mark.slow
@pytest.mark.integration
def test_one_rank_and_three_round_the_same_master_weights_alike(base, tmp_path):
    """Each layout resumes one checkpoint and takes a step at a rate of 0, so its export is its own rounding of that."""
    rollouts = write_rows(tmp_path / "rows.jsonl", make_rollouts(steps=2))
    layouts = [{"zero_stage": stage, "offload": where} for stage in (1, 2, 3) for where in ("none", "optimizer")]
    layouts += [{"offload": "all"}, {"zero_stage": 0}]
    cases = {1: [], 3: []}
    for name, sections in (("full", BFLOAT16), ("lora", merge(BFLOAT16, LORA))):
        first = merge(replay_settings(base, rollouts, tmp_path / name, optimizer={"lr": 1e-2}), sections)
        train(merge(first, {"train": {"steps": 1}}))
        assert not weights_of(tmp_path / name / "model").equal(weights_of(base))
        for ranks, resumed in cases.items():
            for number, layout in enumerate(layouts if name == "full" else layouts[::2]):
                folder = shutil.copytree(tmp_path / name, tmp_path / f"{name}-{ranks}-{number}")
                resumed.append(merge(first, {"output_dir": str(folder), "optimizer": {"lr": 0}, "train": layout}))
    for settings in cases[1]:
        train(settings)
    train_on_ranks(3, cases[3], tmp_path)
    for settings in (*cases[1], *cases[3]):
        folder, first = settings["output_dir"], tmp_path / ("lora" if "lora" in settings["model"] else "full")
        assert len(read_rows(f"{folder}/metrics.jsonl")) == 2
        assert weights_of(f"{folder}/model").equal(weights_of(first / "model")), (folder, settings["train"])
