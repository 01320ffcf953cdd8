import asyncio
import math
import os
import sys

import psutil
import pytest
import torch

import rlhf
from rlhf.rewards import Scorer
from tests.rewards.test_functions import scoring
from tests.support.runs import live_settings, read_rows
from tests.support.scoring import recipe, rewards, sample

OWN = "tests.rewards.unruly:"


@pytest.mark.parametrize("entry", [{}, {"process": True}])
def test_signals_work_in_plain_and_async_functions(entry):
    with Scorer(recipe({"function": OWN + "alarmed"}, {"function": OWN + "alarmed_async", **entry})) as scorer:
        assert rewards(scorer, [1, 2]) == [2, 2]


def test_an_async_function_works_under_a_notebooks_loop():
    async def three(completions):
        return [3] * len(completions)

    async def cell():
        with scoring(three) as scorer:
            return rewards(scorer, [1])

    assert asyncio.run(cell()) == [3]


async def exits_later(completions):
    sys.exit(0)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda completions: [1e200], "Keep rewards within"),
        (lambda completions: [10**400], "an integer of 1329 bits"),
        (lambda completions: [torch.ones(2)], "should give a number"),
        (lambda completions: torch.ones(1, 2), "should give a number"),
        (lambda completions: sys.exit(0), r"called sys.exit\(0\)"),
        (exits_later, "exited with 0"),
    ],
)
def test_what_is_no_usable_reward_is_a_clear_error(function, words):
    with scoring(function) as scorer, pytest.raises(rlhf.RunError, match=words):
        rewards(scorer, [1])


def test_a_run_in_which_every_reward_is_nan_fails_also_when_resumed(tiny, tmp_path):
    settings = rlhf.load_recipe(live_settings(tiny(), tmp_path, train={"steps": 2}))
    for _ in range(2):
        with pytest.raises(rlhf.RunError, match=r"No sample of 2 steps .* returned nan"):
            rlhf.train(settings, [lambda completions: [math.nan] * len(completions)])
    run = rlhf.train(settings, [lambda completions: list(map(len, completions))])
    assert [row["num_unscored"] for row in read_rows(run / "metrics.jsonl")] == [16, 0]


def test_a_process_that_hangs_or_dies_costs_only_the_sample_that_caused_it():
    with Scorer(recipe({"function": OWN + "moody", "process": True, "timeout": 1})) as scorer:
        samples = [sample(text) for text in ("die", 1, "hang")]
        assert scorer.finish(samples, 1)["reward/moody/errors"] == 2
        assert [each.reward for each in samples] == [None, 1, None]
        assert "died" in samples[0].details["moody"] and "within 1 s" in samples[2].details["moody"]
        with pytest.raises(rlhf.RunError, match="could not convert"):
            rewards(scorer, ["x"])


@pytest.mark.integration
def test_a_batch_function_in_a_process_logs_blames_one_response_and_ends_with_the_run():
    with Scorer(recipe({"function": OWN + "batched", "process": True})) as scorer:
        samples = [sample(text) for text in (1, 2, "die", 4)]
        assert scorer.finish(samples[:2], 1)["reward/batched/size"] == 2
        samples[2].group = samples[3].group = 1
        scorer.finish(samples[::-1], 2)
    assert [each.reward for each in samples] == [1, 2, None, 4]
    assert [each.failure for each in samples] == [None, None, "response", None]
    assert (pid := int(samples[0].details["batched/pid"])) != os.getpid() and not psutil.pid_exists(pid)


@pytest.mark.integration
def test_a_process_that_fails_on_everything_is_not_tried_on_every_response(tmp_path):
    log, samples = tmp_path / "calls", [sample(number) for number in range(4)]
    samples[2].group = samples[3].group = 1
    with Scorer(recipe({"function": OWN + "dying", "process": True, "options": {"log": str(log)}})) as scorer:
        assert scorer.finish(samples, 1)["reward/dying/errors"] == 4
    assert log.read_text().split() == ["4", "2", "1", "1", "2"]


def test_a_fallback_is_asked_only_about_what_the_rules_rejected():
    rules = {"function": OWN + "moody", "name": "rules"}
    with Scorer(recipe(rules, {"verifier": "math", "fallback_for": "rules", "weight": 0.5})) as scorer:
        samples = [sample(text, "0") for text in (1, 0, -1, "nan")]
        assert scorer.finish(samples, 1)["reward/math/asked"] == 2
    assert [each.reward for each in samples] == [1, 0.5, -1, None]
    with pytest.raises(rlhf.InputError, match="should name an earlier reward"):
        recipe({"verifier": "math", "fallback_for": "rules"}, rules)
