"""The estimate of a run's disk space, against what real runs write."""

import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

import rlhf
from rlhf.runs import checkpoints, disk_space
from rlhf.trainer.recipe_models import open_sources
from tests.support.models import WORDS
from tests.support.runs import live_settings, merge, train

pytestmark = pytest.mark.integration


def tensor_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"checkpoint_every": 1}},
        {"train": {"checkpoint_every": 3, "keep_checkpoints": 5}, "algorithm": {"name": "ppo"}},
        {"train": {"keep_checkpoints": 1}, "optimizer": {"name": "sgd"}},
        {"train": {"keep_checkpoints": 1, "checkpoint_every": 1}},
        {"train": {"checkpoint_every": 1}, "model": {"lora": {"rank": 32}}},
    ],
    ids=["three at once", "ppo", "sgd", "one and a healthy one", "lora"],
)
def test_the_estimate_is_the_most_that_a_run_and_its_resume_add(tiny, tmp_path, monkeypatch, sections):
    run, sizes, remove = tmp_path / "run", [], checkpoints.remove_folder
    monkeypatch.setattr(checkpoints, "remove_folder", lambda old: (sizes.append(tensor_bytes(run)), remove(old)))
    settings = merge(live_settings(tiny(hidden_size=108, intermediate_size=256), tmp_path), sections)
    for steps in (4, 6):
        recipe = rlhf.load_recipe(merge(settings, {"train": {"steps": steps}}))
        estimate, before = disk_space.needed_bytes(recipe, open_sources(recipe), 4), tensor_bytes(run)
        old_model = tensor_bytes(run / "model")  # it goes only once the new one is whole
        rlhf.train(recipe)
        assert max([*sizes, tensor_bytes(run) + old_model]) - before == pytest.approx(estimate, rel=0.05)
        sizes.clear()


@pytest.mark.parametrize("tied", [True, False])
def test_a_checkpoints_estimate_counts_trained_tokens(tiny, tmp_path, tied):
    settings = live_settings(tiny(hidden_size=108, tie_word_embeddings=tied), tmp_path, train={"steps": 1})
    recipe = rlhf.load_recipe(merge(settings, {"model": {"lora": {"rank": 8, "train_tokens": WORDS}}}))
    written = tensor_bytes(rlhf.train(recipe) / "checkpoints")
    assert disk_space.checkpoint_bytes(recipe, open_sources(recipe)) == pytest.approx(written, rel=0.05)


def test_qwen3_32b_takes_393_gb(tiny):
    shape = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    sources = SimpleNamespace(
        policy=SimpleNamespace(config=AutoConfig.for_model("qwen3", **shape), is_classifier=False), critic=None
    )
    assert (
        disk_space.format_bytes(disk_space.checkpoint_bytes(rlhf.load_recipe("cluster/32b-4node"), sources))
        == "393.1 GB"
    )


def test_a_disk_that_is_too_small_is_refused_before_the_first_step(tiny, tmp_path, monkeypatch):
    settings = live_settings(tiny(), tmp_path, train={"checkpoint_every": 1})
    recipe = rlhf.load_recipe(settings)
    free = 2.5 * disk_space.checkpoint_bytes(recipe, open_sources(recipe))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=free))
    with pytest.raises(rlhf.InputError, match=r"up to 3 exist at once.*lower train\.keep_checkpoints"):
        train(settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert len(train(merge(settings, {"train": {"keep_checkpoints": 1}}))) == 4
