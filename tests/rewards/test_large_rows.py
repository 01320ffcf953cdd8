"""A row with large tests is held once for all its samples, and no reward can change it for another sample."""

import asyncio
import copy
import json
import random
import tracemalloc
from contextlib import closing
from dataclasses import replace
from itertools import repeat

import pytest

from rlhf.rewards import remote
from rlhf.rewards.functions import FunctionLoop, Progress, RewardFunction
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.errors import RunError
from tests.support.scoring import Proxy, eventually, recipe, sample

STYLES = ("trl", "verl", "verl_async", "verl_batch")


def group_of(count, reference=None, **metadata):
    """Return samples of one prompt, whose responses are their numbers."""
    first = sample(0, reference, **metadata)
    return [replace(first, response=str(number), details={}) for number in range(count)]


def in_style(style, grade):
    """Wrap `grade(reference)` as a reward function with one of the signatures."""

    def trl(completions, answer):
        return list(map(grade, answer))

    def verl(solution_str, ground_truth):
        return grade(ground_truth)

    async def verl_async(solution_str, ground_truth):
        return grade(ground_truth)

    def verl_batch(solution_strs, ground_truths):
        return list(map(grade, ground_truths))

    return locals()[style]


@pytest.fixture
def load():
    """Return a function that takes a reward function, and returns one from samples to their rewards."""
    settings = recipe({"verifier": "math"}, data={"train": "a.jsonl", "answer_key": "answer"})

    def loaded(function):
        reward = RewardFunction("grade", function, {}, settings, loop)
        return lambda samples: [result.reward for result in reward.score(samples, Progress(1, 1))[0]]

    with closing(FunctionLoop()) as loop:
        yield loaded


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("style", [style for style in STYLES if style != "verl_async"])
def test_a_functions_memory_does_not_grow_with_the_group(style, load):
    tests = [{"input": str(number), "output": "x"} for number in range(500)]
    score = load(in_style(style, len))
    samples = group_of(32, tests)
    assert score(samples[:1]) == [500]
    assert peak_bytes(lambda: score(samples)) < 4 * peak_bytes(lambda: copy.deepcopy(tests))


def test_samples_that_wait_for_a_verifier_share_their_row(server):
    size = 2**20
    samples = [one for row in range(4) for one in group_of(64, tests=str(row) * size)]
    entry = {"verifier": "echo", "concurrency": 1}
    with Proxy(server, repeat("hang")) as proxy, Scorer(recipe(entry | {"url": proxy.url})) as scorer:

        def queue():
            for one in samples:
                scorer.start(one)
            eventually(lambda: proxy.bodies)

        # The four rows, and a few copies of the one batch in flight, of which the proxy has one.
        assert peak_bytes(queue) < 4 * size + 5 * remote.BATCH_BYTES


def test_batches_are_bounded_in_bytes_and_each_item_has_its_own_row(server, monkeypatch):
    monkeypatch.setattr(remote, "BATCH_BYTES", 3000)
    rng, expected, samples = random.Random(0), [], []
    for row in range(12):
        tests = [f'é"{row}' * rng.choice([0, 10, 100, 500])]
        for one in group_of(rng.randint(1, 5), rng.choice([None, 0]), tests=tests):
            item = {"prompt": "Well?", "response": one.response, "reference": one.prompt.reference}
            expected.append(item | {"metadata": {"tests": tests}})
            samples.append(one)
    with Proxy(server) as proxy, Scorer(recipe({"verifier": "echo", "url": proxy.url})) as scorer:
        scorer.finish(samples, 1)
    batches = [json.loads(body)["items"] for body in proxy.bodies]
    assert sorted((item for batch in batches for item in batch), key=str) == sorted(expected, key=str)
    assert all(len(batch) == 1 or len(body) < 3100 for batch, body in zip(batches, proxy.bodies, strict=True))
    assert len(batches) < len(samples)
    assert [one.reward for one in samples] == [float(one.response) for one in samples]


def pop(tests):
    return tests.pop()["n"]


def reverse(tests):
    tests.reverse()
    return tests[0]["n"]


def take_key(tests):
    return tests[-1].pop("n")  # it fails on a copy that it has seen before


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("grade", [pop, reverse, take_key])
@pytest.mark.parametrize(("tests", "count"), [(3, 4), (300, 4), (300, 5)])
def test_a_function_that_changes_its_argument_affects_no_other_sample_or_step(style, grade, tests, count, load):
    samples = group_of(count, [{"n": number} for number in range(tests)])
    score = load(in_style(style, grade))
    assert [score(samples), score(samples)] == [[tests - 1] * count] * 2
    assert samples[0].prompt.reference == [{"n": number} for number in range(tests)]


@pytest.mark.parametrize(("grade", "calls", "warnings"), [(len, 2, 0), (pop, 3, 1)])
def test_a_function_is_called_again_only_when_it_first_changes_a_shared_value(grade, calls, warnings, load, caplog):
    batches = []

    def counted(completions, answer):
        batches.append(completions)
        return list(map(grade, answer))

    score, samples = load(counted), group_of(4, [{"n": number} for number in range(300)])
    assert score(samples) == score(samples)
    assert (len(batches), caplog.text.count("changes a large argument")) == (calls, warnings)


def test_a_function_that_fails_on_its_own_copies_stops_the_run(load):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        load(in_style("trl", lambda tests: tests.pop() / 0))(group_of(4, list(range(300))))


def test_concurrent_calls_do_not_see_a_change_that_is_undone(load):
    async def grade(solution_str, ground_truth):
        ground_truth.append(solution_str)
        await asyncio.sleep(0)
        length = len(ground_truth)
        ground_truth.pop()
        return length

    assert load(grade)(group_of(4, list(range(300)))) == [301] * 4


def test_a_change_is_noticed_in_a_value_that_is_in_two_columns(load):
    def grade(completions, tests):
        return list(map(reverse, tests))

    tests = [{"n": number} for number in range(300)]
    assert load(grade)(group_of(4, tests, tests=tests)) == [299] * 4


def test_a_function_is_called_once_if_no_samples_shared_what_it_changed(load):
    calls = []

    def grade(completions, answer):
        calls.append(completions)
        return [numbers.pop() for numbers in answer]

    assert load(grade)(group_of(2, list(range(300)))) == [299] * 2 and len(calls) == 1
