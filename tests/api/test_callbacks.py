import json

import numpy as np
import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

import rlhf
from tests.support.models import weights_of
from tests.support.runs import finish, launcher, live_settings, merge, read_rows, start, write_recipe


@pytest.fixture
def settings(tiny, tmp_path):
    held_out = {"data": {"eval": str(tmp_path / "prompts.jsonl")}, "eval": {"every": 2, "samples_per_prompt": 1}}
    return live_settings(tiny(), tmp_path, **held_out)


@pytest.mark.integration
def test_a_callback_hears_what_is_logged_stops_the_run_and_the_run_can_go_on(settings, tmp_path):
    events = []
    run = rlhf.train(settings, callbacks=[events.append, lambda event: 7, lambda event: np.int64(event.step) >= 3])
    heard = [(event.kind[0], event.step) for event in events]
    assert heard == [("e", 0), ("s", 1), ("s", 2), ("e", 2), ("s", 3), ("e", 3)]
    assert [{"step": e.step} | e.metrics for e in events if e.kind == "step"] == read_rows(run / "metrics.jsonl")
    reward = read_rows(run / "eval.jsonl")[-1]["sets"]["eval"]["sampled"]["reward"]
    assert events[-1].metrics["eval/eval/sampled/reward"] == events[-1].headline == reward
    assert (run / "model/model.safetensors").exists()
    whole = rlhf.train(settings | {"output_dir": str(tmp_path / "whole")})
    assert weights_of(rlhf.train(settings) / "model").equal(weights_of(whole / "model"))


def test_a_stop_before_the_first_step_leaves_a_folder_that_can_be_trained(settings):
    run = rlhf.train(settings, callbacks=lambda event: True)
    assert not (run / "model").exists()
    assert len(read_rows(rlhf.train(merge(settings, {"train": {"steps": 1}})) / "metrics.jsonl")) == 1


def test_a_callbacks_error_is_its_own_and_the_steps_are_saved(settings, tmp_path):
    with pytest.raises(ZeroDivisionError):
        rlhf.train(settings, callbacks=[lambda event: 1 / (event.step - 1)])
    assert (tmp_path / "run/checkpoints/step-000001").exists()


def test_transformers_callbacks_work(settings, caplog):
    calls = []

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            calls.append(("begin", state.max_steps))

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 1

        def on_log(self, args, state, control, logs=None, **kwargs):
            calls.extend(("loss", state.global_step) for key in logs if key == "loss")

        def on_optimizer_step(self, args, state, control, **kwargs):
            calls.append("never")

        def on_train_end(self, args, state, control, **kwargs):
            calls.append(("end", state.global_step))

    still = merge(settings, {"optimizer": {"lr": 0}, "train": {"steps": 9}, "eval": {"samples_per_prompt": 0}})
    run = rlhf.train(still, callbacks=[Watch, EarlyStoppingCallback(2)])
    assert calls == [("begin", 9), *(("loss", step) for step in (1, 2, 3, 4)), ("end", 4)]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000001", "step-000004"]
    assert "Watch.on_optimizer_step is never called" in caplog.text


def test_evaluate_tells_its_callbacks(settings):
    events = []
    results = rlhf.evaluate(settings, callbacks=[events.append])
    assert [(event.kind, event.headline) for event in events] == [("evaluation", results["eval"]["sampled"]["reward"])]


async def awaited(event):
    pass


@pytest.mark.parametrize("callback", ["stop", lambda step, metrics: None, awaited])
def test_what_cannot_be_called_so_is_refused_at_once(settings, tmp_path, callback):
    with pytest.raises(rlhf.InputError, match="callbacks: "):
        rlhf.train(settings, callbacks=[callback])
    assert not (tmp_path / "run").exists()


@pytest.mark.integration
def test_on_two_ranks_a_callback_stops_both_and_a_checkpoint_is_trained_on(settings, tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, rlhf\n"
        "recipe = rlhf.load_recipe(sys.argv[-1], ['train.keep_best=true', 'model.lora={rank: 2}'])\n"
        "rows = [{'prompt': f'w{5 + index}'} for index in range(6)]\n"
        "run = rlhf.train(recipe, data=rows, callbacks=[lambda e: e.kind == 'evaluation' and e.step == 2])\n"
        "recipe.model.name, recipe.output_dir = str(run / 'checkpoints/step-000002'), 'next'\n"
        "recipe.optimizer.lr, recipe.train.steps = 0, 1\n"
        "rlhf.evaluate(recipe)\n"
        "rlhf.train(recipe, data=rows)\n"
    )
    status, output = finish(start(launcher(2, "program", write_recipe(tmp_path / "r.yaml", settings)), cwd=tmp_path))
    assert status == 0, output
    assert len(read_rows(tmp_path / "run/metrics.jsonl")) == 2
    assert weights_of(tmp_path / "next/model").equal(weights_of(tmp_path / "run/best"))


NESTED_JOBS = """
import json, os, pathlib, sys, rlhf

def recipe(*overrides):
    return rlhf.load_recipe(sys.argv[-1], ["train.steps=2", *overrides])

def nested(event):
    if (event.kind, event.step) == ("step", 1):
        rows, quarter = [{"prompt": "w5"}, {"prompt": "w6"}], lambda completions: [0.25] * len(completions)
        seen["inner"] = rlhf.evaluate(recipe("output_dir=scored"), quarter, data=rows)["eval"]["greedy"]["reward"]
        rlhf.train(recipe("output_dir=inner", "train.sequence_parallel=2"))

seen = {}
try:
    rlhf.train(recipe("output_dir=failed"), callbacks=lambda event: 1 / (event.step - 1))
except ZeroDivisionError:
    seen["caught"] = True
seen["run"] = rlhf.train(recipe(), callbacks=nested).name
rlhf.train(recipe("output_dir=plain"))
pathlib.Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""


@pytest.mark.slow
@pytest.mark.integration
def test_on_two_ranks_every_rank_gets_the_outcome_and_a_callback_may_run_jobs(settings, tmp_path):
    (tmp_path / "program.py").write_text(NESTED_JOBS)
    status, output = finish(start(launcher(2, "program", write_recipe(tmp_path / "r.yaml", settings)), cwd=tmp_path))
    assert status == 0, output
    first, second = (json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert second == {"caught": True, "run": "run"} and first == second | {"inner": 0.25}
    assert len(read_rows(tmp_path / "inner/metrics.jsonl")) == 2
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "plain/model"))
