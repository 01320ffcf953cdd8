import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.runs.checkpoints import save_checkpoint
from rlhf.runs.folder import RunFolder
from tests.support.models import update_error, weights_of
from tests.support.runs import (
    ROOT,
    finish,
    launcher,
    live_settings,
    logs_without_timings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    start,
    train,
    train_on_ranks,
    write_rows,
)

pytestmark = pytest.mark.integration

ADAMW = {"optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-3}}
PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1, "norm_std": "running"}}
LORA = {"model": {"lora": {"rank": 3}}, "algorithm": {"kl_coef": 0.1}}


def until(steps, settings, **keys):
    return merge(settings, {"train": {"steps": steps, **keys}})


@pytest.mark.parametrize(
    "sections",
    [
        {"algorithm": {"name": "dapo"}, "optimizer": {"warmup_steps": 3, "weight_decay": 0.1}},
        PPO,
        LORA,
        merge(merge(PPO, LORA), {"train": {"activation_checkpointing": True}}),
        *({"train": {"zero_stage": stage}} for stage in (0, 1, 2, 3)),
        *({"model": {"dtype": "bfloat16"}, "train": {"zero_stage": stage}} for stage in (0, 1, 3)),
        {"train": {"offload": "all"}},
    ],
    ids=json.dumps,
)
def test_two_steps_and_two_more_are_four_bit_for_bit(tiny, tmp_path, sections):
    train(merge(live_settings(tiny(), tmp_path, "whole"), sections))
    for steps in (2, 4):
        train(until(steps, merge(live_settings(tiny(), tmp_path), sections)))
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "whole/model"))
    assert logs_without_timings(tmp_path / "run") == logs_without_timings(tmp_path / "whole")


@pytest.fixture
def replayed(tiny, tmp_path):
    """`replayed(name)` is the settings of a run of 4 steps. The one named "whole" is done."""
    rollouts = write_rows(tmp_path / "rows.jsonl", make_rollouts(steps=4))

    def settings(name):
        return until(4, replay_settings(tiny(), rollouts, tmp_path / name, **ADAMW, **PPO))

    train(settings("whole"))
    return settings


def test_ranks_and_layout_may_change_at_a_resume(tiny, tmp_path, replayed):
    train(until(1, replayed("partial")))
    train_on_ranks(2, [until(2, replayed("shrinking")), until(3, replayed("partial"), zero_stage=2)], tmp_path)
    for name in ("shrinking", "partial"):
        train(replayed(name))
        assert update_error(tiny(), tmp_path / "whole/model", tmp_path / name / "model") < 1e-4


@pytest.mark.slow
def test_two_ranks_outlive_a_full_disk_on_either_and_resume_bit_for_bit(tiny, tmp_path):
    run, settings = tmp_path / "run", merge(live_settings(tiny(), tmp_path), PPO)
    attempts = [  # each with the rank that can write no large file
        (until(2, settings), None),
        (settings, 1),  # fails in the checkpoint of step 4
        (settings, None),
        (settings, 0),  # has finished, and fails in the export
        (settings | {"output_dir": str(tmp_path / "whole")}, None),
    ]
    (tmp_path / "attempts.json").write_text(json.dumps(attempts))
    status, output = finish(start(launcher(2, "tests.runs.full_disk", tmp_path / "attempts.json")))
    assert status == 0 and "Traceback" not in output, output[-6000:]
    checkpoint, export = read_rows(tmp_path / "failures-0.jsonl")
    assert read_rows(tmp_path / "failures-1.jsonl") == [checkpoint, export]
    assert checkpoint["error"].startswith(f"{run}/checkpoints/step-000004 could not be written: ")
    assert export["error"].startswith(f"{run}/model could not be written: ")
    assert checkpoint["folders"] == ["step-000002", "model"]
    assert export["folders"] == ["step-000002", "step-000004", "model"]
    assert weights_of(run / "model").equal(weights_of(tmp_path / "whole/model"))
    assert logs_without_timings(run) == logs_without_timings(tmp_path / "whole")


@pytest.mark.slow
def test_one_rank_resumes_on_dp_2_by_sp_2(tiny, tmp_path, replayed):
    train(until(2, replayed("growing")))
    train_on_ranks(4, [until(4, replayed("growing"), sequence_parallel=2, micro_batch_tokens=60)], tmp_path)
    assert update_error(tiny(), tmp_path / "whole/model", tmp_path / "growing/model") < 1e-4


@pytest.fixture
def stopped(tiny, tmp_path):
    """The settings of a run of 4 steps, in a folder that holds its first 2."""
    settings = live_settings(tiny(), tmp_path, train={"checkpoint_every": 1})
    train(until(2, settings))
    return settings


def test_what_a_crash_left_after_the_last_checkpoint_is_dropped(stopped, tmp_path):
    run = tmp_path / "run"
    train(until(3, stopped))
    (run / "checkpoints/step-000003").rename(run / "checkpoints/step-000003.partial")
    with (run / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 4, "gro')
    assert [row["step"] for row in train(stopped)] == [1, 2, 3, 4]
    assert [row["step"] for row in read_rows(run / "rollouts.jsonl")] == sorted([1, 2, 3, 4] * 16)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000003", "step-000004"]


def test_another_model_algorithm_or_data_is_refused_with_what_differs(stopped, tiny, tmp_path):
    before = logs_without_timings(tmp_path / "run")
    other_rows = write_rows(tmp_path / "other.jsonl", read_rows(stopped["data"]["train"])[:-1])
    for change, words in (
        ({"model": {"name": str(tiny(seed=1))}}, "model.name was"),
        ({"algorithm": {"name": "rloo"}}, "algorithm.name was grpo, and is now rloo"),
        ({"data": {"train": other_rows}}, "other rows than data.train"),
        ({"seed": 1}, "seed was 0"),
        ({"train": {"steps": 1}}, "already trained 2"),
        ({"train": {"steps": 2}, "optimizer": {"lr": 0.5}}, "finished run with other settings"),
        ({"rollout": {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts.jsonl")}}, "own log"),
    ):
        with pytest.raises(rlhf.InputError, match=words):
            train(merge(stopped, change))
    assert logs_without_timings(tmp_path / "run") == before


def test_moved_data_and_a_new_learning_rate_are_accepted(stopped, tmp_path, capsys):
    moved = shutil.move(stopped["data"]["train"], tmp_path / "moved.jsonl")
    assert train(merge(stopped, {"data": {"train": str(moved)}, "optimizer": {"lr": 0.5}}))[-1]["lr"] == 0.5
    assert "optimizer.lr was 0.01, and is now 0.5" in capsys.readouterr().out


def test_another_engine_is_announced_and_recorded_even_if_auto_chose_it(tiny, tmp_path, monkeypatch, capsys):
    """The first two steps stand for a machine on which `auto` means vLLM."""

    def as_if_on_vllm(folder, recipe, state, models):
        save_checkpoint(folder, recipe, replace(state, engine="vllm"), models)

    run, settings = tmp_path / "run", live_settings(tiny(), tmp_path, rollout={"engine": "auto"})
    monkeypatch.setattr("rlhf.samplers.vllm.is_installed", lambda program: False)
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.loop.save_checkpoint", as_if_on_vllm)
        train(until(2, settings))
    for steps, engine in ((3, "auto"), (4, "auto"), (5, "local")):
        train(until(steps, merge(settings, {"rollout": {"engine": engine}})))
    assert capsys.readouterr().out.count("rollout.engine was") == 1
    assert read_rows(run / "changes.jsonl") == [
        {"step": 3, "key": "rollout.engine", "before": "vllm", "after": "local", "kind": "setting"}
        | {"description": "rollout.engine was vllm, and is now local"}
    ]
    assert json.loads((run / "checkpoints/step-000005/state.json").read_text())["engine"] == "local"


def test_a_released_checkpoints_engine_is_known_from_its_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-2", tmp_path / "copy"))
    rows = write_rows(tmp_path / "rows.jsonl", [*(logged := read_rows("run/rollouts.jsonl")), logged[0] | {"step": 3}])
    replay = ["train.steps=3", "rollout.engine=replay", f"rollout.replay_path={rows}"]
    [change] = read_rows(rlhf.train(rlhf.load_recipe("run/config.yaml", replay)) / "changes.jsonl")
    assert (change["step"], change["description"]) == (3, "rollout.engine was local, and is now replay")


def test_a_folder_in_use_or_with_other_files_is_left_alone(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path)
    with RunFolder(settings["output_dir"]).claimed(), pytest.raises(rlhf.InputError, match="in use"):
        train(settings)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("mine")
    with pytest.raises(rlhf.InputError, match="not a run's"):
        train(merge(settings, {"output_dir": str(tmp_path / "mine")}))
    assert [(path.name, path.read_text()) for path in (tmp_path / "mine").iterdir()] == [("config.yaml", "mine")]


@pytest.mark.parametrize("sections", [{}, LORA], ids=["full", "lora"])
def test_any_checkpoint_exports_as_the_model_of_its_step(tiny, tmp_path, sections):
    settings = merge(live_settings(tiny("qwen2"), tmp_path), sections)
    train(until(2, settings))
    expected = weights_of(tmp_path / "run/model")
    train(settings)
    arguments = ["export", str(tmp_path / "run/checkpoints/step-000002"), str(tmp_path / "exported")]
    assert main(arguments) == 0
    assert weights_of(tmp_path / "exported").equal(expected)
    assert (tmp_path / "exported/adapter").exists() == bool(sections)
    assert main(arguments) == 2


@pytest.mark.parametrize("fixture", sorted(path.name for path in (ROOT / "tests/runs/released").iterdir()))
def test_a_run_folder_of_each_released_format_resumes(fixture, tmp_path, monkeypatch):
    """`expected` is the model of the same run, unbroken, by the release that wrote the folder. Never remake these."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released" / fixture, tmp_path / "copy"))
    assert main(["train", "run/config.yaml"]) == 0  # as it has finished
    folder = rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=4"]))
    steps = [2, 3, 4] if fixture == "format-5" else [1, 2, 3, 4]  # that one is a fork
    assert [row["step"] for row in read_rows(folder / "metrics.jsonl")] == steps
    assert update_error("model", "expected", folder / "model") < 1e-3
    if fixture in ("format-4", "format-5"):  # their evaluations stay comparable with later ones
        assert len({row["fingerprint"] for row in read_rows(folder / "eval.jsonl")}) == 1


def test_a_released_checkpoint_still_rounds_to_the_same_bfloat16(tmp_path):
    """`rounded` is the export by the release that wrote the folder. Other thresholds would change a resumed model."""
    fixture = ROOT / "tests/runs/released/format-3"
    assert main(["export", str(fixture / "run"), str(tmp_path / "out"), "--dtype", "bfloat16"]) == 0
    expected, actual = (load_file(folder / "model.safetensors") for folder in (fixture / "rounded", tmp_path / "out"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_checkpoint_without_a_rounding_key_resumes_in_bfloat16(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released" / fixture, tmp_path / "copy"))
    before = weights_of("run/model")
    rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=3", "model.dtype=bfloat16", "optimizer.lr=0"]))
    assert main(["export", "run", "wide", "--dtype", "float32"]) == 0 and weights_of("wide").equal(before)
    torch.testing.assert_close(weights_of("run/model"), before, rtol=2**-7, atol=0)


def test_a_failure_in_the_last_evaluation_loses_nothing(tiny, tmp_path):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 2 and outages:
            raise outages.pop()
        return [len(text) for text in completions]

    outages, settings = [OSError("down")], until(2, live_settings(tiny(), tmp_path))
    recipe = rlhf.load_recipe(merge(settings, {"data": {"eval": settings["data"]["train"]}}))
    with pytest.raises(rlhf.RunError, match="down"):
        rlhf.train(recipe, [reward])
    trained = (tmp_path / "run/metrics.jsonl").read_text()
    assert [row["step"] for row in read_rows(rlhf.train(recipe, [reward]) / "eval.jsonl")] == [0, 2]
    assert (tmp_path / "run/metrics.jsonl").read_text() == trained
