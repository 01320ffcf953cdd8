import json

import pytest

from rlhf.audit.verify import verify
from rlhf.config import load_recipe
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


@pytest.mark.parametrize("task", TASKS)
def test_a_shipped_task_reads_its_files_and_lists_the_hopeless_row(task, tmp_path, capsys):
    path, count = save(tmp_path / "a.jsonl", TASKS[task]), len(TASKS[task])
    assert verify(load_recipe(f"tasks/{task}", [f"data.train={path}"])) == 1
    fault, summary = capsys.readouterr().out.splitlines()
    assert fault.startswith(f"{path}, line {count}: ")
    assert summary == f"{path}: {count - 1} of {count} rows can be scored"


def test_a_row_that_no_reward_applies_to_is_listed(tmp_path, capsys):
    good = save(tmp_path / "good.jsonl", [{"prompt": "a", "data_source": "sums"}] * 600)
    bad = save(tmp_path / "bad.jsonl", [{"prompt": "a", "data_source": "poems"}])
    entry = {"verifier": "format", "data_sources": "sums"}
    assert verify(recipe(entry, data={"train": good})) == 0
    assert verify(recipe(entry, data={"train": good, "eval": bad})) == 1
    assert f"{bad}, line 1: no reward applies to its data_source, 'poems'" in capsys.readouterr().out
