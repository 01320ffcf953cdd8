"""Nothing of the user's is deleted by a training run."""

import shutil
import sys

import pytest

import rlhf
from tests.support.commands import run_command
from tests.support.models import load, weights_of
from tests.support.runs import (
    command,
    finish,
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    start,
    train,
    write_recipe,
    write_rows,
)

pytestmark = pytest.mark.integration

OWN = ("README.md", "model-q4.gguf", "awq/model.safetensors", "adapter/notes.txt", ".git/HEAD")
# Dies at the renaming that the first argument counts to, of those that concern the exported model.
KILLED = """
import os, sys
import rlhf
renames = []
def die(event, arguments):
    if event == "os.rename" and ".replaced" in f"{arguments[0]}{arguments[1]}":
        renames.append(arguments)
        if len(renames) == int(sys.argv[1]):
            os._exit(9)
sys.addaudithook(die)
rlhf.train(sys.argv[2])
"""


def plant(folder, names=OWN):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def are_kept(folder, names=OWN):
    return all((folder / name).read_text() == f"my {name}" for name in names)


def steps_in(log):
    return [row["step"] for row in read_rows(log)]


def saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").iterdir())


@pytest.fixture
def settings(tiny, tmp_path):
    return lambda **sections: live_settings(tiny(), tmp_path, **merge({"train": {"steps": 1}}, sections))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_own_files_in_the_model_survive_a_repeat_and_more_steps(settings, tmp_path, lora):
    model = rlhf.train(settings(model={"lora": lora})) / "model"
    before = weights_of(model)
    plant(model)
    plant(model.parent, ["model-v2.partial/notes.txt"])
    for steps in (1, 2):
        train(settings(model={"lora": lora}, train={"steps": steps}))
        assert are_kept(model) and are_kept(model.parent, ["model-v2.partial/notes.txt"])
        assert weights_of(model).equal(before) == (steps == 1)
    assert not (tmp_path / "run/earlier").exists()


def test_another_process_exports_the_same_files(settings, tmp_path):
    lora = settings(model={"lora": {"rank": 2}})
    train(lora)
    again = command("train", write_recipe(tmp_path / "recipe.yaml", lora))
    assert finish(start(again, env={"PYTHONHASHSEED": "random"}))[0] == 0 and not (tmp_path / "run/earlier").exists()


def test_an_edited_file_of_the_model_is_set_aside(settings, tmp_path):
    model = rlhf.train(settings()) / "model"
    original = (model / "generation_config.json").read_text()
    plant(model, ["generation_config.json"])
    train(settings())
    assert (model / "generation_config.json").read_text() == original
    assert are_kept(tmp_path / "run/earlier/1/model", ["generation_config.json"])


def test_own_weights_in_the_model_are_set_aside(settings, tmp_path):
    names = ["model.safetensors", "adapter_model.safetensors", "model-00001-of-00002.safetensors"]
    plant(rlhf.train(settings()) / "model", names)
    train(settings(train={"steps": 2}))
    assert are_kept(tmp_path / "run/earlier/1/model", names) and len(weights_of(tmp_path / "run/model"))


def test_an_edited_recipe_in_the_run_folder_is_kept(settings):
    recipe = rlhf.train(settings()) / "config.yaml"
    recipe.write_text(text := "# Why I chose these\n" + recipe.read_text())
    assert run_command("train", recipe, "train.steps=2")[0] == 0
    assert (recipe.parent / "earlier/1/config.yaml").read_text() == text


def test_own_files_with_a_run_s_names_survive_in_a_folder_that_a_refused_start_left(settings, tmp_path):
    with pytest.raises(rlhf.InputError):
        train(settings(rewards=[{"function": "missing.py:score"}]))
    plant(tmp_path / "run", names := ["eval.jsonl", "config.yaml"])
    train(settings())
    assert are_kept(tmp_path / "run/earlier/1", names)


def test_a_checkpoint_that_the_user_copied_or_linked_stays(settings, tmp_path):
    first = rlhf.train(settings()) / "checkpoints/step-000001"
    copy = shutil.copytree(first, first.with_name("step-1"))
    first.symlink_to(first.rename(tmp_path / "archived"))
    train(settings(train={"steps": 3, "checkpoint_every": 1}))
    assert (copy / "state.json").exists() and (tmp_path / "archived/state.json").exists() and not first.exists()


def test_own_files_survive_a_new_best_and_the_deletion_of_their_checkpoint(settings, tmp_path):
    def rising(completions, trainer_state, **_):
        return [float(len(steps))] * len(completions)

    def after_each(event):
        if event.kind == "step":
            steps.append(event.step)
        elif event.step == 1:
            plant(event.folder / "best")
            plant(event.folder / "checkpoints/step-000001", ["hf/config.json", "policy/notes.txt"])

    steps, data = [], {"eval": str(tmp_path / "prompts.jsonl")}
    keys = {"steps": 3, "keep_best": True, "checkpoint_every": 1}
    run = rlhf.train(settings(data=data, train=keys, eval={"metric": "reward"}), [rising], callbacks=[after_each])
    assert read_rows(run / "best/best.json")[0]["step"] == 3 and are_kept(run / "best")
    assert saved(run) == [2, 3] and are_kept(run / "earlier/1", ["hf/config.json", "policy/notes.txt"])


def test_own_files_survive_a_kill_while_the_model_is_replaced(settings, tmp_path):
    model = rlhf.train(settings()) / "model"
    plant(model)
    recipe = write_recipe(tmp_path / "recipe.yaml", settings())
    assert finish(start([sys.executable, "-c", KILLED, "3", recipe]))[0] == 9
    assert not (model / "model-q4.gguf").exists()
    assert run_command("train", recipe)[0] == 0 and are_kept(model)


def test_old_logs_survive_a_new_start(settings, tmp_path):
    run = rlhf.train(settings(train={"steps": 2, "keep_best": True}, data={"eval": str(tmp_path / "prompts.jsonl")}))
    names = ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl", "eval_samples.jsonl", "config.yaml", "best/best.json")
    old = {name: (run / name).read_bytes() for name in names}
    for name in ("checkpoints", "model"):
        shutil.move(run / name, tmp_path)
    status, output = run_command("train", write_recipe(tmp_path / "recipe.yaml", settings()))
    assert status == 0 and str(run / "earlier/1") in output
    assert {name: (run / "earlier/1" / name).read_bytes() for name in names} == old
    assert steps_in(run / "metrics.jsonl") == [1] and not (run / "best").exists()


def test_the_rows_of_a_checkpoint_that_was_moved_away_survive(settings, tmp_path):
    run = rlhf.train(settings(train={"steps": 4, "checkpoint_every": 2}))
    old = read_rows(run / "metrics.jsonl")
    shutil.move(run / "checkpoints/step-000004", tmp_path)
    assert [row["step"] for row in train(settings(train={"steps": 3}))] == [1, 2, 3]
    assert read_rows(run / "earlier/1/metrics.jsonl") == old[2:]


def with_nans_from(step, tiny, tmp_path, **keys):
    """Sampler logprobs that are not numbers make a gradient that is not finite."""
    rows = make_rollouts(load(tiny()), steps=10)
    rows = [
        row | {"sampler_logprobs": [None] * len(row["response_tokens"])} if row["step"] >= step else row for row in rows
    ]
    return replay_settings(
        tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", train={"steps": 10} | keys
    )


def test_the_good_steps_are_saved_when_gradients_stop_being_finite(tiny, tmp_path):
    settings = with_nans_from(4, tiny, tmp_path)
    with pytest.raises(rlhf.RunError, match="not finite in 5 updates"):
        train(settings)
    assert run_command("export", tmp_path / "run", tmp_path / "rescued")[0] == 0
    train(merge(settings, {"output_dir": str(tmp_path / "good"), "train": {"steps": 3}}))
    assert weights_of(tmp_path / "rescued").equal(weights_of(tmp_path / "good/model"))


@pytest.mark.parametrize("keep", [1, 2])
def test_the_last_healthy_checkpoint_is_not_pushed_out(tiny, tmp_path, keep):
    """The weights of step 3 never gave a finite gradient, so they may be the ones that diverged."""
    with pytest.raises(rlhf.RunError, match=r"checkpoints after \S+step-000002"):
        train(with_nans_from(4, tiny, tmp_path, checkpoint_every=1, keep_checkpoints=keep))
    assert saved(tmp_path / "run") == [2, *range(9 - keep, 9)]


def test_a_healthy_run_ends_with_as_many_checkpoints_as_it_was_told(settings):
    assert saved(rlhf.train(settings(train={"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 1}))) == [3]


@pytest.mark.slow
def test_the_good_steps_are_saved_on_two_ranks(tiny, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", with_nans_from(2, tiny, tmp_path))
    status, output = finish(start(command("train", recipe, "--gpus", "2")))
    assert (status, output.count("not finite in 5 updates"), saved(tmp_path / "run")) == (1, 1, [6])
