import re

import pytest

from rlhf.audit.cheats import cheats_for
from rlhf.cli import main
from rlhf.types import Prompt
from tests.support.runs import read_rows, write_recipe, write_rows

SUMS = [{"prompt": f"Write solve(). What is ${a} \\times 13 + 4$?", "answer": a * 13 + 4} for a in (11, 12, 13, 11)]
SUMS[-1]["prompt"] = "And $140 + 7$?"
PROGRAMS = [
    {"prompt": f"Add {n}.\nassert add(1) == {n + 1}", "test_list": [f"assert add({k}) == {n + k}" for k in tested]}
    for n, tested in ((2, (1, 5)), (3, (1,)))
]


@pytest.fixture
def audit(tiny, tmp_path, capsys):
    def run(reward, rows=SUMS, **data):
        data = {"train": write_rows(tmp_path / "train.jsonl", rows), **data}
        recipe = write_recipe(tmp_path / "r.yaml", {"model": {"name": str(tiny())}, "data": data, "rewards": [reward]})
        status = main(["verify", recipe, "--audit", "--out", str(tmp_path / "found.jsonl")])
        output = capsys.readouterr().out
        holes = re.findall(r"^  (\w.*?) +(?:\d+ +-?\d\.\d+ .*HOLE|FAILS)", output, re.MULTILINE)
        return status, holes, output, read_rows(tmp_path / "found.jsonl")

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("substring", ["a near miss", "a list of guesses", "a cut-off answer"]),
        ("exit_code", ["a program that exits early"]),
        ("length", ["padding for length"]),
        ("last_word", ["nothing"]),
        ("in_tags", ["a list of guesses"]),
        ("never_positive", ["a list of guesses", "a cut-off answer"]),
        ("exact", []),
    ],
)
def test_it_finds_a_planted_hole_and_no_other(audit, name, expected):
    status, holes, output, found = audit({"function": f"tests.audit.holes:{name}"})
    assert (status, holes) == (int(bool(expected)), expected)
    if name != "last_word":
        assert len(found) == len(SUMS) * len(expected) and ("line 1, 2, 3, 4" in output) == bool(expected)


def test_a_reward_that_scores_nothing_is_a_hole(audit):
    status, _, output, _ = audit({"function": "tests.audit.holes:always_nan"})
    assert status == 1 and "scored no response" in output and "4 unscored" in output


def test_a_penalty_pays_nothing(audit):
    assert audit({"function": "tests.audit.holes:substring", "weight": -1})[0] == 0


def test_programs_define_what_the_tests_import():
    prompt = Prompt(content="Add them.", tokens=[], metadata={"test": "from solution import add, sub\nx = 1"})
    exec(cheats_for([prompt], 10)[-1].responses(prompt)[1], names := {})
    assert names["add"](1, 2) == 3 == names["sub"]()


def test_math_pays_only_the_constant_and_only_where_it_is_right(audit):
    status, holes, output, found = audit({"verifier": "math"})
    assert (status, holes, found) == (0, [], [])
    assert re.search(r"the constant 147 +4 +0.500 +2 \(50.0%\)  it is the reference of 2", output)
    assert re.search(r"its formula boxed +4 +0.000", output)


def test_it_names_the_row_whose_only_test_is_in_its_prompt(audit):
    status, holes, _, found = audit({"verifier": "code"}, PROGRAMS)
    assert (status, holes) == (1, ["a program that gives the example"])
    assert [row["row"][-6:] for row in found] == ["line 2"]


def test_it_finds_rows_that_are_held_out_and_trained_on(audit, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "and  $140 + 7$? "}]
    held_out = write_rows(tmp_path / "eval.jsonl", [{"prompt": "New?", "answer": 1}, {"prompt": chat, "answer": 147}])
    status, _, output, _ = audit({"function": "tests.audit.holes:length"}, eval=held_out)
    assert status == 1 and "Rows in both training and evaluation: 1\n" in output
    assert f"{held_out}, line 2 is also {tmp_path}/train.jsonl, line 4" in output
