import itertools
import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.evaluation.figures import pass_at_k
from rlhf.evaluation.intervals import wilson_interval
from rlhf.reporting.console import Console
from rlhf.reporting.health import Health
from rlhf.reporting.metrics import sample_metrics
from rlhf.trainer.settings import schedule_factor
from rlhf.types import Prompt
from tests.support.samples import recipe, sample


def test_lengths_of_correct_and_incorrect_responses():
    samples = [sample(*pair) for pair in ((2, 3), (1, 5), (-3, 2), (0, 4), (None, 16))]
    samples[0].mask_sample = True
    metrics = sample_metrics(1, samples, has_rewards=True)
    assert (metrics["response_len/Correct/mean"], metrics["response_len/Incorrect/mean"]) == (4.0, 3.0)
    assert (metrics["reward/mean"], metrics["response_len/mean"], metrics["tokens/response"]) == (0, 6, 30)


def test_a_mean_over_nothing_is_left_out():
    metrics = sample_metrics(1, [sample(0.0, group=1), sample(None, group=2)], has_rewards=True)
    assert not {"response_len/Correct/mean", "flat_group_fraction"} & metrics.keys()
    assert "reward/mean" not in sample_metrics(1, [sample(0.0)], has_rewards=False)


@pytest.mark.parametrize(
    ("name", "healthy", "sick", "words"),
    [
        ("flat_group_fraction", 0.5, 1.0, "groups are flat"),
        ("truncated_fraction", 0.5, 0.97, "rollout.max_new_tokens"),
        ("entropy", 2.0, 0.03, "collapsed"),
        ("token_mult_prob_error", 1.02, 1.5, "disagree"),
    ],
)
def test_a_lasting_problem_is_warned_of_once(name, healthy, sick, words):
    health = Health(recipe())
    warnings = [health.warnings({name: value}) for value in (healthy, healthy, *[sick] * 6)]
    assert not any(warnings[:2])
    assert [words in warning for step in warnings for warning in step] == [True]


def test_a_models_text_does_not_act_on_the_terminal(capsys):
    shown = sample(1.0, response="[bold]\x1b[2J\x07:smile:")
    shown.prompt = Prompt(content="[/red]", tokens=[1])
    console = Console(is_lead=True)
    with console.progress(0, 1):
        console.sometimes_show(1, 1, [shown])
    output = capsys.readouterr().out
    assert r"[bold]\x1b[2J\x07:smile:" in output and "[/red]" in output and "\x1b" not in output


def test_the_console_says_that_a_response_was_cut_off(capsys):
    group = [sample(1.0, response="22"), sample(0.0, response="22", finish_reason="length")]
    group[0].prompt = Prompt(content="15 + 7?", tokens=[1])
    Console(is_lead=True).sometimes_show(1, 1, group)
    assert capsys.readouterr().out.splitlines()[-2:] == ["    reward 1: 22", "    reward 0, cut off: 22"]


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(verdicts, data):
    k = data.draw(st.integers(1, len(verdicts)))
    assert pass_at_k(len(verdicts), sum(verdicts), k) == pytest.approx(
        fmean(map(any, itertools.combinations(verdicts, k)))
    )


def test_wilsons_interval():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


@pytest.mark.parametrize(
    ("schedule", "later"),
    [
        ("constant", [1, 1, 1]),
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
    ],
)
def test_schedules(schedule, later):
    settings = recipe(optimizer={"schedule": schedule, "warmup_steps": 1}, train={"steps": 3, "updates_per_step": 2})
    assert [schedule_factor(settings, done, 6 - done) for done in range(6)] == pytest.approx([0.5, 1, 1, *later])
