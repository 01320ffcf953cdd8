"""A researcher's week, through the public interface alone."""

import json
from statistics import fmean, stdev

import pytest
from datasets import Dataset

import rlhf
from tests.support.rewards import low_words
from tests.support.runs import command, finish, read_rows, start

pytestmark = pytest.mark.integration


def answered(completions, **_):
    """A bonus that every response earns, so accuracy is 100% from the start."""
    return [1.0] * len(completions)


def run_command(*words):
    status, output = finish(start(command(*words)))
    assert status == 0, output
    return output


def mean_rewards(responses, step):
    """Of each prompt's sampled responses."""
    sampled = [row for row in responses if row["step"] == step and not row["greedy"]]
    return [fmean(row["reward"] for row in sampled if row["row"] == index) for index in range(12)]


def test_a_week(tiny, tmp_path, capsys):
    prompts = Dataset.from_list([{"prompt": f"w{5 + index % 16} w{20 + index % 7}"} for index in range(40)])
    rows = prompts.train_test_split(test_size=12, seed=0)
    given = {"data": rows["train"], "eval_data": rows["test"]}
    rewards = [low_words, {"function": answered, "weight": 0.2}]
    recipe = {
        "output_dir": str(tmp_path / "monday"),
        "model": {"name": str(tiny())},
        "rollout": {"prompts_per_step": 7, "samples_per_prompt": 8, "max_new_tokens": 6},
        "optimizer": {"lr": 0.002},
        "train": {"epochs": 1, "keep_best": True, "keep_checkpoints": 1},
        "eval": {"every": 1, "temperature": 0.9, "top_k": 20},
    }

    # A shaped reward has a headline that moves, and the best step is kept.
    headlines = {}
    first = rlhf.train(recipe, rewards, **given, callbacks=[lambda e: headlines.update({e.step: e.headline})])
    assert list(headlines) == [0, 1, 2, 3, 4] and "100.0% before" not in capsys.readouterr().out
    best = json.loads((first / "best/best.json").read_text())
    assert best["value"] == max(headlines.values()) > headlines[0] and best["metric"] == "reward"

    # Its failures can be read, and they are what the figure is made of.
    responses = read_rows(first / "eval_samples.jsonl")
    assert fmean(mean_rewards(responses, best["step"])) == pytest.approx(best["value"])
    failures = [row for row in responses if row["step"] == best["step"] and row["rewards"]["low_words"] < 0.5]
    assert failures
    for row in failures:
        assert row["prompt"] == rows["test"][row["row"]]["prompt"]
        assert row["reward"] == pytest.approx(low_words([row["response"]])[0] + 0.2)

    # Training goes on from that checkpoint, until a callback is content.
    recipe |= {"output_dir": str(tmp_path / "thursday"), "train": {"steps": 30, "passes_per_step": 2}}
    recipe |= {
        "model": {"name": str(first / f"checkpoints/step-{best['step']:06}")},
        "data": {"sampling": "informative"},
    }
    goal = best["value"] + 0.25
    second = rlhf.train(recipe, rewards, **given, callbacks=[lambda e: e.kind == "evaluation" and e.headline > goal])
    later = read_rows(second / "eval_samples.jsonl")
    assert mean_rewards(later, 0) == mean_rewards(responses, best["step"])
    last = later[-1]["step"]
    assert 0 < last < 30

    # The two runs are compared on the same prompts, and the report shows both.
    comparison = json.loads(run_command("compare", first, second, "--steps", best["step"], "last", "--json"))
    (sampled,) = (one for one in comparison["differences"] if one["mode"] == "sampled")
    changes = [after - before for before, after in zip(mean_rewards(later, 0), mean_rewards(later, last), strict=True)]
    centre, radius = fmean(changes), 2.201 * stdev(changes) / 12**0.5  # Student's t with 11 degrees of freedom
    assert sampled["interval"] == pytest.approx([centre - radius, centre + radius], abs=1e-3)
    assert sampled["prompts"] == 12 and sampled["interval"][0] > 0
    run_command("report", first, second, "--out", tmp_path / "week.html")
    assert failures[0]["prompt"] in (tmp_path / "week.html").read_text()
