"""Generation, tools, evaluation and LoRA under the launcher."""

from collections import Counter

import pytest

from tests.support.environments import BROKEN_CALL, CALL
from tests.support.models import WORDS, update_error
from tests.support.oracle import Oracle
from tests.support.runs import live_settings, merge, read_rows, train, train_on_ranks, write_rows

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("two_ranks")]

COMMON = {"optimizer": {"name": "sgd", "lr": 0.1}, "train": {"steps": 2, "sequence_parallel": 2}}


def function(name, **options):
    return {"function": f"tests.support.rewards:{name}", "options": options}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def recipes(tiny, folder):
    held_out = [{"prompt": "w5 " * count, "answer": count} for count in range(1, 6)]
    environment = {"tools": ["tests.support.environments:lookup"], "max_turns": 3}
    sections = {
        "tools": {
            "model": {"name": str(tiny(words=[*WORDS[:8], CALL, BROKEN_CALL]))},
            "algorithm": {"invalid_tool_call_advantage": -1},
            "rewards": [function("talkative")],
            "rollout": {"environment": environment, "max_new_tokens": 20},
        },
        "evaluated": {
            "data": {"eval": write_rows(folder / "eval.jsonl", held_out)},
            "rewards": [function("low_words"), function("recorded", path=str(folder / "scored"))],
            "rollout": {"prompts_per_step": 3, "samples_per_prompt": 3},
        },
        "lora": {
            "model": {"lora": {"rank": 3}},
            "algorithm": {"name": "ppo", "kl_coef": 0.1},
            "train": {"steps": 3, "sequence_parallel": 1, "activation_checkpointing": True, "micro_batch_tokens": 40},
        },
    }
    recipes = {name: merge(live_settings(tiny(), folder, name, **COMMON), own) for name, own in sections.items()}
    train_on_ranks(2, list(recipes.values()), folder)
    return recipes


def test_a_multi_turn_update_with_sequence_parallelism_equals_the_oracles(recipes, folder):
    settings, rows = recipes["tools"], read_rows(folder / "tools/rollouts.jsonl")
    assert sum(0 in row["action_mask"] for row in rows) > 4
    assert all(row["max_seq_mult_prob_error"] < 1.0001 for row in read_rows(folder / "tools/metrics.jsonl"))
    assert update_error(settings["model"]["name"], Oracle(settings).run(rows).policy, folder / "tools/model") < 1e-4


def test_five_held_out_prompts_are_each_scored_once(recipes, folder):
    greedy, sampled, *_ = read_rows(folder / "scored")
    assert Counter(prompt.count("w5") for prompt in greedy) == dict.fromkeys(range(1, 6), 1)
    assert Counter(prompt.count("w5") for prompt in sampled) == dict.fromkeys(range(1, 6), 4)


@pytest.mark.parametrize("name", ["evaluated", "lora"])
def test_one_rank_draws_the_same_samples_and_makes_the_same_update(recipes, folder, tiny, tmp_path, name):
    train(merge(recipes[name], {"output_dir": str(tmp_path), "train": {"sequence_parallel": 1}}))
    alone, together = (read_rows(run / "rollouts.jsonl") for run in (tmp_path, folder / name))
    assert [row["response_tokens"] for row in alone] == [row["response_tokens"] for row in together]
    assert update_error(tiny(), tmp_path / "model", folder / name / "model") < 1e-4
