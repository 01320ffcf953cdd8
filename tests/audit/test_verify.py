import json
import re

import pytest

from rlhf.audit.responses import exploits_for
from rlhf.audit.verify import verify
from rlhf.cli import main
from rlhf.config import load_recipe
from rlhf.types import Prompt
from tests.support.runs import read_rows, write_recipe, write_rows
from tests.support.scoring import recipe

HUMANEVAL = {
    "task_id": "Own/0",
    "prompt": 'def half(x):\n    return x / 2\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert half(candidate(2)) == 2\n",
}
MBPP = {"code": "def double(x):\n  return 2 * x", "test_list": ["assert double(2) == 4"]}
IFEVAL = {"key": 1, "prompt": "Use no comma.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
# Rows in each data set's layout: the last can never be scored.
TASKS = {
    "gsm8k": [
        {"question": "600 × 2?", "answer": "<<600*2=1200>>1200\n#### 1,200"},
        {"question": "?", "answer": "####"},
    ],
    "math": [
        {"problem": "Half of 1?", "solution": r"It is $\boxed{\frac12}$.", "level": "Level 1"},
        {"problem": "5 × 5?", "answer": "025"},
        {"problem": "?", "answer": r"\frac{1}{"},
    ],
    "humaneval": [HUMANEVAL, HUMANEVAL | {"test": "def check(candidate):\n    assert candidate(2) == 5\n"}],
    "mbpp": [
        MBPP | {"prompt": "Double it.", "test_imports": []},
        MBPP | {"text": "Double it.", "test_setup_code": ""},
        MBPP | {"text": "Double it.", "test_list": ["assert double("]},
    ],
    "ifeval": [IFEVAL, IFEVAL | {"instruction_id_list": ["no:such"]}],
}


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.integration
@pytest.mark.parametrize("task", TASKS)
def test_a_shipped_task_reads_its_files_and_lists_the_hopeless_row(task, tmp_path, capsys):
    path, count = save(tmp_path / "a.jsonl", TASKS[task]), len(TASKS[task])
    assert verify(load_recipe(f"tasks/{task}", [f"data.train={path}"])) == 1
    fault, summary = capsys.readouterr().out.splitlines()
    assert fault.startswith(f"{path}, line {count}: ")
    assert summary == f"{path}: {count - 1} of {count} rows can be scored"


@pytest.mark.integration
def test_a_row_that_no_reward_applies_to_is_listed(tmp_path, capsys):
    good = save(tmp_path / "good.jsonl", [{"prompt": "a", "data_source": "sums"}] * 600)
    bad = save(tmp_path / "bad.jsonl", [{"prompt": "a", "data_source": "poems"}])
    entry = {"verifier": "format", "data_sources": "sums"}
    assert verify(recipe(entry, data={"train": good})) == 0
    assert verify(recipe(entry, data={"train": good, "eval": bad})) == 1
    assert f"{bad}, line 1: no reward applies to its data_source, 'poems'" in capsys.readouterr().out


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
        hacks = re.findall(r"^  (\w.*?) +(?:\d+ +-?\d\.\d+ .*HACK|FAILS)", output, re.MULTILINE)
        return status, hacks, output, read_rows(tmp_path / "found.jsonl")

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
    status, hacks, output, found = audit({"function": f"tests.support.hackable_rewards:{name}"})
    assert (status, hacks) == (int(bool(expected)), expected)
    if name != "last_word":
        assert len(found) == len(SUMS) * len(expected) and ("line 1, 2, 3, 4" in output) == bool(expected)


def test_a_reward_that_scores_nothing_is_a_reward_hack(audit):
    status, _, output, _ = audit({"function": "tests.support.hackable_rewards:always_nan"})
    assert status == 1 and "scored no response" in output and "4 unscored" in output


def test_a_penalty_pays_nothing(audit):
    assert audit({"function": "tests.support.hackable_rewards:substring", "weight": -1})[0] == 0


def test_programs_define_what_the_tests_import():
    prompt = Prompt(content="Add them.", metadata={"test": "from solution import add, sub\nx = 1"})
    exec(exploits_for([prompt], 10)[-1].responses(prompt)[1], names := {})
    assert names["add"](1, 2) == 3 == names["sub"]()


@pytest.mark.integration
def test_math_pays_only_the_constant_and_only_where_it_is_right(audit):
    status, hacks, output, found = audit({"verifier": "math"})
    assert (status, hacks, found) == (0, [], [])
    assert re.search(r"the constant 147 +4 +0.500 +2 \(50.0%\)  it is the reference of 2", output)
    assert re.search(r"its formula boxed +4 +0.000", output)


@pytest.mark.integration
def test_it_names_the_row_whose_only_test_is_in_its_prompt(audit):
    status, hacks, _, found = audit({"verifier": "code"}, PROGRAMS)
    assert (status, hacks) == (1, ["a program that gives the example"])
    assert [row["row"][-6:] for row in found] == ["line 2"]


def test_it_finds_rows_that_are_held_out_and_trained_on(audit, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "and  $140 + 7$? "}]
    held_out = write_rows(tmp_path / "eval.jsonl", [{"prompt": "New?", "answer": 1}, {"prompt": chat, "answer": 147}])
    status, _, output, _ = audit({"function": "tests.support.hackable_rewards:length"}, eval=held_out)
    assert status == 1 and "Rows in both training and evaluation: 1\n" in output
    assert f"{held_out}, line 2 is also {tmp_path}/train.jsonl, line 4" in output
