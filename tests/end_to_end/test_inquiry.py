"""The `inquiry` recipe: its rules, its data, and that a real model learns it."""

from collections import Counter
from statistics import fmean

import pytest

import rlhf
from rlhf.inquiry import COLORS, Inquiry
from rlhf.types import Prompt
from tests.support.runs import ROOT, read_rows

TRAIN, HELD_OUT = (read_rows(ROOT / f"configs/inquiry/{name}.jsonl") for name in ("train", "eval"))
ROW = {
    "prompt": "Ann has a hat and wants a cup. What does Ann want?",
    "things": ["hat", "cup"],
    "wanted": "cup",
    "clue": "The shop has a red pen and a blue cup. What color is the cup?",
    "answer": "blue",
}


def play(row, *turns):
    """The replies, up to the one that ends the episode."""
    environment, replies = Inquiry(), []
    metadata = {key: value for key, value in row.items() if key not in ("prompt", "answer")}
    prompt = Prompt(content=row["prompt"], reference=row["answer"], metadata=metadata)
    assert environment.reset(prompt) is None
    while not (replies and replies[-1].done):
        replies.append(environment.step(turns[len(replies)]))
    return replies


def success(rows, turns_of):
    return fmean(sum(reply.reward for reply in play(row, *turns_of(row))) > 0 for row in rows)


@pytest.mark.parametrize("turns", [("cup", "blue"), ("Ann wants a CUP.", "Blue. It is colored blue.")])
def test_the_wanted_thing_gives_the_clue_and_the_color_wins(turns):
    assert play(ROW, *turns) == [rlhf.Reply(ROW["clue"]), rlhf.Reply(done=True, reward=1.0)]


@pytest.mark.parametrize("turn", ["", "hat", "cup or hat", "cupboard", "blue", ROW["prompt"]])
def test_any_other_first_turn_loses_with_no_clue(turn):
    assert play(ROW, turn) == [rlhf.Reply(done=True)]


@pytest.mark.parametrize("turn", ["", "red", "blue/green", "blueberry", " ".join(COLORS), ROW["clue"]])
def test_any_other_second_turn_loses(turn):
    assert play(ROW, "A blue cup", turn) == [rlhf.Reply(ROW["clue"]), rlhf.Reply(done=True)]


@pytest.mark.parametrize("rows", [TRAIN, HELD_OUT], ids=["train", "eval"])
def test_every_row_can_be_won_but_not_by_a_shortcut(rows):
    for row in rows:
        assert f"wants a {row['wanted']}" in row["prompt"] and f"a {row['answer']} {row['wanted']}" in row["clue"]
    assert success(rows, lambda row: (row["wanted"], row["answer"])) == 1
    assert success(rows, lambda row: (row["prompt"], row["answer"])) == 0
    assert success(rows, lambda row: (row["wanted"], row["clue"])) == 0
    assert success(rows, lambda row: (row["things"][0], row["clue"].split(" and ")[0])) == 0.25
    assert Counter(row["answer"] for row in rows) == dict.fromkeys(COLORS, len(rows) / len(COLORS))


def test_held_out_rows_have_other_people_and_things():
    def words(rows):
        return {word for row in rows for word in (row["prompt"].split()[0], *row["things"])}

    assert words(TRAIN).isdisjoint(words(HELD_OUT))


@pytest.mark.slow
def test_the_recipe_raises_held_out_success_by_20_points(tmp_path):
    folder = rlhf.train(rlhf.load_recipe("inquiry", [f"output_dir={tmp_path}/run"]))
    before, after = (row["sets"]["eval"] for row in read_rows(folder / "eval.jsonl"))
    for mode in ("greedy", "sampled"):
        assert after[mode]["unscored"] == 0
        assert after[mode]["accuracy"] >= before[mode]["accuracy"] + 0.2, mode
