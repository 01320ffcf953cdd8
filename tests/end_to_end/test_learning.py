"""Whole runs on the local engine, with a tiny model and a toy task."""

import dataclasses
import json
from statistics import fmean

import pytest
from peft import PeftModel

import rlhf
from rlhf.config.registry import ALGORITHMS
from tests.support.models import WORDS, load, update_error, weights_of
from tests.support.oracle import PAPERS, Oracle
from tests.support.runs import (
    ROOT,
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    train,
    write_rows,
)

pytestmark = pytest.mark.integration

PLUGIN = {"name": "best_of_group", "plugin": str(ROOT / "examples/best_of_group.py")}


@pytest.mark.parametrize(
    "algorithm", [*({"name": name} for name in PAPERS if name != "opd"), PLUGIN], ids=lambda keys: keys["name"]
)
def test_each_algorithm_raises_the_reward(tiny, tmp_path, algorithm):
    updates = 1 if algorithm["name"] == "rloo" else 2
    sizes = {"rollout": {"samples_per_prompt": 8}, "train": {"steps": 16, "updates_per_step": updates}}
    rewards = [row["reward/mean"] for row in train(live_settings(tiny(), tmp_path, algorithm=algorithm, **sizes))]
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.25


def test_distillation_closes_the_gap_to_its_teacher_with_no_rewards(tiny, tmp_path):
    algorithm = {"name": "opd", "teachers": {"other": str(tiny(seed=1))}}
    sizes = {"rollout": {"samples_per_prompt": 16}, "train": {"steps": 25}}
    metrics = train(live_settings(tiny(), tmp_path, algorithm=algorithm, rewards=[], **sizes))
    gaps = [-row["on_policy_distillation/teacher_student_logprob_gap_mean"] for row in metrics]
    assert fmean(gaps[-3:]) < 0.6 * gaps[0]
    assert not any(name.startswith("reward/") for name in metrics[0])


def test_a_second_spec_with_a_critic_needs_no_other_edit(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(
        ALGORITHMS, "ppo_sapo", dataclasses.replace(ALGORITHMS["ppo"], name="ppo_sapo", objective="sapo")
    )
    rows = make_rollouts()
    settings = replay_settings(
        tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", train={"updates_per_step": 2}
    )
    metrics = train(merge(settings, {"algorithm": {"name": "ppo_sapo"}}))
    oracle = Oracle(merge(settings, {"algorithm": {"name": "ppo", "loss": "sapo"}})).run(rows)
    assert update_error(tiny(), oracle.policy, tmp_path / "run/model") < 1e-4
    assert metrics[1]["value_loss"] == pytest.approx(oracle.log[1]["value_loss"], rel=1e-4)
    assert (tmp_path / "run/checkpoints/step-000002/critic").is_dir()


def test_replaying_a_runs_own_recipe_and_rollouts_gives_its_weights(tiny, tmp_path):
    algorithm = {"name": "dapo", "log_kl": True}
    metrics = train(
        live_settings(tiny(), tmp_path, algorithm=algorithm, rollout={"temperature": 0.6, "samples_per_prompt": 2})
    )
    assert max(row["dynamic_sampling/rounds"] for row in metrics) > 1
    assert all(row["max_seq_mult_prob_error"] < 1.0001 and row["loss/kl"] == 0 for row in metrics)
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-9) and metrics[-1]["kl"] > 0
    overrides = [
        f"output_dir={tmp_path}/again",
        "rollout.engine=replay",
        f"rollout.replay_path={tmp_path}/run/rollouts.jsonl",
    ]
    rlhf.train(rlhf.load_recipe(tmp_path / "run/config.yaml", overrides))
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "again/model"))


def test_a_step_with_nothing_in_the_loss_is_skipped_and_a_flat_one_is_not(tiny, tmp_path):
    rows = [row | {"reward": {1: None, 2: 1.0}.get(row["step"], row["reward"])} for row in make_rollouts(steps=3)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    unscored, flat, usual = train(replay_settings(tiny(), path, tmp_path / "run", train={"steps": 3}))
    assert (unscored["skipped_updates"], unscored["num_unscored"], "loss" in unscored) == (1, 20, False)
    assert (flat["skipped_updates"], flat["loss"], flat["grad_norm"], flat["tokens/computed"]) == (0, 0, 0, 0)
    assert flat["num_loss_samples"] == 18 and usual["grad_norm"] > 0


def test_lora_exports_merged_weights_and_its_reference_is_the_base(tiny, tmp_path):
    sections = {"model": {"name": str(tiny()), "lora": {"rank": 4}}, "algorithm": {"kl_coef": 0.1}}
    own = train(merge(live_settings(tiny(), tmp_path), sections))
    sections["algorithm"]["reference_model"] = str(tiny())
    loaded = train(merge(live_settings(tiny(), tmp_path, "loaded"), sections))
    assert [row["kl"] for row in own] == pytest.approx([row["kl"] for row in loaded]) and own[-1]["kl"] > 1e-3
    assert all(row["max_seq_mult_prob_error"] < 1.0001 for row in own)
    adapted = PeftModel.from_pretrained(load(tiny()), tmp_path / "run/model/adapter").merge_and_unload()
    assert update_error(tiny(), adapted, tmp_path / "run/model") < 1e-5


def test_a_model_learns_a_task_that_only_the_tool_can_solve(tiny, tmp_path):
    rows = [{"prompt": "w6", "answer": secret} for secret in ("w6", "w7", "w8")]
    sections = {
        "data": {"train": write_rows(tmp_path / "secrets.jsonl", rows)},
        "rewards": [],
        "algorithm": {"name": "dr_grpo", "entropy_coef": 0.05},
        "rollout": {
            "prompts_per_step": 3, "samples_per_prompt": 32, "max_new_tokens": 10, "local_batch_size": 256,
            "environment": {"factory": "tests.support.environments:Secret", "max_turns": 2},
        },
        "optimizer": {"lr": 0.005},
        "train": {"steps": 70},
    }  # fmt: skip
    metrics = train(
        live_settings(
            tiny(words=WORDS[:9], hidden_size=54, initializer_range=0.05, tie_word_embeddings=False),
            tmp_path,
            **sections,
        )
    )
    assert fmean(row["reward/mean"] for row in metrics[-5:]) > 0.7  # a third at best without reading what the tool says


def test_evaluation_changes_nothing_in_training_and_functions_can_be_passed(tiny, tmp_path):
    def brevity(completions, **_):
        return [float(len(text) < 20) for text in completions]

    plain = live_settings(tiny(), tmp_path)
    evaluated = merge(
        live_settings(tiny(), tmp_path, "evaluated"), {"data": {"eval": plain["data"]["train"]}, "eval": {"every": 3}}
    )
    folders = [rlhf.train(rlhf.load_recipe(settings), rewards=[brevity]) for settings in (plain, evaluated)]
    assert weights_of(folders[0] / "model").equal(weights_of(folders[1] / "model"))
    assert read_rows(folders[0] / "rollouts.jsonl") == read_rows(folders[1] / "rollouts.jsonl")
    rows = read_rows(folders[1] / "eval.jsonl")
    assert [row["step"] for row in rows] == [0, 3, 4]
    assert "reward/brevity/mean" in read_rows(folders[1] / "metrics.jsonl")[0]

    results = rlhf.evaluate(rlhf.load_recipe(evaluated, [f"model.name={folders[1]}/model"]), rewards=[brevity])
    assert (
        json.loads(json.dumps(results))
        == rows[-1]["sets"]
        == json.loads((folders[1] / "eval.json").read_text())["sets"]
    )


def test_trackers_get_the_metrics(tiny, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    metrics = train(live_settings(tiny(), tmp_path, trackers=["tensorboard", "wandb"], train={"steps": 2}))
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("reward/mean")
    assert [event.value for event in events] == pytest.approx([row["reward/mean"] for row in metrics])
    assert b"reward/mean" in next((tmp_path / "run/wandb").glob("offline-*/*.wandb")).read_bytes()


def test_a_model_too_large_for_the_local_engine_is_refused_before_it_loads(tiny, tmp_path):
    folder = tmp_path / "huge"
    folder.mkdir()
    for path in tiny().glob("*.json"):
        (folder / path.name).write_text(
            path.read_text().replace('"intermediate_size": 35', f'"intermediate_size": {10**11}')
        )
    with pytest.raises(rlhf.InputError, match=r"rollout\.engine=vllm"):
        train(live_settings(folder, tmp_path))
