"""The models that a run starts from may move, and may not change."""

import shutil
from pathlib import Path

import pytest

import rlhf
from rlhf.cli import main
from rlhf.runs.inputs import fingerprint
from tests.support.models import load, update_error, weights_of
from tests.support.runs import ROOT, live_settings, merge, train

pytestmark = pytest.mark.integration

LORA = {"model": {"lora": {"rank": 3}}}


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_every_model_moves_and_the_run_resumes_bit_for_bit(tiny, tmp_path, capsys, lora):
    def settings(place, output, steps):
        algorithm = {"name": "ppo", "kl_coef": 0.1, "reference_model": f"{place}/1", "critic_model": f"{place}/2"}
        return merge(live_settings(place / "0", tmp_path, output, algorithm=algorithm, train={"steps": steps}), lora)

    old, new = tmp_path / "old", tmp_path / "new"
    for seed in range(3):
        shutil.copytree(tiny(seed=seed), old / str(seed))
    train(settings(old, "whole", 2))
    train(settings(old, "run", 1))
    old.rename(new)
    with pytest.raises(rlhf.InputError, match="reference_model was"):
        train(merge(settings(new, "run", 2), {"algorithm": {"reference_model": f"{new}/2"}}))
    train(settings(new, "run", 2))
    assert capsys.readouterr().out.count("has moved from") == 3
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "whole/model"))


def test_a_teacher_moves(tiny, tmp_path):
    def settings(teachers, steps):
        algorithm = {"name": "opd", "teachers": teachers, "default_teacher": "main"}
        return live_settings(tiny(), tmp_path, algorithm=algorithm, train={"steps": steps})

    train(settings({"main": str(tiny(seed=1))}, 1))
    copy = str(shutil.copytree(tiny(seed=1), tmp_path / "copy"))
    for teachers in ({"main": str(tiny(seed=2))}, {"main": copy, "second": copy}):
        with pytest.raises(rlhf.InputError, match=r"algorithm\.teachers"):
            train(settings(teachers, 2))
    assert len(train(settings({"main": copy}, 2))) == 2


def test_an_adapter_meets_only_the_weights_that_it_was_trained_on(tiny, tmp_path, capsys):
    base, moved = shutil.copytree(tiny(), tmp_path / "base"), tmp_path / "moved"
    settings = merge(live_settings(base, tmp_path, train={"steps": 1}), LORA)
    train(settings)
    export = ["export", str(tmp_path / "run"), str(tmp_path / "exported")]
    base.rename(moved)
    assert main(export) == 2 and "--base" in capsys.readouterr().err
    shutil.copytree(tiny(seed=1), base)
    assert main(export) == 2 and "other weights" in capsys.readouterr().err
    with pytest.raises(rlhf.InputError, match="other weights"):
        train(merge(settings, {"train": {"steps": 2}}))
    assert main([*export, "--base", str(moved)]) == 0
    assert weights_of(tmp_path / "exported").equal(weights_of(tmp_path / "run/model"))


def test_format_1_takes_a_moved_model_of_the_same_shape_on_trust(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-1", tmp_path / "copy"))

    def resume(model):
        return rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=4", f"model.name={model}"]))

    with pytest.raises(rlhf.InputError, match=r"model\.name was"):
        resume("expected")  # the old folder is still there to compare with
    Path("model").rename("moved")
    with pytest.raises(rlhf.InputError, match=r"model\.name was"):
        resume(tiny())
    assert update_error("moved", "expected", resume("moved") / "model") < 1e-3
    assert "could not be compared" in capsys.readouterr().out


def test_a_hub_model_and_its_copy_in_a_folder_are_one_and_half_a_download_is_none(tiny, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--some--model"
    load(tiny()).save_pretrained(snapshot := repository / "snapshots/abc", max_shard_size=20_000)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert fingerprint("some/model") == fingerprint(str(shutil.copytree(snapshot, tmp_path / "copy"))) is not None
    max(snapshot.glob("*.safetensors")).unlink()
    assert fingerprint("some/model") is fingerprint("no/model") is fingerprint("/no/such/folder") is None
