import asyncio
import contextlib
import functools
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import rlhf
from rlhf.api import complete_recipe
from rlhf.config import dump_recipe, load_recipe
from rlhf.rewards.scorer import Scorer, needs_reference
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.user_code import passing
from tests.support.runs import live_settings, read_rows
from tests.support.scoring import recipe, rewards, sample

CHAT = [{"role": "user", "content": "Hi"}]
OWN = f"{__file__}:"


def number(completions, **_):
    return [None if text == "skip" else float(text) for text in completions]


def one(completions):
    return np.ones(len(completions))


def opens(completions):
    return [float("<think>" in chat[0]["content"]) for chat in completions]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return {"score": (solution_str == ground_truth) + bonus, "index": extra_info["index"], "source": data_source}


def batch_score(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(text == truth) for text, truth in zip(solution_strs, ground_truths, strict=True)]


@contextlib.contextmanager
def scoring(*functions, **settings):
    entries, objects = complete_recipe(recipe({"function": OWN + "one"}, **settings), functions or [one], None, None)
    with passing(objects), Scorer(entries if functions else entries.model_copy(update={"rewards": []})) as scorer:
        yield scorer


def test_a_trl_function_gets_what_trl_gives():
    calls = []

    def spy(log_metric, log_extra, **arguments):
        calls.append(arguments)
        log_metric("seen", 3)
        log_extra("note", ["x", "y", "z"])
        return [1, 2, 3]

    samples = [sample("a", "007", Level=2), sample("b", 0, CHAT), sample("c", None, CHAT, prompt="hidden")]
    samples[2].messages = turns = [{"role": "assistant", "content": "c"}, {"role": "tool", "content": "4"}]
    with scoring(spy) as scorer:
        metrics = scorer.finish(samples, 5)
    [arguments] = calls
    assert arguments.pop("trainer_state").global_step == 4
    assert arguments == {
        "prompts": ["Well?", CHAT, CHAT],
        "completions": ["a", [{"role": "assistant", "content": "b"}], turns],
        "completion_ids": [[5, 6]] * 3,
        "answer": ["007", 0, None],
        "Level": [2, None, None],
        "level": [2, None, None],
        "truncated": [False] * 3,
        "group": [0] * 3,
    }
    assert (metrics["reward/spy/mean"], metrics["reward/spy/seen"], samples[1].details) == (2, 3, {"spy/note": "y"})


def test_a_function_cannot_change_what_is_trained_on():
    def vandal(prompts, completion_ids, tags, **_):
        for value in (prompts[0], completion_ids[0], tags[0]):
            value.clear()
        return [0]

    victim = sample("a", content=list(CHAT), tags=[1])
    with scoring(vandal) as scorer:
        scorer.finish([victim], 1)
    assert (victim.prompt.content, victim.sequences[0].response.tolist(), victim.prompt.metadata) == (
        CHAT,
        [5, 6],
        {"tags": [1]},
    )


def test_a_column_may_be_absent_from_a_batch_of_a_mix():
    with scoring(lambda completions, level: level, data={"train": ["a.csv", "b.csv"]}) as scorer:
        assert rewards(scorer, "a") == [None]


def test_verl_functions_work_unchanged():
    entries = [{"function": OWN + "compute_score", "options": {"bonus": 10}}, {"function": OWN + "batch_score"}]
    samples = [sample(text, "7", data_source="sums", extra_info={"index": int(text)}) for text in "78"]
    with Scorer(recipe(*entries)) as scorer:
        metrics = scorer.finish(samples, 1)
    assert [each.reward for each in samples] == [12, 10]
    assert metrics["reward/compute_score/index"] == 7.5


def test_async_functions_share_one_loop_and_run_side_by_side():
    both = asyncio.Barrier(2)

    async def each(solution_str, **_):
        await asyncio.wait_for(both.wait(), 30)
        return float(solution_str)

    async def whole(completions, factor, **_):
        return [factor] * len(completions)

    with scoring(each, functools.partial(whole, factor=10)) as scorer:
        assert list(scorer.entries) == ["each", "whole"]
        assert [rewards(scorer, [1, 2]), rewards(scorer, [3, 4])] == [[11, 12], [13, 14]]


def test_leaving_releases_a_thread_that_waits_for_a_function():
    called = threading.Event()

    async def never(completions):
        called.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as threads:
        with scoring(never) as scorer:
            waiting = threads.submit(rewards, scorer, [1])
            assert called.wait(30)
        assert isinstance(waiting.exception(30), RunError)


def test_none_does_not_apply_and_nan_is_unscored():
    with Scorer(recipe({"function": OWN + "number", "weight": -2}, {"function": OWN + "one"})) as scorer:
        assert rewards(scorer, [3, "skip", "nan", "inf"]) == [-5, 1, None, None]
    with scoring(number) as scorer:
        assert rewards(scorer, [0, "skip"]) == [0, None]


def test_a_verifiers_null_leaves_the_whole_sample_unscored(server):
    with Scorer(recipe({"verifier": "echo", "url": server.url, "weight": 0.5}, {"function": OWN + "one"})) as scorer:
        assert rewards(scorer, [4, "no number"]) == [3, None]


def test_a_rows_data_source_chooses_its_rewards(server, caplog):
    entries = [
        {"verifier": "echo", "url": server.url, "data_sources": ["aime*", "openai/gsm8k"]},
        {"function": OWN + "one", "data_sources": "taco"},
    ]
    samples = [sample(5, data_source=source) for source in ("AIME24 ", "openai/gsm8k", "taco", "other", None)]
    with Scorer(recipe(*entries)) as scorer:
        scorer.finish(samples, 1)
    assert [each.reward for each in samples] == [5, 5, 1, None, None]
    assert "no reward applies to it (its data_source is 'other')" in caplog.text


@pytest.mark.parametrize(("functions", "expected"), [((), [0, 0.5, None]), ((one,), [1, 1.5, None])])
def test_the_environments_reward_is_added(functions, expected):
    samples = [sample("a", environment_reward=reward) for reward in (0.0, 0.5, None)]
    with scoring(*functions) as scorer:
        scorer.finish(samples, 1)
    assert [each.reward for each in samples] == expected


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda completions: [1 / 0], RunError, r"(?s)test_functions\.py.*ZeroDivisionError"),
        (lambda completions: [1, 2], RunError, "a list of 1"),
        (lambda completions: ["1"], RunError, "should give a number"),
        (lambda completions, solution: [1], InputError, "takes 'solution', but there is only.*'answer'"),
        (lambda response: 1, InputError, "should look like TRL's"),
    ],
)
def test_a_faulty_function_stops_the_run_with_the_cause(function, error, message):
    with pytest.raises(error, match=message), scoring(function) as scorer:
        rewards(scorer, ["a"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"weight": 2}, "either a verifier or a function"),
        ({"verifier": "math", "url": "rewards:8000"}, r"rewards\.0\.url.*http://host:8000"),
        ({"verifier": "math", "url": "http://rewards:port"}, r"rewards\.0\.url"),
        ({"verifier": "math", "url": "http://rewards", "options": {"timeout": 1}}, "--option"),
        ({"function": "a.py:f", "timeout": 5}, "timeout has no effect"),
    ],
)
def test_an_entry_that_cannot_work_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        recipe(entry)


def test_entries_dump_and_load_again(tmp_path):
    first = recipe(
        {"verifier": "math", "url": ["http://a", "http://b"]},
        {"verifier": "code", "url": "http://a", "data_sources": "taco"},
        {"function": "a.py:f", "options": {"count": 2, "code": "007", "rate": 1e-6}},
    )
    (tmp_path / "again.yaml").write_text(dump_recipe(first))
    assert load_recipe(tmp_path / "again.yaml") == first


def test_only_math_on_every_row_needs_a_reference():
    assert needs_reference(recipe({"verifier": "code"}, {"verifier": "math"}).rewards)
    others = {"verifier": "code"}, {"verifier": "math", "data_sources": "aime"}, {"function": "a.py:f"}
    assert not needs_reference(recipe(*others).rewards)


@pytest.mark.integration
def test_verifiers_get_the_tag_that_the_template_opened_and_functions_do_not():
    samples = [sample(text, "7", CHAT) for text in (r"Is it \boxed{7}", "Hm.</think><answer>7</answer>")]
    for each in samples:
        each.thinking_is_open = True
    with Scorer(recipe({"verifier": "math"}, {"verifier": "format"}, {"function": OWN + "opens"})) as scorer:
        scorer.finish(samples, 1)
    assert [list(map(each.rewards.get, ("math", "format", "opens"))) for each in samples] == [[0, 0, 0], [1, 1, 0]]


UNRULY = "tests.support.unruly_rewards:"


@pytest.mark.parametrize("entry", [{}, {"process": True}])
def test_signals_work_in_plain_and_async_functions(entry):
    with Scorer(recipe({"function": UNRULY + "alarmed"}, {"function": UNRULY + "alarmed_async", **entry})) as scorer:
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


@pytest.mark.integration
def test_a_run_in_which_every_reward_is_nan_fails_also_when_resumed(tiny, tmp_path):
    settings = rlhf.load_recipe(live_settings(tiny(), tmp_path, train={"steps": 2}))
    for _ in range(2):
        with pytest.raises(rlhf.RunError, match=r"No sample of 2 steps .* returned nan"):
            rlhf.train(settings, [lambda completions: [math.nan] * len(completions)])
    run = rlhf.train(settings, [lambda completions: list(map(len, completions))])
    assert [row["num_unscored"] for row in read_rows(run / "metrics.jsonl")] == [16, 0]


@pytest.mark.integration
def test_a_process_that_hangs_or_dies_costs_only_the_sample_that_caused_it():
    with Scorer(recipe({"function": UNRULY + "moody", "process": True, "timeout": 1})) as scorer:
        samples = [sample(text) for text in ("die", 1, "hang")]
        assert scorer.finish(samples, 1)["reward/moody/errors"] == 2
        assert [each.reward for each in samples] == [None, 1, None]
        assert "died" in samples[0].details["moody"] and "within 1 s" in samples[2].details["moody"]
        with pytest.raises(rlhf.RunError, match="could not convert"):
            rewards(scorer, ["x"])


@pytest.mark.integration
def test_a_batch_function_in_a_process_logs_blames_one_response_and_ends_with_the_run():
    with Scorer(recipe({"function": UNRULY + "batched", "process": True})) as scorer:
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
    with Scorer(recipe({"function": UNRULY + "dying", "process": True, "options": {"log": str(log)}})) as scorer:
        assert scorer.finish(samples, 1)["reward/dying/errors"] == 4
    assert log.read_text().split() == ["4", "2", "1", "1", "2"]


@pytest.mark.integration
def test_a_fallback_is_asked_only_about_what_the_rules_rejected():
    rules = {"function": UNRULY + "moody", "name": "rules"}
    with Scorer(recipe(rules, {"verifier": "math", "fallback_for": "rules", "weight": 0.5})) as scorer:
        samples = [sample(text, "0") for text in (1, 0, -1, "nan")]
        assert scorer.finish(samples, 1)["reward/math/asked"] == 2
    assert [each.reward for each in samples] == [1, 0.5, -1, None]
    with pytest.raises(rlhf.InputError, match="should name an earlier reward"):
        recipe({"verifier": "math", "fallback_for": "rules"}, rules)


def test_a_functions_process_outlives_the_thread_that_started_it():
    scorer = Scorer(recipe({"function": UNRULY + "moody", "process": True}))
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(stack.enter_context, scorer).result()
        assert rewards(scorer, [1]) == [1]
