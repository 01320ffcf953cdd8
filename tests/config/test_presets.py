"""Another algorithm over a resolved recipe is what it would be over the recipe that was typed."""

import itertools

import pytest
import yaml

import rlhf
from rlhf.config import dump_recipe
from rlhf.config.registry import ALGORITHMS
from tests.support.runs import ROOT

TYPED = {"model": {"name": "m"}, "data": {"train": "t"}, "rollout": {"max_new_tokens": 100}}
BUILT_IN = list(ALGORITHMS)


def choice(name):
    return [f"algorithm.name={name}", f"algorithm.teachers={'{a: b}' if name == 'opd' else '{}'}"]


def saved(folder, *overrides):
    (folder / "config.yaml").write_text(dump_recipe(rlhf.load_recipe(TYPED, overrides)))
    return folder / "config.yaml"


def traits(recipe):
    algorithm = recipe.algorithm
    return algorithm.clip_high, algorithm.reduction, algorithm.dynamic_sampling, algorithm.overlong_buffer


@pytest.mark.integration
def test_each_algorithm_over_each_other_is_itself():
    for old, new in itertools.permutations(BUILT_IN, 2):
        resolved = rlhf.load_recipe(TYPED, choice(old)).model_dump(mode="json")
        assert rlhf.load_recipe(resolved, choice(new)) == rlhf.load_recipe(TYPED, choice(new)), (old, new)


def test_dapo_by_override_by_a_child_and_by_an_edit(tmp_path):
    path, dapo = saved(tmp_path), (0.28, "token_mean", True, 20)
    assert traits(rlhf.load_recipe(path, ["algorithm.name=dapo"])) == dapo
    (tmp_path / "child.yaml").write_text("extends: config.yaml\nalgorithm: {name: dapo}\n")
    assert traits(rlhf.load_recipe(tmp_path / "child.yaml")) == dapo
    path.write_text(path.read_text().replace("name: grpo", "name: dapo"))
    assert traits(rlhf.load_recipe(path)) == dapo


def test_a_name_that_a_program_sets_brings_its_defaults(monkeypatch):
    monkeypatch.setattr("rlhf.jobs.run_training", lambda recipe, *_, **__: recipe)
    recipe = rlhf.load_recipe(TYPED)
    recipe.algorithm.name = "dapo"
    assert traits(rlhf.train(recipe)) == (0.28, "token_mean", True, 20)


def test_what_the_user_chose_stays(tmp_path):
    path = saved(tmp_path, "algorithm.clip_high=0.5")
    overrides = ["algorithm.dynamic_sampling=false", "algorithm.name=dapo", "rollout.max_new_tokens=500"]
    assert traits(rlhf.load_recipe(path, overrides)) == (0.5, "token_mean", False, 100)
    typed = TYPED | {"algorithm": {"name": "grpo", "clip_high": 0.2}}
    assert rlhf.load_recipe(typed, ["algorithm.name=dapo"]).algorithm.clip_high == 0.2
    with pytest.raises(rlhf.InputError, match=r"clip_high=0\.5 has no effect with algorithm\.name=sapo"):
        rlhf.load_recipe(path, ["algorithm.name=sapo"])


def test_an_ablation_s_own_file_is_read_as_it_is(tmp_path):
    off = ("clip_high=0.2", "reduction=sequence_mean", "dynamic_sampling=false", "overlong_buffer=0")
    path = saved(tmp_path, "algorithm.name=dapo", *(f"algorithm.{setting}" for setting in off))
    assert traits(rlhf.load_recipe(path)) == (0.2, "sequence_mean", False, 0)


def test_a_released_run_s_file_takes_another_algorithm():
    path = ROOT / "tests/runs/released/format-1/run/config.yaml"
    assert yaml.safe_load(path.read_text())["algorithm"]["name"] == "ppo"
    algorithm = rlhf.load_recipe(path, ["algorithm.name=dapo"]).algorithm
    assert (algorithm.norm_mean, algorithm.whiten_advantages, algorithm.kl_in_reward) == ("group", False, False)
    assert (algorithm.norm_std, algorithm.kl_coef) == ("running", 0.1)  # that run's own choices
