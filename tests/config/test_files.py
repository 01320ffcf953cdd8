import os
import subprocess
import sys

import pytest

import rlhf
from rlhf.cli import main
from rlhf.config import dump_recipe

CLEAN = (
    "model:\n  name: m\ndata:\n  train: t\n  system_prompt: Résumé\noptimizer:\n  lr: 1.0e-5\ntrain:\n  steps: 1000\n"
)


def load(folder, content, *overrides):
    (folder / "recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return rlhf.load_recipe(folder / "recipe.yaml", overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1.0e-5", "1e-5").replace("1000", "1_000"),
        CLEAN + "rollout:\n#  temperature: 0.5\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert dump_recipe(load(tmp_path, content)) == dump_recipe(load(tmp_path, CLEAN))


@pytest.mark.parametrize("text", ["007", "1.50", "no", "2026-01-02", "12:30", "1e3"])
def test_text_that_looks_like_something_else_stays_text(tmp_path, text):
    recipe = load(tmp_path, CLEAN, f"output_dir={text}")
    assert recipe.output_dir == load(tmp_path, dump_recipe(recipe)).output_dir == text


@pytest.mark.parametrize(
    ("content", "overrides", "words"),
    [
        (CLEAN + "train:\n  zero_stage: 2\n", [], "'train' is given twice"),
        ("model:\n\tname: m\n", [], "line 2"),
        ("model:\n\tname: m\n", [], "Line 2 has a tab"),
        ("seed:\xa01\nmodel: {name: m}\n", [], "Line 1 has a no-break space"),
        ("", [], "should hold keys"),
        ("extends: recipe.yaml\n", [], "extends itself"),
        ("data: {train: t}\n", [], "model.name is missing"),
        (CLEAN, ["train.step=3"], "Did you mean train.steps?"),
        (CLEAN, ["train.lr=3"], "Did you mean optimizer.lr?"),
        (CLEAN, ["algoritm.name=ppo"], "Did you mean algorithm?"),
        (CLEAN, ["rewards=[{verifer: math}]"], "Did you mean rewards.verifier?"),
        (CLEAN, ["train.steps"], "write key=value"),
        (CLEAN, ["data.system_prompt=Note: be brief"], "in quotes"),
        (CLEAN + "rewards: [{verifier: math}]\n", ["rewards.1.weight=2"], "a list of 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, overrides, words):
    with pytest.raises(rlhf.InputError) as refusal:
        load(tmp_path, content, *overrides)
    assert words in str(refusal.value)


def test_free_form_settings_take_jsons_types(tmp_path):
    recipe = load(tmp_path, CLEAN, "data.chat_template_kwargs={a: 1e-6, b: 007, c: false, d: [2, '2'], e: no}")
    expected = {"a": 1e-6, "b": "007", "c": False, "d": [2, "2"], "e": "no"}
    assert load(tmp_path, dump_recipe(recipe)).data.chat_template_kwargs == recipe.data.chat_template_kwargs == expected


def test_a_recipe_is_laid_over_its_parent_and_overrides_over_both(tmp_path):
    (tmp_path / "parent.yaml").write_text("extends: quickstart\ndata: {train: '${here}/mine.csv'}\ntrain: {steps: 3}\n")
    recipe = load(tmp_path, "extends: parent.yaml\nseed: 4\n", "train={zero_stage: 1}", "rewards.0.weight=2")
    assert (recipe.seed, recipe.train.steps, recipe.train.zero_stage, recipe.rewards[0].weight) == (4, 3, 1, 2)
    assert (recipe.data.system_prompt, recipe.model_dump()["data"]["train"]) == ("Be brief.", f"{tmp_path}/mine.csv")


@pytest.mark.parametrize("rest", ["", "rollout:\n#  temperature: 0.5\n", "train: {}\n"])
def test_a_child_that_sets_nothing_is_its_parent(tmp_path, rest):
    assert dump_recipe(load(tmp_path, f"extends: quickstart\n{rest}")) == dump_recipe(rlhf.load_recipe("quickstart"))


def test_a_mistake_exits_with_2_and_no_traceback(capsys):
    assert main(["train", "quickstart", "train.stepz=\x1b[2J"]) == 2
    assert main(["check", "quikstart"]) == 2
    errors = capsys.readouterr().err
    assert "Did you mean quickstart?" in errors
    assert "Traceback" not in errors and "\x1b" not in errors


def test_check_prints_the_same_recipe_in_an_ascii_locale(tmp_path):
    recipe = load(tmp_path, CLEAN)
    command = [sys.executable, "-m", "rlhf", "check", tmp_path / "recipe.yaml"]
    assert load(tmp_path, subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})) == recipe


def test_importing_rlhf_and_check_and_algorithms_import_no_torch():
    program = (
        "import sys; from rlhf.cli import main; main(['check', 'quickstart']); main(['algorithms']); "
        "assert not {'torch', 'transformers', 'deepspeed', 'pyarrow'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "token_budget: 12" in output and "| reinforce_plus_plus_baseline |" in output
