import pickle

import pytest

import rlhf
from rlhf.config import dump_recipe, frozen, with_values


@pytest.fixture
def recipe():
    algorithm = {"name": "opd", "teachers": {"qwen2.5": "a"}}
    return rlhf.load_recipe({"model": {"name": "m"}, "data": {"train": "t", "eval": "e"}, "algorithm": algorithm})


def test_a_frozen_copy_is_equal_and_stays_frozen_on_another_rank(recipe):
    copy = pickle.loads(pickle.dumps(frozen(recipe)))
    assert copy == recipe != with_values(copy, {"seed": 1})
    assert dump_recipe(copy) == dump_recipe(recipe)
    for source in (copy.data.train[0], copy.data.eval["eval"]):
        with pytest.raises(AttributeError, match="frozen"):
            source.limit = 1


def test_with_values_changes_a_copy_that_shares_nothing(recipe):
    before = recipe.model_dump()
    copy = with_values(recipe, {"algorithm.teachers.qwen2.5": "b", "rollout.vllm.servers": 2})
    assert (copy.algorithm.teachers, copy.rollout.vllm.servers) == ({"qwen2.5": "b"}, 2)
    copy.data.train.clear()
    assert recipe.model_dump() == before
    with pytest.raises(AttributeError, match="stepz"):
        with_values(recipe, {"train.stepz": 1})
