"""A plug-in's mistakes get one line, and lose no finished step."""

import logging

import pytest

import rlhf
from rlhf.config.stored import dump_recipe
from tests.support.models import update_error
from tests.support.runs import ROOT, live_settings, logs_without_timings, merge, read_rows, train
from tests.support.samples import algorithm

PLUGINS = str(ROOT / "tests/support/plugins.py")


@pytest.fixture
def trapped(tiny, tmp_path):
    """`trapped(mistake, call)` gives the settings of a run whose objective makes that mistake from that call on."""

    def settings(mistake, call, output="run", **sections):
        keys = {"name": "failing", "plugin": PLUGINS, "options": {"trap": str(tmp_path / "trap")}}
        calls = rlhf.load_recipe({"model": {"name": "m"}, "algorithm": keys}).algorithm.spec.objective.__globals__
        (tmp_path / "trap").write_text(f"{mistake} {next(calls['calls']) + call}")
        own = {"algorithm": keys, "data": {"sampling": "informative"}}
        return merge(live_settings(tiny(), tmp_path, output, **own), sections)

    return settings


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("mean", r"its objective returned shape \(\) as losses of \d+ tokens; return one number for each token"),
        ("column", r"returned shape \(\d+, 1\) as losses"),
        ("alone", r"should return \(losses, clipped\) or \(losses, clipped, metrics\)"),
        ("metric", "as the metric 'odd' of"),
        ("detached", "returned losses with no gradient"),
        ("in_place", "changed tokens.ratio in place"),
        ("option", "reads algorithm.options.missing, which is not set. The recipe has trap."),
        ("reference", r"raised TypeError at .*plugins.py:\d+: .* `reference` is None without algorithm.kl_coef"),
    ],
)
def test_a_mistake_gets_one_line(trapped, mistake, message):
    with pytest.raises(rlhf.InputError, match=f"^algorithm.name=failing: .*{message}") as caught:
        train(trapped(mistake, 1))
    assert "\n" not in str(caught.value)


@pytest.mark.integration
@pytest.mark.parametrize("stage", [0, 3])
def test_the_finished_steps_are_saved_and_the_mended_run_ends_as_if_it_had_never_failed(trapped, tiny, tmp_path, stage):
    keys = {"train": {"zero_stage": stage, "steps": 6}}
    with pytest.raises(rlhf.InputError):
        train(trapped("mean", 4, **keys))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000003"]
    for output in ("run", "whole"):
        train(trapped("mean", 100, output, **keys))
    assert update_error(tiny(), tmp_path / "whole/model", tmp_path / "run/model") == 0
    assert logs_without_timings(tmp_path / "run") == logs_without_timings(tmp_path / "whole")
    records = [next(tmp_path.glob(f"{output}/checkpoints/*6/*.parquet")).read_bytes() for output in ("run", "whole")]
    assert records[0] == records[1]


@pytest.mark.integration
def test_a_step_that_fails_after_its_first_update_is_saved_without_the_others(trapped, tmp_path):
    keys = {"train": {"updates_per_step": 2, "zero_stage": 3}}
    with pytest.raises(rlhf.InputError, match="its objective returned"):
        train(trapped("mean", 4, **keys))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert [row["skipped_updates"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0, 1]
    assert [row["skipped_updates"] for row in train(trapped("mean", 100, **keys))] == [0, 1, 0, 0]


def test_an_option_that_nothing_reads_is_named_once(trapped, caplog):
    with caplog.at_level(logging.WARNING):
        train(trapped("mean", 100, algorithm={"options": {"shar": 1}}, train={"steps": 2}))
    assert [line for line in caplog.messages if "algorithm.options" in line] == [
        "algorithm.name=failing has not read algorithm.options.shar. Is it misspelt?"
    ]


def test_listed_options_have_defaults_and_refuse_others():
    keys = {"plugin": PLUGINS, "teachers": {"a": "m"}}
    assert algorithm("everything", **keys).options == {"entropy": 0.1}
    recipe = rlhf.load_recipe({"model": {"name": "m"}, "algorithm": {"name": "everything", **keys}},
                              ["algorithm.options.entropy=1e-3"])  # fmt: skip
    assert recipe.algorithm.options == {"entropy": 0.001}
    with pytest.raises(rlhf.InputError, match=r"options.entrpy is not an option of .*everything. Choose from entropy."):
        algorithm("everything", options={"entrpy": 1}, **keys)
    with pytest.raises(rlhf.InputError, match=r"has no effect with algorithm.name=grpo"):
        algorithm(options={"entropy": 1})


@pytest.mark.parametrize("default", [float("inf"), abs, {1: 0.5}, [{0.5}]])
def test_a_default_that_a_recipe_cannot_hold_is_refused(default):
    with pytest.raises(ValueError, match="cannot hold the option cap="):
        rlhf.AlgorithmSpec(name="mine", options={"band": (0.1, None), "cap": default})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "rloo"}, "compares the rewards of whole samples"),
        ({"name": "ppo", "norm_mean": "group"}, "Set algorithm.norm_mean=none"),
        ({"name": "opd", "teachers": {"a": "m"}}, "has no effect"),
    ],
)
def test_process_credit_is_refused_where_it_has_no_formula(keys, message):
    with pytest.raises(rlhf.InputError, match=message):
        algorithm(credit="process", **keys)


def test_a_stored_recipe_gives_each_option_back_as_it_was(tmp_path):
    options = {"text": "1e-3", "number": 1e-3, "count": 3, "digits": "007", "word": "true", "list": ["2E5", 1e20]}
    keys = {"name": "failing", "plugin": PLUGINS, "options": options}
    (tmp_path / "config.yaml").write_text(dump_recipe(rlhf.load_recipe({"model": {"name": "m"}, "algorithm": keys})))
    assert rlhf.load_recipe(tmp_path / "config.yaml").algorithm.options == options
