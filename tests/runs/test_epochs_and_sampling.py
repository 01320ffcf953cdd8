import re
import shutil
from dataclasses import replace

import pyarrow.parquet
import pytest

import rlhf
from rlhf.runs import resume
from rlhf.runs.checkpoints import read_state
from rlhf.runs.folder import RunFolder
from tests.support.models import weights_of
from tests.support.runs import ROOT, live_settings, logs_without_timings, merge, read_rows, train, train_on_ranks

pytestmark = pytest.mark.integration

INFORMATIVE = {"data": {"sampling": "informative"}}


def by_row(completions, answer, **_):
    """Rows 0 to 2 are solved, and 3 to 5 hopeless."""
    return [
        float(int(row) < 3) if int(row) < 6 else len(text) / 10 for text, row in zip(completions, answer, strict=True)
    ]


@pytest.fixture
def settings(tiny, tmp_path):
    """11 rows, and 4 of them a step."""

    def make(epochs, output="run", **sections):
        own = {"rewards": [{"function": f"{__file__}:by_row"}], "train": {"steps": None, "epochs": epochs}}
        return merge(live_settings(tiny(), tmp_path, output, **own), sections)

    return make


def record_of(run):
    return pyarrow.parquet.read_table(max((run / "checkpoints").iterdir()) / "prompts.parquet").to_pylist()


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({}, 100), ({"steps": None}, 100), ({"epochs": 2}, None), ({"epochs": 2, "steps": 100}, 100), ({"steps": 7}, 7)],
)
def test_the_default_steps_hold_only_without_epochs(keys, steps):
    recipe = rlhf.load_recipe({"model": {"name": "m"}, "data": {"train": "t"}, "train": keys})
    assert recipe.train.steps == rlhf.load_recipe(recipe.model_dump(mode="json")).train.steps == steps
    recipe.train.epochs = 3
    assert recipe.train.steps is None


def test_epochs_set_the_schedule_and_the_last_evaluation_and_replay_ends_with_them(settings, tmp_path):
    recipe = settings(1, optimizer={"schedule": "linear"}, data={"eval": str(tmp_path / "prompts.jsonl")})
    metrics = train(recipe)
    assert [row["lr"] for row in metrics] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3])
    assert [row["data/epoch"] for row in metrics] == [4 / 11, 8 / 11, 12 / 11] and "epoch" not in metrics[0]
    assert [row["step"] for row in read_rows(tmp_path / "run/eval.jsonl")] == [0, 3]
    replay = {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts.jsonl")}
    for steps in (None, 50):
        again = merge(recipe, {"rollout": replay, "output_dir": str(tmp_path / f"{steps}"), "train": {"steps": steps}})
        assert [row["lr"] for row in train(again)] == [row["lr"] for row in metrics]


def test_more_epochs_go_on_bit_for_bit_and_fewer_are_refused(settings, tmp_path):
    sections = INFORMATIVE | {"algorithm": {"dynamic_sampling": True}}
    train(settings(4, "whole", **sections))
    for epochs in (1.5, 4, 4):
        train(settings(epochs, **sections))
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "whole/model"))
    assert logs_without_timings(tmp_path / "run") == logs_without_timings(tmp_path / "whole")
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")
    with pytest.raises(rlhf.InputError, match=r"train.epochs=3, but .* has already trained 4"):
        train(settings(3, **sections))
    with pytest.raises(rlhf.InputError, match="finished run with other settings"):
        train(settings(4, optimizer={"lr": 0.5}, **sections))


def test_a_run_may_end_at_the_very_epoch_that_it_has_trained(settings):
    sections = {"rollout": {"prompts_per_step": 11}}
    train(settings(3, train={"steps": 1}, **sections))
    assert [row["data/epoch"] for row in train(settings(1, **sections))] == [1]


def test_picks_made_ahead_hold_only_under_the_same_rollout_settings(settings, tmp_path, monkeypatch):
    def with_picks(checkpoint):  # only vLLM generates ahead
        state = read_state(checkpoint)
        return replace(state, data=replace(state.data, decided=(5, 6)))

    train(settings(0.1, **INFORMATIVE))
    monkeypatch.setattr(resume, "read_state", with_picks)
    for sections, decided in (
        ({"optimizer": {"lr": 0.5}}, (5, 6)),
        ({"rollout": {"max_new_tokens": 7}}, ()),
        ({"rollout": {"prompts_per_step": 8}}, ()),
    ):
        recipe = rlhf.load_recipe(settings(2, **INFORMATIVE, **sections))
        folder = RunFolder(recipe.output_dir)
        assert resume.state_to_resume(folder, recipe, resume.read_saved_run(folder))[0].data.decided == decided


def test_the_record_of_a_uniform_run_can_be_read_and_used_and_is_checked(settings, tmp_path, capsys, caplog):
    train(settings(2, train={"steps": 3}))
    assert "train.steps=3 may end the run before train.epochs=2, which takes about 6 steps" in caplog.text
    record = record_of(tmp_path / "run")
    assert [(row["row"], row["flat"], row["reward"]) for row in record[:6]] == [(n, 1, n < 3) for n in range(6)]
    assert sum(row["draws"] for row in record) == 12 and [row["flat"] for row in record[6:]] == [0] * 5

    train(settings(2, **INFORMATIVE))
    assert "data.sampling was uniform, and is now informative" in capsys.readouterr().out
    later = [int(row["reference"]) for row in read_rows(tmp_path / "run/rollouts.jsonl") if row["step"] > 3]
    assert sum(row >= 6 for row in later) > 0.8 * len(later)

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/data.md").read_text(), re.DOTALL)[1]
    exec(example.replace("runs/quickstart", str(tmp_path / "run")), {})
    assert capsys.readouterr().out == "solved: [0, 1, 2]\nhopeless: [3, 4, 5]\n"

    path = tmp_path / "run/checkpoints/step-000006/prompts.parquet"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(rlhf.InputError, match=r"prompts\.parquet: its checksum has changed"):
        train(settings(3, **INFORMATIVE))


def test_an_older_run_keeps_its_fixed_keys_and_opens_with_an_empty_record(tmp_path, monkeypatch):
    def go_on(*overrides):
        return rlhf.train(rlhf.load_recipe("run/config.yaml", ["train.steps=3", *overrides]))

    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-2", tmp_path / "copy"))
    for overrides, words in (
        (["train.passes_per_step=2", "algorithm.force_on_policy_ratio=false"], "passes_per_step was 1, and is now 2"),
        (["algorithm.kl_coef=0.1", "algorithm.kl_target=3"], "kl_target was None, and is now 3"),
        (["train.epochs=0.01"], "train.epochs=0.01, but .* has already trained"),
    ):
        with pytest.raises(rlhf.InputError, match=words):
            go_on(*overrides)
    record = record_of(go_on("data.sampling=informative"))
    assert record and {row["step"] for row in record} == {3}


def test_informative_sampling_needs_groups_and_rewards(settings, tiny):
    for sections, words in (
        ({"algorithm": {"name": "ppo"}, "rollout": {"samples_per_prompt": 1}}, "samples_per_prompt=1 is too few"),
        ({"algorithm": {"name": "opd", "teachers": {"a": str(tiny())}}}, "does not learn from them"),
    ):
        with pytest.raises(rlhf.InputError, match=words):
            train(settings(1, **INFORMATIVE, **sections))


@pytest.mark.slow
def test_two_ranks_draw_the_same_prompts_and_end_together(settings, tmp_path):
    sections = INFORMATIVE | {"algorithm": {"dynamic_sampling": True}, "optimizer": {"lr": 0}}
    train(settings(3, "one", **sections))
    replay = {"engine": "replay", "replay_path": str(tmp_path / "one/rollouts.jsonl")}
    train_on_ranks(
        2, [settings(1, **sections), settings(3, **sections), settings(3, "again", rollout=replay)], tmp_path
    )
    one, two, again = (read_rows(tmp_path / name / "rollouts.jsonl") for name in ("one", "run", "again"))
    assert [(row["step"], row["prompt"]) for row in one] == [(row["step"], row["prompt"]) for row in two]
    assert record_of(tmp_path / "one") == record_of(tmp_path / "run") and len(again) == len(one)
