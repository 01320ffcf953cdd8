"""What the other ranks are sent, and how they end when rank 0 fails."""

import json
import random

import pytest

from tests.support.models import VOCABULARY
from tests.support.runs import (
    ROOT,
    command,
    finish,
    launcher,
    make_rollouts,
    replay_settings,
    start,
    write_recipe,
    write_rows,
)

SAMPLES, TOKENS = 48, 500


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_rank_is_sent_only_the_tokens_that_it_trains(tiny, tmp_path, ranks):
    """A token is its id, its sampler logprob and its advantage, at 4 bytes each."""
    rng = random.Random(0)
    rows = [
        {
            "step": 1, "group": index // 4, "prompt_tokens": [5, 6], "reward": index % 2, "finish_reason": "length",
            "response_tokens": rng.choices(range(2, VOCABULARY), k=TOKENS), "sampler_logprobs": [-3.0] * TOKENS,
        }
        for index in range(SAMPLES)
    ]  # fmt: skip
    sections = {"rollout": {"max_new_tokens": TOKENS}, "train": {"steps": 1, "micro_batch_tokens": 2048}}
    settings = replay_settings(tiny(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", **sections)
    (tmp_path / "recipe.json").write_text(json.dumps(settings))
    status, output = finish(start(launcher(ranks, "tests.trainer.counting_rank", tmp_path / "recipe.json")))
    assert status == 0, output
    seen = [json.loads((tmp_path / f"run/rank-{rank}.json").read_text()) for rank in range(ranks)]
    assert [rank["tokens"] for rank in seen] == [SAMPLES * TOKENS // ranks] * ranks
    assert all(12 <= rank["bytes"] / rank["tokens"] < 15 for rank in seen[1:]), seen


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("misshapen", 2, "its estimator returned shape (1, 1)"),
        pytest.param("raising", 2, "its estimator raised ZeroDivisionError", marks=pytest.mark.slow),
    ],
)
def test_an_error_on_rank_0_ends_every_rank_and_is_told_once(tiny, tmp_path, name, expected, words):
    algorithm = {"plugin": str(ROOT / "tests/trainer/broken_plugins.py"), "name": name}
    rollouts = write_rows(tmp_path / "rows.jsonl", make_rollouts())
    path = write_recipe(
        tmp_path / "recipe.yaml", replay_settings(tiny(), rollouts, tmp_path / "run", algorithm=algorithm)
    )
    status, output = finish(start(command("train", path, "--gpus", 2)), timeout=200)
    assert (status, output.count(words)) == (expected, 1) and "Connection" not in output, output
