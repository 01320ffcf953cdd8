"""Rows and rewards that a Python program passes."""

import copy
import json
import os

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.cli import main
from rlhf.data.sources import passed_rows
from tests.support.models import weights_of
from tests.support.offline import offline_settings
from tests.support.rewards import low_words
from tests.support.runs import live_settings, read_rows

SHORT = {"train": {"steps": 2}}


def without_data(settings):
    return {key: value for key, value in settings.items() if key != "data"}, read_rows(settings["data"]["train"])


@pytest.mark.integration
def test_a_file_a_list_and_a_dataset_train_alike_and_resume_each_other(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, **SHORT)
    expected = weights_of(rlhf.train(settings) / "model")
    bare, rows = without_data(settings | {"output_dir": str(tmp_path / "passed")})
    before = copy.deepcopy(rows)
    rlhf.train(rlhf.load_recipe(bare, ["train.steps=1"]), data=rows)
    chosen = datasets.Dataset.from_list([{"prompt": "w9", "answer": "x"}, *rows]).select(range(1, len(rows) + 1))
    assert weights_of(rlhf.train(bare, data=chosen.with_format("torch")) / "model").equal(expected)
    assert rows == before
    with pytest.raises(rlhf.InputError, match="other rows"):
        rlhf.train(bare | {"train": {"steps": 3}}, data=rows[1:])


def test_sft_takes_a_dataset_and_its_saved_recipe_says_where_the_rows_were(tiny, tmp_path, capsys):
    settings = offline_settings(tiny(), tmp_path, "sft")
    expected, rows = weights_of(rlhf.train(settings) / "model"), read_rows(settings["data"]["train"])
    bare = settings | {"data": {"shuffle": False}, "output_dir": str(tmp_path / "passed")}
    run = rlhf.train(bare, data=datasets.Dataset.from_list(rows), eval_data={"a": rows[:2], "b": rows[2:]})
    assert weights_of(run / "model").equal(expected)
    assert {name: one["rows"] for name, one in read_rows(run / "eval.jsonl")[0]["sets"].items()} == {"a": 2, "b": 5}
    assert main(["train", str(run / "config.yaml")]) == 2
    assert "was passed by a Python program" in capsys.readouterr().err


def test_functions_are_weighted(tiny, tmp_path):
    rewards = [
        {"function": low_words, "weight": 2},
        {"function": lambda completions: [1.0] * len(completions), "weight": -0.5},
    ]
    run = rlhf.train(live_settings(tiny(), tmp_path, rewards=rewards, train={"steps": 1}))
    for row in read_rows(run / "rollouts.jsonl"):
        assert row["reward"] == pytest.approx(2 * low_words([row["response"]])[0] - 0.5)
        assert list(row["rewards"]) == ["low_words", "lambda"]


def test_evaluate_scores_the_rows_that_it_is_given(tiny, tmp_path):
    bare, rows = without_data(live_settings(tiny(), tmp_path))
    assert rlhf.evaluate(bare, data=rows[:3])["eval"]["prompts"] == 3
    assert rlhf.evaluate(bare, data=rows[:3], eval_data=rows[:2])["eval"]["prompts"] == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pd.DataFrame({"prompt": ["w5"]}), "from_pandas"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": ["w5"]})), r"one of \['train'\]"),
        ({"prompt": ["w5"]}, "from_dict"),
        (iter([{"prompt": "w5"}]), r"list\(...\)"),
        ([], "data has no rows"),
        ([{"prompt": "w5"}, {"question": "w5"}], "data, row 2"),
        ([{"prompt": "w5", "check": print}], "data, row 1: it holds a builtin"),
        ([{"prompt": "w5", 3: "w5"}, "w5"], "data, row 2: a row should be an object"),
    ],
)
def test_what_is_not_rows_is_refused(tiny, tmp_path, data, words):
    with pytest.raises(rlhf.InputError, match=words):
        rlhf.train(live_settings(tiny(), tmp_path), data=data)


def test_numpys_values_stay_numbers_and_a_transform_runs():
    rows = [{"n": np.int64(3), "tests": np.array([[1, 2]]), "pair": (1, "a")}]
    assert list(passed_rows(rows, "data")) == [(1, {"n": 3, "tests": [[1, 2]], "pair": [1, "a"]})]
    data = datasets.Dataset.from_dict({"q": ["a"]}).with_transform(lambda rows: {"prompt": [q * 2 for q in rows["q"]]})
    assert list(passed_rows(data, "data")) == [(1, {"prompt": "aa"})]


TEXT = st.text('a1 "\n\u00e9\U0001f600', max_size=4)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=3))
def test_a_list_gives_the_rows_that_its_json_would(rows):
    assert [row for _, row in passed_rows(rows, "data")] == json.loads(json.dumps(rows))


def test_a_function_knows_the_last_step_of_a_run_of_epochs(tiny, tmp_path):
    seen = set()

    def annealed(completions, trainer_state, **_):
        seen.add((trainer_state.global_step, trainer_state.max_steps))
        return [0.0] * len(completions)

    rlhf.train(live_settings(tiny(), tmp_path, train={"steps": None, "epochs": 0.5}), annealed)
    assert seen == {(0, 2), (1, 2)}


@pytest.mark.parametrize("local_rank", [None, "0"])
def test_a_run_leaves_local_rank_as_it_found_it(tiny, tmp_path, monkeypatch, local_rank):
    monkeypatch.setenv("LOCAL_RANK", "0")
    if local_rank is None:
        monkeypatch.delenv("LOCAL_RANK")
    rlhf.train(live_settings(tiny(), tmp_path, train={"steps": 1}))
    assert os.environ.get("LOCAL_RANK") == local_rank
