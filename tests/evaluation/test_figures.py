"""Intervals, the headline and what is shown, without a model."""

import html
import itertools
import json
import math
import re
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rlhf.evaluation.figures import choose_metric, headlines, mean_interval, pass_at_k, wilson_interval
from rlhf.evaluation.output import encode_group
from rlhf.reporting.health import RewardHackMonitor
from rlhf.reporting.trackers import as_markdown, evaluation_excerpts
from rlhf.runs.logs import EvaluationRow, ResponseRow
from tests.support.samples import sample
from tests.support.tallies import summarize


def sets(*rewards):
    return {"eval": {"greedy": summarize([sample(reward, group=at) for at, reward in enumerate(rewards)])}}


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 7, 8, 12, 30, 500])
def test_an_interval_holds_95_percent_of_students_density(count):
    values, freedom = [math.sin(at) for at in range(count)], count - 1
    low, high = mean_interval(values)
    t = np.linspace(*((end - fmean(values)) / (stdev(values) / math.sqrt(count)) for end in (low, high)), 20001)
    scale = math.exp(math.lgamma(count / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    assert (scale * (1 + t**2 / freedom) ** (-count / 2)).sum() * (t[1] - t[0]) == pytest.approx(0.95, abs=5e-5)


def test_a_rewards_interval_counts_prompts_and_one_prompt_has_none():
    rewards = {"a": (0.0, 2.0), "b": (6.0, None)}
    samples = [sample(one, group=group, rewards={"judge": one}) for group, two in rewards.items() for one in two]
    figures = summarize(samples)
    assert figures["reward"] == figures["reward/judge"] == 2
    assert figures["intervals"] == dict.fromkeys(["reward", "reward/judge"], pytest.approx((-10.7062, 14.7062)))
    assert "intervals" not in summarize(samples[:2])


@pytest.mark.parametrize(
    ("evaluations", "metric"),
    [
        ([(0, 0), (0, 1), (1, 1)], "accuracy"),
        ([(-1, 1), (1, None)], "accuracy"),
        ([(None,)], "accuracy"),
        ([(0.2, 0.2)], "reward"),
        ([(0.5, 1.5)], "reward"),
        ([(0, 0.5, 1)], "reward"),
        ([(-1, -1), (0, 0)], "reward"),
        ([(0, 1), (0.2, 1.2)], "reward"),
        ([(0.2, 1.2), (0, 1)], "reward"),
    ],
)
def test_accuracy_is_the_headline_while_rewards_are_right_or_wrong(evaluations, metric):
    results = [sets(*rewards) for rewards in evaluations]
    assert choose_metric(None, results) == metric
    assert choose_metric("reward/own", results) == "reward/own"


def test_rows_of_older_releases_count_in_the_choice():
    for reward, metric in ((0.5, "accuracy"), (0.7, "reward")):
        assert choose_metric(None, [{"eval": {"greedy": {"accuracy": 0.5, "reward": reward}}}, sets(1)]) == metric


def test_a_set_that_a_reward_never_scores_does_not_blank_the_headline():
    figures = {0: (0.2, 0.4), 1: (0.9, None), 2: (0.4, 0.6)}
    rows = [
        {"step": step, "metric": "reward/math", "sets": {"code": {"greedy": {}}} | {
            name: {"greedy": {"reward/math": value} if value else {}} for name, value in zip("ab", two, strict=True)
        }}
        for step, two in figures.items()
    ]  # fmt: skip
    assert headlines([EvaluationRow(**row) for row in rows]) == pytest.approx({0: 0.3, 2: 0.5})


@pytest.mark.parametrize(("last", "warns"), [(1.0, True), (2.95, False)])
def test_the_warning_of_a_gamed_reward_follows_the_headline(last, warns):
    results = {at: sets(mean - 0.1, mean, mean + 0.1) for at, mean in ((0, 2.0), (10, 3.0), (20, last))}
    warnings = RewardHackMonitor().after_evaluation(results, {at: at / 20 for at in range(1, 21)}, "reward")
    assert ["held-out reward (eval) fell from 3.000 to 1.000" in warning for warning in warnings] == [True] * warns


MARKUP = ["`", "```", "~~~", "\n", "\r", " ", "<b>", "</pre>", "<!--", "![x](y)", "&amp;", "# ", "*a*", "|", "\udc80"]


@given(st.lists(st.sampled_from(MARKUP)).map("".join))
@example("\n```\n<b>bold</b>")
def test_any_text_is_logged_whole_and_tensorboard_shows_it_as_text(text):
    from tensorboard.plugin_util import markdown_to_safe_html

    one = sample(response=text)
    [line] = encode_group(0, "eval", 0, True, one.prompt, [one])
    [excerpt] = evaluation_excerpts([ResponseRow(**json.loads(line))])["responses/eval/eval"]
    assert line.isascii() and excerpt.response == text.replace("\r", "\\r").replace("\udc80", "\\udc80")
    page = markdown_to_safe_html(as_markdown(excerpt))
    assert re.findall(r"<(\w+)", page) == ["p", "strong", "pre", "code"] * 2
    assert html.unescape(re.findall("<code>(.*?)</code>", page, re.DOTALL)[1]).split() == excerpt.response.split()


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(verdicts, data):
    k = data.draw(st.integers(1, len(verdicts)))
    assert pass_at_k(len(verdicts), sum(verdicts), k) == pytest.approx(
        fmean(map(any, itertools.combinations(verdicts, k)))
    )


def test_wilsons_interval():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
