"""Several passes over a batch, the adaptive KL coefficient and the schedule, against the oracle's weights."""

import functools
import json

import pytest

from tests.support.models import load, update_error
from tests.support.oracle import Oracle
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

pytestmark = pytest.mark.integration

TOLERANCE = 1e-4
LINEAR = {"schedule": "linear"}


def case(name, passes=1, updates=1, steps=2, optimizer=None, **keys):
    sizes = {"steps": steps, "passes_per_step": passes, "updates_per_step": updates}
    return {"algorithm": {"name": name, **keys}, "train": sizes, "optimizer": optimizer or {}}


CASES = {
    "passes": case("grpo", passes=3, clip_low=0.05, clip_high=0.05),
    "m2po": case("m2po", passes=2, m2po_budget=0.002, clip_low=0.01, clip_high=0.02),
    "kl_in_loss": case("grpo", steps=3, kl_coef=0.5, kl_target=1e-4, kl_horizon=20),
    "kl_in_reward": case("reinforce_plus_plus", steps=3, kl_coef=0.5, kl_target=50, kl_horizon=4),
    "critic_warmup": case(
        "ppo", steps=3, optimizer=LINEAR, critic_warmup_steps=1, kl_in_reward=False, kl_coef=0.5, kl_target=1,
        kl_horizon=4,
    ),
    "all": case(
        "ppo", passes=2, updates=2, optimizer={"schedule": "cosine", "warmup_steps": 1}, value_clip=0.01, kl_coef=0.5,
        kl_target=0.05, kl_horizon=20,
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def rows(tiny):
    return make_rollouts(load(tiny()), steps=3, groups=3, shared=True)


@pytest.fixture(scope="module")
def oracle_of(tiny, rows):
    return functools.cache(lambda name: Oracle(replay_settings(tiny(), "", "", **CASES[name])).run(rows))


@pytest.fixture
def settings_of(tiny, rows, tmp_path):
    def settings(sections, rows=rows, output="run"):
        return replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / output, **sections)

    return settings


def assert_matches(oracle, settings):
    assert update_error(settings["model"]["name"], oracle.policy, f"{settings['output_dir']}/model") < TOLERANCE
    metrics = read_rows(f"{settings['output_dir']}/metrics.jsonl")
    for row, expected in zip(metrics, oracle.log, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=2e-5)
    return metrics


@pytest.mark.parametrize("name", CASES)
def test_one_rank(oracle_of, settings_of, name):
    train(settings := settings_of(CASES[name]))
    metrics = assert_matches(oracle_of(name), settings)
    if name in ("passes", "m2po", "all"):
        assert all(row["clip_fraction"] > 0 for row in metrics), "a later pass should have a ratio that is not 1"
    if name == "kl_in_reward":
        assert [row["kl_coef"] for row in metrics] == pytest.approx([0.5, 0.4, 0.32])
    if name == "critic_warmup":
        assert [row.get("lr") for row in metrics] == [None, 0.1, 0.05]


@pytest.mark.slow
def test_two_ranks(oracle_of, settings_of, tmp_path):
    layouts = {"all": {"micro_batch_tokens": 60}, "kl_in_loss": {"micro_batch_tokens": 60, "sequence_parallel": 2}}
    recipes = {name: settings_of(merge(CASES[name], {"train": keys}), output=name) for name, keys in layouts.items()}
    train_on_ranks(2, list(recipes.values()), tmp_path)
    for name, settings in recipes.items():
        assert_matches(oracle_of(name), settings)


def test_a_sample_counts_once_and_its_work_in_every_pass(settings_of, rows):
    rows = [row | {"reward": None} if row["group"] == "g2" else row for row in rows]  # empties the second update
    once, thrice = (train(settings_of(case("grpo", passes, 2, 1), rows, f"run{passes}"))[0] for passes in (1, 3))
    for name in ("num_loss_samples", "num_loss_tokens", "num_unscored", "tokens/response", "perf/prompt_sharing_saved"):
        assert thrice[name] == pytest.approx(once[name]) and once[name] > 0
    for name in ("skipped_updates", "tokens/computed", "tokens/predicted", "tokens/unshared"):
        assert thrice[name] == 3 * once[name] > 0


def test_a_skipped_step_leaves_the_coefficient_and_shortens_the_schedule(settings_of, rows):
    rows = [row | {"reward": None} if row["step"] == 2 else row for row in rows]
    sections = case("grpo", steps=3, optimizer=LINEAR, kl_coef=0.5, kl_target=1, kl_horizon=1)
    first, skipped, last = train(settings := settings_of(sections, rows))
    assert_matches(Oracle(settings).run(rows), settings)
    assert (first["lr"], last["lr"]) == (0.1, 0.05)
    assert skipped["kl_coef"] == last["kl_coef"] == 0.4 and "kl_per_sample" not in skipped


def test_the_schedule_spans_the_epochs_that_the_critics_warm_up_leaves(tiny, tmp_path):
    sections = merge(
        case("ppo", passes=2, steps=None, optimizer=LINEAR, critic_warmup_steps=1), {"train": {"epochs": 1}}
    )
    rates = [row.get("lr") for row in train(live_settings(tiny(), tmp_path, **sections))]
    assert rates == [None, pytest.approx(0.01 * (1 + 3 / 4) / 2), pytest.approx(0.01 * (2 / 4 + 1 / 4) / 2)]


def test_one_bad_batch_does_not_end_a_run_of_many_passes(settings_of, rows):
    rows = [row if row["step"] == 1 else row | {"turns": []} for row in rows]
    bad, good = train(settings_of(case("grpo", passes=5, invalid_tool_call_advantage=-1e39), rows))
    assert (bad["nonfinite_updates"], bad["skipped_updates"], "loss" in bad) == (1, 5, False)
    assert (good["nonfinite_updates"], good["skipped_updates"]) == (0, 0) and good["grad_norm"] > 0


def test_a_resume_is_bit_for_bit(settings_of, tmp_path):
    sections = case("grpo", passes=2, steps=3, kl_coef=0.5, kl_target=0.05, kl_horizon=30)
    whole = train(settings_of(sections, output="whole"))
    train(settings_of(merge(sections, {"train": {"steps": 2}})))
    state = json.loads((tmp_path / "run/checkpoints/step-000002/state.json").read_text())
    assert state["learner"]["kl_coef"] == whole[2]["kl_coef"] != whole[1]["kl_coef"] != 0.5
    assert [row["kl_coef"] for row in train(settings_of(sections))] == [row["kl_coef"] for row in whole]
    resumed, straight = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "whole"))
    assert resumed == straight
