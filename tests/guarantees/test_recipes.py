"""A recipe means what its user wrote: derived defaults follow, a later length wins, and no key goes unread."""

import json
import shutil

import pytest
import yaml

import rlhf
from tests.support.commands import run_command
from tests.support.runs import ROOT, live_settings, read_rows, write_recipe

RELEASED = ROOT / "tests/runs/released"
PLAIN = {"model": {"name": "m"}, "data": {"train": "t"}}


def checked(*arguments):
    status, output = run_command("check", *arguments)
    assert status == 0, output
    return yaml.safe_load(output)


def stored(folder, *overrides, as_released=False):
    """A run's config.yaml, which `rlhf check` prints. Earlier releases wrote the same without `derived`."""
    status, text = run_command("check", write_recipe(folder / "typed.yaml", PLAIN), *overrides)
    assert status == 0, text
    (folder / "config.yaml").write_text(text.partition("\nderived:")[0] if as_released else text)
    return folder / "config.yaml"


FOLLOWING = [
    ("algorithm.name=dr_grpo", "rollout.max_new_tokens=4096", "algorithm.token_budget", 4096),
    ("algorithm.name=dr_grpo", "rollout.max_new_tokens=16", "algorithm.token_budget", 16),
    ("algorithm.name=dapo", "rollout.max_new_tokens=1000", "algorithm.overlong_buffer", 200),
    ("algorithm.name=dapo", "rollout.max_new_tokens=10", "algorithm.overlong_buffer", 2),
    ("seed=1", "train.updates_per_step=2", "algorithm.force_on_policy_ratio", False),
    ("train.passes_per_step=2", "train.passes_per_step=1", "algorithm.force_on_policy_ratio", True),
    ("seed=1", "algorithm.sampler_correction=in_ratio", "algorithm.force_on_policy_ratio", False),
    ("seed=1", "model.lora.rank=4", "optimizer.lr", 1e-5),
    ("algorithm.name=sft", "algorithm.name=dpo", "optimizer.lr", 1e-6),
    ("algorithm.name=sft", "model.lora.rank=4", "optimizer.lr", 2e-4),
    ("algorithm.name=dr_grpo algorithm.token_budget=99", "rollout.max_new_tokens=4096", "algorithm.token_budget", 99),
    ("algorithm.name=sft optimizer.lr=3e-5", "algorithm.name=dpo", "optimizer.lr", 3e-5),
]


@pytest.mark.parametrize("as_released", [False, True])
@pytest.mark.parametrize(("first", "later", "key", "value"), FOLLOWING)
def test_derived_defaults_follow_over_a_stored_recipe(tmp_path, first, later, key, value, as_released):
    section, name = key.split(".")
    assert checked(stored(tmp_path, *first.split(), as_released=as_released), later)[section][name] == value


def test_they_follow_an_edit_or_a_child_and_a_chosen_value_stays_even_if_it_is_the_default(tmp_path):
    path = stored(tmp_path, "algorithm.name=dr_grpo")
    child = write_recipe(tmp_path / "child.yaml", {"extends": "config.yaml", "rollout": {"max_new_tokens": 700}})
    assert checked(child)["algorithm"]["token_budget"] == 700
    path.write_text(path.read_text().replace("max_new_tokens: 256", "max_new_tokens: 900"))
    assert checked(path)["algorithm"]["token_budget"] == 900
    path.write_text(path.read_text().replace("  token_budget: 256", "  token_budget: 300"))
    assert checked(path)["algorithm"]["token_budget"] == 300
    chosen = stored(tmp_path, "algorithm.name=dr_grpo", "algorithm.token_budget=256")
    assert checked(chosen, "rollout.max_new_tokens=900")["algorithm"]["token_budget"] == 256


@pytest.mark.integration
def test_the_budget_follows_a_field_that_a_program_sets_and_holds_at_a_resume(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, algorithm={"name": "dr_grpo"}, train={"steps": 1})
    recipe = rlhf.load_recipe(settings, ["rollout.max_new_tokens=2"])
    recipe.rollout.max_new_tokens = 8
    run = rlhf.train(recipe)
    typed = rlhf.train(rlhf.load_recipe(settings, ["rollout.max_new_tokens=8", f"output_dir={tmp_path / 'typed'}"]))
    (by_field,), (by_key,) = read_rows(run / "metrics.jsonl"), read_rows(typed / "metrics.jsonl")
    assert by_field["grad_norm"] == by_key["grad_norm"] > 0

    longer = ["rollout.max_new_tokens=16", "train.steps=2"]
    with pytest.raises(rlhf.InputError, match=r"algorithm\.token_budget"):
        rlhf.train(rlhf.load_recipe(settings, longer))
    assert run_command("train", run / "config.yaml", *longer)[0] == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["algorithm"]["token_budget"] == 8


@pytest.mark.parametrize(
    ("name", "full", "lora"),
    [("grpo", 1e-6, 1e-5), ("sft", 2e-5, 2e-4), ("reward_model", 1e-5, 1e-4), ("dpo", 1e-6, 1e-5)],
)
def test_loras_default_rate_is_ten_times_the_full_one(name, full, lora):
    def rate(*overrides):
        return rlhf.load_recipe(PLAIN, [f"algorithm.name={name}", *overrides]).optimizer.lr

    assert (rate(), rate("model.lora={}"), rate("model.lora={}", f"optimizer.lr={full}")) == (full, lora, full)


def test_a_shipped_task_gives_lora_its_rate():
    assert rlhf.load_recipe("tasks/gsm8k", ["model.lora.rank=8"]).optimizer.lr == 1e-5


@pytest.mark.integration
def test_a_lora_run_at_the_full_rate_keeps_it_at_a_resume_and_when_it_is_repeated(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, train={"steps": 1})
    settings["model"]["lora"], settings["optimizer"] = {"rank": 2}, {}
    rlhf.train(rlhf.load_recipe(settings, ["optimizer.lr=1e-6"]))
    run = rlhf.train(rlhf.load_recipe(settings, ["train.steps=2"]))
    assert [row["lr"] for row in read_rows(run / "metrics.jsonl")] == [1e-6, 1e-6]
    released = stored(tmp_path, "model.lora={}", "optimizer.lr=1e-6", as_released=True)
    assert checked(released)["optimizer"]["lr"] == 1e-6


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-dpo", "format-3"])
def test_a_released_recipe_keeps_its_values(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / name, tmp_path / name))
    before, now = yaml.safe_load((RELEASED / name / "run/config.yaml").read_text()), checked("run/config.yaml")
    for section in ("algorithm", "optimizer", "train"):
        assert json.loads(json.dumps(before[section])).items() <= now[section].items()


@pytest.mark.parametrize(
    ("first", "key", "default", "value", "reader"),
    [
        ("algorithm.sampler_correction=none", "sampler_clip_high", 2.0, 5.0, "algorithm.sampler_correction=tis"),
        ("algorithm.sampler_correction=none", "sampler_clip_low", 0.0, 0.5, "algorithm.sampler_correction=icepop"),
        ("seed=1", "kl_estimator", "k3", "k1", "algorithm.kl_coef=0.1"),
    ],
)
def test_only_a_released_recipe_may_keep_a_key_that_it_never_read(tmp_path, first, key, default, value, reader):
    def with_the_key(as_released):
        path = stored(tmp_path, first, as_released=as_released)
        path.write_text(path.read_text().replace(f" {key}: {default}", f" {key}: {value}"))
        return path

    assert run_command("check", with_the_key(as_released=False))[0] == 2
    released = with_the_key(as_released=True)
    assert checked(released)["algorithm"][key] == default
    assert checked(released, reader)["algorithm"][key] == value
    assert run_command("check", stored(tmp_path, first, as_released=True), f"algorithm.{key}={value}")[0] == 2


@pytest.mark.parametrize("name", ["grpo", "sft"])
@pytest.mark.parametrize(
    ("earlier", "later", "length"),
    [
        ({"steps": 100}, {"epochs": 1}, (None, 1)),
        ({"epochs": 1}, {"steps": 5000}, (5000, None)),
        ({"steps": 9, "epochs": 2}, {"epochs": 3}, (None, 3)),
        ({"steps": 100}, {"epochs": 1, "steps": 7}, (7, 1)),
        ({"steps": 9, "epochs": 2}, {"steps": None}, (None, 2)),
        ({"steps": 9, "epochs": 2}, {"zero_stage": 2}, (9, 2)),
    ],
)
def test_a_later_length_replaces_an_earlier_one(tmp_path, name, earlier, later, length):
    parent = write_recipe(tmp_path / "parent.yaml", PLAIN | {"algorithm": {"name": name}, "train": earlier})
    child = write_recipe(tmp_path / "child.yaml", {"extends": "parent.yaml", "train": later})
    overrides = [f"train.{key}={json.dumps(value)}" for key, value in later.items()]
    by_field = rlhf.load_recipe(parent)
    for key, value in later.items():
        setattr(by_field.train, key, value)
    for recipe in (rlhf.load_recipe(child), rlhf.load_recipe(parent, overrides), by_field):
        assert (recipe.train.steps, recipe.train.epochs) == length


def test_one_epoch_over_a_recipe_with_steps_trains_on_every_row(tiny, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", live_settings(tiny(), tmp_path, train={"steps": 1}))
    assert run_command("train", recipe, "train.epochs=1")[0] == 0
    assert len({str(row["prompt"]) for row in read_rows(tmp_path / "run/rollouts.jsonl")}) == 11


def test_distillation_with_rewards_runs_and_says_that_they_only_measure(tiny, tmp_path):
    algorithm = {"name": "opd", "teachers": {"a": str(tiny())}}
    settings = live_settings(tiny(), tmp_path, algorithm=algorithm, train={"steps": 1})
    status, output = run_command("train", write_recipe(tmp_path / "recipe.yaml", settings))
    assert status == 0 and "only measure" in output


@pytest.mark.parametrize(
    ("recipe", "overrides", "key"),
    [
        ("quickstart", "rewards.0.verifier=nonsense", "rewards.0.verifier"),
        ("quickstart", "rewards.0.verifier=strict=maths", "rewards.0.verifier"),
        ("quickstart", "algorithm.name=kto algorithm.beta=0.2 train.batch_size=4", "algorithm.name"),
        ("offline/dpo", "algorithm.name=kto", "algorithm.name"),
        ("offline/sft", "algorithm.name=SFT", "algorithm.name"),
        (
            "quickstart",
            "algorithm.sampler_correction=none algorithm.sampler_clip_high=5",
            "algorithm.sampler_clip_high",
        ),
        (
            "quickstart",
            "algorithm.sampler_correction=in_ratio algorithm.sampler_clip_low=0.5",
            "algorithm.sampler_clip_low",
        ),
        ("quickstart", "algorithm.kl_estimator=k1", "algorithm.kl_estimator"),
        ("quickstart", "log.responses_to=[wandb]", "log.responses_to"),
    ],
)
def test_check_names_the_key_that_is_unknown_or_unread(recipe, overrides, key):
    status, output = run_command("check", recipe, *overrides.split())
    assert status == 2 and output.startswith(f"error: {key}=")


def test_a_verifier_at_a_url_may_have_any_name():
    assert checked("quickstart", "rewards.0.verifier=theirs", "rewards.0.url=http://127.0.0.1:9")


def test_version():
    status, output = run_command("--version")
    assert status == 0 and output.split()[0] == "rlhf" and output.split()[1][0].isdigit()
