"""reasoning-gym's generators as sources."""

import json
import sys
from itertools import islice

import pytest

from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data.gym_rows import Refusal, rows
from rlhf.data.prompts import eval_sets
from rlhf.runtime.errors import InputError
from tests.support.mixes import same_format
from tests.support.prompts import next_prompts
from tests.support.runs import live_settings, read_rows, train
from tests.support.samples import recipe

LEGS = "reasoning-gym:leg_counting"


def questions(name, options, seed, held_out):
    return {row["question"] for row in islice(rows(name, options, seed, held_out), 300)}


def test_no_seed_trains_on_a_held_out_question_even_where_there_are_few():
    few = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    held_out = questions("chain_sum", few, 0, True)
    assert held_out and not held_out & (questions("chain_sum", few, 0, False) | questions("chain_sum", few, 1, False))


def test_neighbouring_seeds_give_other_rows():
    assert not questions("leg_counting", {}, 0, False) & questions("leg_counting", {}, 1, False)


@pytest.mark.integration
def test_a_generator_mixes_with_a_file_and_its_rows_do_not_depend_on_the_hash_seed(stream, write, monkeypatch):
    mix = [{"path": "reasoning-gym:ransom_note", "size": 9}, write("a.jsonl", [{"prompt": "a", "answer": 1}] * 3)]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    first = stream(mix)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert stream(mix).order.fingerprint == first.order.fingerprint
    sources = [prompt.metadata.get("data_source") for prompt in next_prompts(first, 12)]
    assert sources.count("reasoning-gym:ransom_note") == 9


@pytest.mark.integration
def test_a_held_out_set_takes_the_generators_options(tokenizer):
    options = {"min_animals": 1, "max_animals": 1}
    config = DataConfig(eval={"seed": {"path": LEGS, "options": options}})
    prompts, _ = eval_sets(config, same_format(ChatFormat(tokenizer, config)), True)["seed"]
    assert [prompt.content for prompt in prompts] == [
        row["prompt"] for row in islice(rows("leg_counting", options, 0, True), 200)
    ]
    assert {len(json.loads(prompt.metadata["metadata"])["animals"]) for prompt in prompts} == {1}


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("composite", {}, "list each as a source"),
        ("leg_counting", {"animals": 1}, "no option 'animals'. It has min_animals"),
        ("leg_counting", {"seed": 1}, "beside path"),
        ("leg_counting", {"min_animals": 0}, "min_animals must be positive"),
    ],
)
def test_refusals(name, options, cause):
    with pytest.raises(Refusal, match=cause):
        next(rows(name, options, 0, False))


@pytest.mark.integration
def test_refusals_name_the_source(stream, monkeypatch):
    with pytest.raises(InputError, match=r"reasoning-gym:leg_count: there is no such .* from leg_counting"):
        stream("reasoning-gym:leg_count")
    with pytest.raises(InputError, match="size has no effect"):
        recipe(data={"train": {"path": "a.jsonl", "size": 3}})
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match=r'pip install "\.\[reasoning-gym\]"'):
        stream(LEGS)


@pytest.mark.integration
def test_a_run_trains_on_a_generator_and_resumes(tiny, tmp_path):
    data = {"train": {"path": LEGS, "size": 20}, "eval": {"path": LEGS, "size": 2}}
    settings = live_settings(tiny(), tmp_path, data=data, rewards=[{"verifier": "reasoning_gym"}], train={"steps": 1})
    train(settings)
    train(settings | {"train": {"steps": 2}})
    assert [row["reward"] for row in read_rows(tmp_path / "run/rollouts.jsonl")] == [0] * 32
