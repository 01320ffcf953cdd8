"""The forms in which programs write the arguments of `train` and `evaluate`."""

import datasets
import pytest
from pydantic import BaseModel

import rlhf
from rlhf import jobs
from rlhf.callbacks import Callbacks
from rlhf.config.rewards import by_name
from rlhf.data.sources import passed_rows

ROWS = [{"prompt": "w5"}]


@pytest.fixture
def settings(tmp_path):
    return {"output_dir": str(tmp_path / "run"), "model": {"name": "m"}, "data": {"train": "rows.jsonl"}}


@pytest.fixture
def recipe_of(monkeypatch):
    """`train`, as far as the recipe that it would run."""
    monkeypatch.setattr(jobs, "run_training", lambda recipe, callbacks: recipe)
    return rlhf.train


class Length(BaseModel):
    most: int = 3

    def __call__(self, completions):
        return [float(len(text) <= self.most) for text in completions]


@pytest.mark.parametrize("rows", [{}, {"data": ROWS}, {"data": ROWS, "eval_data": {"a": ROWS, "b": ROWS}}])
def test_rewards_have_the_same_names_whatever_else_is_passed(recipe_of, settings, rows):
    rewards = [lambda completions: [0], lambda completions: [1]]
    assert list(by_name(recipe_of(settings, rewards, **rows).rewards)) == ["lambda", "lambda_2"]


def test_rewards_and_callbacks_may_be_any_collection(recipe_of, settings, tmp_path):
    recipe = recipe_of(settings, {"length": Length(), "math": {"verifier": "math"}}.values())
    assert list(by_name(recipe.rewards)) == ["Length", "math"]
    assert list(by_name(recipe_of(settings, Length()).rewards)) == ["Length"]
    assert Callbacks(filter(None, [None, lambda event: True]), recipe).notify(rlhf.Event("step", 1, {}, tmp_path)).stop


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_lora_keys_count_however_they_were_set(recipe_of, settings):
    recipe = rlhf.load_recipe(settings, ["model.lora={rank: 16}"])
    recipe.model.lora.target_modules.remove("q_proj")
    lora = recipe_of(recipe).model.lora
    assert "q_proj" not in lora.target_modules and lora.model_fields_set == {"rank", "target_modules"}
    recipe.model.lora = {"rank": 4}
    assert recipe_of(recipe).model.lora.model_dump(exclude_unset=True) == {"rank": 4}


def test_a_dict_may_hold_paths(recipe_of, tmp_path):
    recipe = recipe_of({"output_dir": tmp_path, "model": {"name": tmp_path / "best"}, "data": {"train": [tmp_path]}})
    assert (recipe.model.name, recipe.data.train[0].path) == (str(tmp_path / "best"), str(tmp_path))


def test_a_datasets_json_columns_are_decoded():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    rows = [{"messages": [{"role": "user", "content": "1?"}, {"role": "assistant", "tool_calls": [call]}], "n": 0.1}]
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "n": datasets.Value("float32")})
    data = datasets.Dataset.from_list(rows, features=features)
    assert [row for _, row in passed_rows(data.with_format("torch"), "data")] == rows
