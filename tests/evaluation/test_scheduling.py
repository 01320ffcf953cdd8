"""What an evaluation starts, sends and reads, counted in real runs of a tiny model."""

from collections import Counter

import pytest

import rlhf
from rlhf.episodes.rollouts import Rollouts
from rlhf.runs import logs
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.weights import PolicyWeights
from tests.support.runs import live_settings, read_rows, train, write_rows

pytestmark = pytest.mark.integration

LOGS = (logs.METRICS, logs.EVALUATIONS)


@pytest.fixture
def settings(tiny, tmp_path):
    """Three held-out sets of three prompts, in both modes."""
    sets = {
        name: write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"w{word} w{30 + row}"} for row in range(3)])
        for word, name in enumerate("abc", 20)
    }
    held_out = {"data": {"eval": sets}, "eval": {"samples_per_prompt": 2, "every": 1}}
    return live_settings(tiny(), tmp_path, train={"steps": 3}, **held_out)


def record_calls(monkeypatch, events, owner, method):
    def recording(*arguments, **keywords):
        events.append((method, *arguments[1:]))
        return original(*arguments, **keywords)

    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, recording)


def test_sets_and_modes_start_together_up_to_a_bound_and_give_the_same_results(settings, tmp_path, monkeypatch):
    def counting(self, tasks, on_finished):
        def wait():
            in_flight.append(in_flight[-1] - groups)
            return wait_for_samples()

        groups, wait_for_samples = len({task.group for task in tasks}), start(self, tasks, on_finished)
        in_flight.append(in_flight[-1] + groups)
        return wait

    start, outcomes = Rollouts.start, []
    monkeypatch.setattr(Rollouts, "start", counting)
    for bound, most in ((512, 18), (8, 6), (3, 3)):  # the last is one set and mode at a time
        in_flight = [0]
        monkeypatch.setattr("rlhf.evaluation.evaluator.MAX_GROUPS_IN_FLIGHT", bound)
        figures = rlhf.evaluate(rlhf.load_recipe(settings))
        outcomes.append((figures, read_rows(tmp_path / "run/eval_samples.jsonl")))
        assert max(in_flight) == most
    assert outcomes[0] == outcomes[1] == outcomes[2] and len(outcomes[0][1]) == 27


@pytest.mark.parametrize("keep_best", [False, True])
def test_weights_are_loaded_once_a_step_and_the_engine_is_released_before_an_export(settings, monkeypatch, keep_best):
    events = []
    for owner, method in ((LocalEngine, "load"), (LocalEngine, "release"), (PolicyWeights, "export")):
        record_calls(monkeypatch, events, owner, method)
    settings["train"]["keep_best"] = keep_best
    train(settings)
    names = [event[0] for event in events]
    exports = [index for index, name in enumerate(names) if name == "export"]
    assert exports and all(names[index - 1] == "release" for index in exports)
    versions = [event[1] for event in events if event[0] == "load"]
    if keep_best:  # step 1 is the best so far, and its export takes the engine's memory
        assert versions[:3] == [0, 1, 1]
    else:
        assert versions == [0, 1, 2, 3]


def test_a_callback_runs_without_the_engines_memory(settings, monkeypatch):
    """It may start a job of its own. Compare NeMo-RL #1159, where a skipped sync left both sides on the GPU."""
    events = []
    for method in ("load", "release"):
        record_calls(monkeypatch, events, LocalEngine, method)
    rlhf.train(settings, callbacks=lambda event: events.append(("callback", event.kind)))
    names = [event[0] for event in events]
    assert [names[index - 1] for index, name in enumerate(names) if name == "callback"] == ["release"] * 7


def test_evaluations_parse_each_logged_row_once(settings, monkeypatch):
    def counting(path, *arguments):
        for line in read(path, *arguments):
            parsed[path.name, line.step] += 1
            yield line

    read, parsed = logs.read_rows, Counter()
    monkeypatch.setattr(logs, "read_rows", counting)
    train(settings)
    assert parsed == Counter([(logs.EVALUATIONS, 0), *((log, step) for log in LOGS for step in (1, 2, 3))])
