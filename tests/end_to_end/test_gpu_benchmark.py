import re
import sys

import pytest

from tests.support.runs import finish, read_rows, start
from tests.support.vllm_servers import PROGRAM


def benchmark(results, *arguments):
    command = [sys.executable, "benchmarks/gpu.py", "--small", "--steps", "1", "--results", str(results), *arguments]
    return finish(start(command))


def timed_steps(results):
    """The one timed step of each side that was measured."""
    measured = (result for result in read_rows(results) if "steps" in result)
    return {(result["job"]["row"], result["job"]["side"]): result["steps"][1] for result in measured}


@pytest.mark.integration
def test_the_gpu_benchmark_runs_at_its_small_size(tmp_path):
    results = tmp_path / "results.jsonl"
    status, output = benchmark(results, "--rows", "shared,step-local")
    assert status == 0, output
    steps = timed_steps(results)
    assert steps["shared", "plain"]["tokens"] == steps["shared", "rlhf"]["tokens"] == 2 * 8 * (32 + 28)
    for side in ("trl", "rlhf"):
        step = steps["step-local", side]
        assert 2 * 8 * 3 < step["tokens"] <= 2 * 8 * 4  # a response may end early
        assert step["generate"] > 0 and step["train"] > 0
    for row, baseline, goal in (("shared", "plain", "3.30x"), ("step-local", "trl", "6.00x")):
        theirs, ours = (steps[row, side]["tokens"] / steps[row, side]["seconds"] for side in (baseline, "rlhf"))
        assert re.search(rf"^{row}: {ours / theirs:.2f}x .* goal .* {goal}$", output, re.MULTILINE), output

    recorded = results.read_text()
    status, again = benchmark(results, "--rows", "shared,step-local")
    assert status == 0 and results.read_text() == recorded
    assert again.splitlines()[-2:] == output.splitlines()[-2:]


@pytest.mark.slow
@pytest.mark.integration
def test_a_side_that_fails_is_reported_and_the_rest_go_on(tmp_path):
    results, overrides = tmp_path / "results.jsonl", ["rollout.vllm.program=no-such-program", "train.zero_stage=3"]
    status, output = benchmark(results, "--rows", "step-vllm,lora", "--no-baselines", *overrides)
    assert status == 1 and re.search(r"^step-vllm +rlhf +failed: .*no-such-program", output, re.MULTILINE), output
    assert list(timed_steps(results)) == [("lora", "rlhf")]
    assert "ZeRO-3" in (tmp_path / "results-lora-rlhf.log").read_text()


@pytest.mark.integration
def test_a_side_is_stopped_at_its_limit_and_tried_again_last(tmp_path):
    results = tmp_path / "results.jsonl"
    for rows in ("lora", "lora,gpt-oss"):
        status, output = benchmark(results, "--rows", rows, "--limit", "0.001")
        assert status == 1 and "failed: not done after" in output
    assert [result["job"]["row"] for result in read_rows(results)] == ["lora", "gpt-oss", "lora"]


@pytest.mark.slow
def test_every_row_runs(tmp_path):
    status, output = benchmark(tmp_path / "results.jsonl", f"rollout.vllm.program={PROGRAM}")
    assert status == 0, output
    assert sum(side == "rlhf" for _, side in timed_steps(tmp_path / "results.jsonl")) == 9
