"""`train.fork_from`: a run that branches from another's checkpoint."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.runs import forks
from tests.support.commands import run_command
from tests.support.models import load, update_error, weights_of
from tests.support.offline import offline_settings
from tests.support.runs import (
    ROOT,
    live_settings,
    logs_without_timings,
    merge,
    read_rows,
    train,
    train_on_ranks,
    write_recipe,
    write_rows,
)

pytestmark = pytest.mark.integration

KEEP_ALL = {"train": {"steps": 4, "checkpoint_every": 2}}
PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1, "kl_target": 0.01, "norm_std": "running"}}
LORA = {"model": {"lora": {"rank": 3}, "dtype": "bfloat16"}, "algorithm": {"kl_coef": 0.1}}
ADAMW = {"optimizer": {"name": "adamw", "lr": 0.01, "schedule": "linear"}}


def branch(settings, folder, start="checkpoints/step-000002", **sections):
    keys = {"output_dir": str(folder), "train": {"fork_from": f"{settings['output_dir']}/{start}"}}
    return merge(merge(settings, keys), sections)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def steps_in(log):
    return [row["step"] for row in read_rows(log)]


def state_of(run, step):
    return json.loads((run / f"checkpoints/step-{step:06}/state.json").read_text())


@pytest.fixture(scope="module")
def parent(tiny, tmp_path_factory):
    """The folder and settings of a finished PPO run, with checkpoints of steps 2 and 4."""
    settings = merge(live_settings(tiny(), tmp_path_factory.mktemp("parent"), **KEEP_ALL), PPO)
    return rlhf.train(settings), settings


@pytest.fixture
def mortal(parent, tmp_path):
    """A copy of the parent that a test may change."""
    run = shutil.copytree(parent[0], tmp_path / "parent")
    return run, parent[1] | {"output_dir": str(run)}


def test_with_no_change_it_ends_with_the_parents_weights_and_leaves_the_parent_alone(parent, tmp_path):
    run, settings = parent
    before = contents(run)
    fork = rlhf.train(branch(settings, tmp_path / "fork", data={"eval": settings["data"]["train"]}))
    assert weights_of(fork / "model").equal(weights_of(run / "model"))
    later = tuple([row for row in log if row["step"] > 2] for log in logs_without_timings(run))
    assert logs_without_timings(fork) == later and steps_in(fork / "eval.jsonl") == [2, 4]
    [origin] = read_rows(fork / "changes.jsonl")
    assert (origin["step"], origin["after"]) == (3, str(run / "checkpoints/step-000002"))
    assert contents(run) == before and not (fork / "base").exists()
    assert "The first 2 steps are those of a parent" in (fork / "model/README.md").read_text()


@pytest.mark.parametrize("method", ["lora", "sft"])
def test_so_do_lora_in_bfloat16_and_sft_across_an_epochs_end(tiny, tmp_path, method):
    if method == "sft":
        settings = offline_settings(tiny(), tmp_path, "sft", train={"epochs": 2, "checkpoint_every": 2}, **ADAMW)
    else:
        settings = merge(live_settings(tiny(), tmp_path, data={"sampling": "informative"}, **KEEP_ALL), LORA)
    run = rlhf.train(settings)
    fork = rlhf.train(branch(settings, tmp_path / "fork"))
    assert weights_of(fork / "model").equal(weights_of(run / "model")) and steps_in(fork / "metrics.jsonl") == [3, 4]
    if method == "sft":
        with pytest.raises(rlhf.InputError, match=r"after step 4, so train\.epochs=2 leaves nothing"):
            rlhf.train(branch(settings, tmp_path / "late", ""))
    else:
        for lora, words in (({"rank": 4}, "rank is 3"), ({"alpha": 1}, "alpha is 6"), (None, "with LoRA")):
            with pytest.raises(rlhf.InputError, match=words):
                rlhf.train(branch(settings, tmp_path / "other", model={"lora": lora}))
        with pytest.raises(rlhf.InputError, match=r"another model\.lora: \S+_proj\S+ is .* not trained here"):
            rlhf.train(branch(settings, tmp_path / "other", model={"lora": {"target_modules": ["q_proj"]}}))


@pytest.mark.slow
def test_so_it_does_on_two_ranks_and_from_one_rank_to_two(parent, tiny, tmp_path):
    settings = merge(live_settings(tiny(), tmp_path, **KEEP_ALL), PPO)
    train_on_ranks(2, [settings, branch(settings, tmp_path / "fork"), branch(parent[1], tmp_path / "wider")], tmp_path)
    assert weights_of(tmp_path / "fork/model").equal(weights_of(tmp_path / "run/model"))
    assert update_error(tiny(), parent[0] / "model", tmp_path / "wider/model") < 1e-2


@pytest.mark.parametrize("fixture", sorted(path.name for path in (ROOT / "tests/runs/released").iterdir()))
def test_a_fork_of_each_released_format_is_its_resume(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released" / fixture, tmp_path / "copy"))
    fork = rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=4", "train.fork_from=run", "output_dir=fork"]))
    assert update_error("model", "expected", fork / "model") < 1e-3
    run = rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=4"]))
    assert weights_of(fork / "model").equal(weights_of(run / "model"))


def test_other_settings_apply_and_the_reference_stays_the_base(parent, tiny, tmp_path):
    run, settings = parent
    rows = [{"prompt": f"w{30 + index}"} for index in range(4)]
    other = branch(settings, tmp_path / "fork", seed=5, optimizer={"lr": 0.0}, train={"steps": 3})
    other |= {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "data": {"train": write_rows(tmp_path / "b.jsonl", rows)}}
    [metrics] = train(other)
    fork = tmp_path / "fork"
    stored = load_file(run / "checkpoints/step-000002/policy/state-00000.safetensors")
    assert load(fork / "model").model.norm.weight.float().equal(stored["weight/model.norm.weight"])
    assert metrics["kl"] > 1e-3 and metrics["lr"] == 0  # against the fork point it would be 0
    tokens = {row["prompt_tokens"][1] for row in read_rows(fork / "rollouts.jsonl")}
    assert tokens == {30, 31, 32, 33}
    state = state_of(fork, 3)
    assert state["rounding_key"] == state_of(run, 2)["rounding_key"] and state["learner"]["updates"] == {"policy": 3}
    changed = {row["key"]: row["after"] for row in read_rows(fork / "changes.jsonl")}
    assert {"seed", "algorithm.name", "optimizer.lr"} <= set(changed) and changed["data.train"].endswith("b.jsonl")

    again = rlhf.train(merge(branch(other, tmp_path / "again", "", train={"steps": 4}), PPO))
    assert state_of(again, 4)["learner"]["updates"] == {"policy": 4, "critic": 1}


def test_rl_goes_on_from_sft_and_a_new_optimizer_takes_its_own_first_step(tiny, tmp_path):
    """AdamW's first step moves each weight by the learning rate. With the parent's count it would be 0.64 of that."""
    sft = offline_settings(tiny(), tmp_path, "sft", output="sft")
    start = weights_of(rlhf.train(sft) / "model")
    settings = live_settings(tiny(), tmp_path, train={"steps": 3, "fork_from": sft["output_dir"]})
    run = rlhf.train(settings)
    assert (weights_of(run / "model") - start).abs().median().item() == pytest.approx(0.01, rel=0.01)
    changed = {row["key"] for row in read_rows(run / "changes.jsonl")}
    assert "algorithm.name" in changed and not changed & {"rewards", "rollout.max_new_tokens"}  # SFT had neither
    whole = rlhf.train(merge(settings, {"output_dir": str(tmp_path / "whole"), "train": {"steps": 4}}))
    rlhf.train(merge(settings, {"train": {"steps": 4}}))
    assert weights_of(run / "model").equal(weights_of(whole / "model"))
    back = rlhf.train(branch(settings, tmp_path / "back", "", optimizer={"name": "sgd"}, train={"steps": 5}))
    assert steps_in(back / "metrics.jsonl") == [5]


def test_dpo_computes_another_references_logprobs_anew(tiny, tmp_path):
    settings = offline_settings(tiny(), tmp_path, "sigmoid", optimizer={"lr": 0.0})
    rlhf.train(settings)
    other = {"algorithm": {"reference_model": str(tiny(seed=1))}}
    expected = train(merge(settings | {"output_dir": str(tmp_path / "fresh")}, other))[0]["margin"]
    forked = train(branch(settings, tmp_path / "fork", "", train={"epochs": 2}, **other))[0]["margin"]
    assert abs(expected) > 0.01 and forked == pytest.approx(expected, rel=1e-4)


def test_so_it_does_when_the_same_rows_give_other_tokens(tiny, tmp_path):
    settings = offline_settings(tiny(), tmp_path, "sigmoid", optimizer={"lr": 0.0})
    rlhf.train(settings)
    for section, keys in {"data": {"system_prompt": "w30 w31"}, "algorithm": {"train_on": "last"}}.items():
        [row] = train(branch(settings, tmp_path / section, "", train={"steps": 3}, **{section: keys}))
        assert row["margin"] == pytest.approx(0, abs=1e-5)  # the policy is still the reference


def test_it_outlives_its_parent_through_a_kill_and_a_resume(mortal, parent, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def kill(event):
        raise Killed

    run, settings = mortal
    newest = shutil.move(run / "checkpoints/step-000004", tmp_path)
    settings = branch(settings, tmp_path / "fork", "")
    with pytest.raises(Killed):
        rlhf.train(merge(settings, {"train": {"steps": 3}}), callbacks=[kill])
    shutil.move(newest, run / "checkpoints")  # the parent trains on, and prunes
    shutil.rmtree(run / "checkpoints/step-000002")
    fork = rlhf.train(merge(settings, {"train": {"steps": 3}}))
    shutil.rmtree(run)
    assert [row["step"] for row in train(settings)] == [3, 4] and steps_in(fork / "changes.jsonl") == [3]
    assert weights_of(fork / "model").equal(weights_of(parent[0] / "model"))
    with pytest.raises(rlhf.InputError, match="holds a run that was forked from"):
        rlhf.train(branch(parent[1], fork))


@pytest.mark.parametrize("can_link", [True, False])
def test_a_parent_that_prunes_as_the_fork_starts_gives_its_next_checkpoint(mortal, tmp_path, monkeypatch, can_link):
    run, settings = mortal
    newest, link = shutil.move(run / "checkpoints/step-000004", tmp_path), os.link

    def prune_and_link(source, target):
        if (tmp_path / "step-000004").exists():
            shutil.move(newest, run / "checkpoints")
            shutil.rmtree(run / "checkpoints/step-000002")
        if not can_link:
            raise OSError(18, "Invalid cross-device link")
        link(source, target)

    monkeypatch.setattr(forks.os, "link", prune_and_link)
    assert [row["step"] for row in train(branch(settings, tmp_path / "fork", "", train={"steps": 5}))] == [5]


def test_it_takes_over_a_base_that_only_the_parent_still_has(mortal, tmp_path):
    settings = live_settings(mortal[0] / "checkpoints/step-000002", tmp_path, **KEEP_ALL)
    run = rlhf.train(settings)
    shutil.rmtree(mortal[0])
    assert weights_of(rlhf.train(branch(settings, tmp_path / "fork")) / "model").equal(weights_of(run / "model"))


def test_what_cannot_work_gets_one_line(mortal, tiny, tmp_path):
    run, settings = mortal
    tensors = run / "checkpoints/step-000004/policy/state-00000.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-4] + torch.tensor(7.0).numpy().tobytes())
    (tmp_path / "archived/checkpoints").mkdir(parents=True)
    (tmp_path / "archived/checkpoints/step-000001").symlink_to(tmp_path / "gone")
    before = contents(run)
    for change, words in (
        ({"output_dir": str(run)}, "overlaps the run"),
        ({"output_dir": str(run / "branch")}, "overlaps the run"),
        ({"train": {"steps": 2}}, r"after step 2, so train\.steps=2 leaves nothing"),
        ({"train": {"fork_from": str(tmp_path / "typo")}}, "is not a checkpoint"),
        ({"train": {"fork_from": str(run / "model")}}, r"goes in model\.name"),
        ({"train": {"fork_from": str(run), "steps": 5}}, r"parent/checkpoints/step-000004 is not a whole checkpoint"),
        ({"model": {"name": str(tiny(seed=1))}}, "holds other weights"),
        ({"train": {"fork_from": str(tmp_path / "archived")}}, "step-000001 is not a whole checkpoint"),
        ({"model": {"lora": {"rank": 2}}}, "without LoRA"),
    ):
        with pytest.raises(rlhf.InputError, match=words) as caught:
            rlhf.train(merge(branch(settings, tmp_path / "fork"), change))
        assert "\n" not in str(caught.value)
    assert contents(run) == before and not (tmp_path / "fork/base").exists()


def test_check_refuses_what_is_no_checkpoint_unless_the_fork_has_begun(parent, tmp_path):
    def check(*overrides):
        return run_command("check", write_recipe(tmp_path / "recipe.yaml", parent[1]), *overrides, "--show", "1")

    new = f"output_dir={tmp_path}/fork"
    assert check(new, f"train.fork_from={parent[0]}")[0] == 0 and not (tmp_path / "fork").exists()
    status, output = check(new, f"train.fork_from={tmp_path}/typo")
    assert status == 2 and "typo is not a checkpoint" in output
    assert check(f"train.fork_from={tmp_path}/deleted")[0] == 0


def test_a_policy_starts_from_it_too(parent, tmp_path):
    with rlhf.Policy(branch(parent[1], tmp_path / "fork", "")) as policy:
        assert policy.steps == 4 and weights_of(policy.export(tmp_path / "out")).equal(weights_of(parent[0] / "model"))
