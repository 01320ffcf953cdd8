"""`benchmarks/table.py`, which `make benchmark` runs, on tiny models and inputs."""

import importlib
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT, finish, read_rows, start
from tests.support.vllm_servers import PROGRAM


def benchmark(results, *arguments):
    command = [sys.executable, "benchmarks/table.py", "--tiny", "--steps", "1", "--results", str(results)]
    return finish(start([*command, *map(str, arguments)]))


def table_in(text):
    """Return the cells of each line of a Markdown table, without its header."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")][2:]


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("table_inputs")


def test_inputs_have_the_stated_tokens_and_follow_the_seed(inputs, tmp_path):
    tokenizer, size = inputs.make_tokenizer(1024), inputs.Size(count=4, prompt=64, response=32)

    def written(write, seed, *arguments):
        return read_rows(Path(write(inputs.Case(size, "unread", tmp_path, seed, 1), *arguments)))

    def length(chat, **options):
        return len(tokenizer.apply_chat_template(chat, **options)["input_ids"])

    prompts, rows = written(inputs.write_prompts, 0, 1), written(inputs.write_examples, 0, "sft", 1)
    assert [length(row["prompt"], add_generation_prompt=True) for row in prompts] == [64] * 4
    # TRL's packed step is sized from this sum.
    assert sum(length(row["prompt"] + row["completion"]) for row in rows) == 4 * (64 + 32)
    assert written(inputs.write_prompts, 0, 1) == prompts != written(inputs.write_prompts, 1, 1)
    assert written(inputs.write_examples, 0, "sft", 1) == rows != written(inputs.write_examples, 1, "sft", 1)


@pytest.mark.slow
@pytest.mark.integration
def test_both_sides_do_the_same_work_and_the_page_gets_their_ratio(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    page.write_text("Before\n<!-- table begins -->\nAn old table\n<!-- table ends -->\nAfter\n")
    flags = ["--rows", "rl-short", "--sizes", "small"]
    status, output = benchmark(results, *flags)
    assert status == 0, output
    ours, theirs = recorded = read_rows(results)
    for side in recorded:
        [step] = side["steps"]
        assert 2 * 8 * 7 < step["tokens/response"] <= 2 * 8 * 8  # a response may end early
    [line] = table_in(output)
    assert line[1] == "2 × 8 samples of 32 + 8 tokens"
    assert float(line[-1].removesuffix("×")) == pytest.approx(theirs["seconds"] / ours["seconds"], abs=0.006)

    status, output = benchmark(results, *flags, "--page", page)
    assert status == 0 and read_rows(results) == recorded, output
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "An old table" not in text
    first, *others = table_in(text)
    assert first == line and {cells[2] for cells in others} == {"not measured"}


@pytest.mark.slow
@pytest.mark.vllm
def test_every_row_runs(tmp_path):
    status, output = benchmark(tmp_path / "results.jsonl", "--sizes", "small", "--vllm", PROGRAM)
    assert status == 0, output
    without_ratio = [cells for cells in table_in(output) if not cells[-1]]
    assert [cells[0] for cells in without_ratio] == ["RL step on vLLM, in step", "RL step on vLLM, asynchronous"]
    assert all(cells[2].endswith("s") for cells in table_in(output))
