"""`train.keep_best`."""

import json
import shutil

import pytest

import rlhf
from rlhf.cli import main
from rlhf.evaluation.best import Best, describe_best
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import EvaluationRow
from tests.support.models import weights_of
from tests.support.offline import offline_settings
from tests.support.rewards import low_words
from tests.support.runs import live_settings, merge, read_rows

pytestmark = pytest.mark.integration

SCORES = [0.1, 0.2, 0.7, 0.3, 0.7, 0.4, 0.9]  # held out, by step


def scripted(completions, held_out, trainer_state, **_):
    return [SCORES[trainer_state.global_step]] * len(completions) if held_out[0] else low_words(completions)


@pytest.fixture
def train(tiny, tmp_path):
    def run(steps, **keys):
        base = live_settings(tiny(), tmp_path, eval={"every": 1, "samples_per_prompt": 0})
        settings = merge(base, {"train": {"steps": steps, "keep_best": True, "keep_checkpoints": 1} | keys})
        rows = [{"prompt": f"w{5 + index}", "held_out": False} for index in range(4)]
        return rlhf.train(settings, [scripted], data=rows, eval_data=[{"prompt": "w5", "held_out": True}])

    return run


def record(run):
    best = json.loads((run / "best/best.json").read_text())
    assert best.pop("fingerprint") == read_rows(run / "eval.jsonl")[-1]["fingerprint"]
    return best


def kept(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").iterdir())]


def test_the_best_outlives_newer_checkpoints_and_resumes_until_it_is_beaten(train, tmp_path, capsys):
    run = train(5)
    assert record(run) == {"step": 2, "metric": "reward", "value": 0.7}
    assert kept(run) == [2, 5] and "The best step is 2 (held-out reward 0.7)" in capsys.readouterr().out
    assert main(["export", str(run / "checkpoints/step-000002"), str(tmp_path / "out")]) == 0
    assert weights_of(run / "best").equal(weights_of(tmp_path / "out"))
    assert not weights_of(run / "best").equal(weights_of(run / "model"))
    assert kept(train(6)) == [6] and weights_of(run / "best").equal(weights_of(run / "model"))


def test_a_run_that_was_killed_while_it_wrote_the_best_writes_it_again(train):
    run = train(2)
    expected = weights_of(run / "best")
    shutil.copytree((run / "best").rename(run / "best.partial"), run / "best.old.partial")
    assert kept(train(3)) == [2, 3] and weights_of(run / "best").equal(expected)
    assert list(run.glob("*.partial")) == []


def test_switching_it_off_deletes_nothing(train):
    train(2)
    assert kept(train(3, keep_best=False)) == [2, 3]


def test_an_offline_run_keeps_its_lowest_loss_and_is_evaluated_at_its_checkpoints(tiny, tmp_path):
    keys = {"train": {"steps": 6, "keep_best": True, "checkpoint_every": 2}, "optimizer": {"lr": 3.0}}
    settings = offline_settings(tiny(), tmp_path, "sft", **keys)
    run = rlhf.train(settings, eval_data=settings["data"]["train"])
    losses = {row["step"]: row["sets"]["eval"]["loss"] for row in read_rows(run / "eval.jsonl")[1:]}
    step = min(losses, key=losses.get)
    assert list(losses) == [2, 4, 6]
    assert record(run) == {"step": step, "metric": "loss", "value": losses[step]}


def test_it_needs_held_out_rows(tiny, tmp_path):
    with pytest.raises(rlhf.InputError, match=r"data\.eval is missing"):
        rlhf.train(live_settings(tiny(), tmp_path, train={"keep_best": True}))


def test_the_start_is_compared_by_the_metric_that_now_decides(tmp_path):
    folder = RunFolder(str(tmp_path))
    folder.best.mkdir()
    Best(2, "accuracy", 0.5).write(folder.best)

    def rows(start, then):
        return [
            EvaluationRow(step=step, metric="reward", sets={"eval": {"greedy": {"reward": reward}}})
            for step, reward in ((0, start), (2, then))
        ]

    assert "no better" in describe_best(folder, rows(-0.1, -0.2))
    assert "no better" not in describe_best(folder, rows(0.6, 0.7))
