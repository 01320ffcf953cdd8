"""An error between two updates costs none of the finished steps."""

import contextlib
import resource
import sys

import httpx
import pytest

import rlhf
from rlhf.cli import main
from tests.support.checkpoints import USER_CODE, saved_steps, wait_until
from tests.support.models import weights_of
from tests.support.runs import (
    REWARDS,
    ROOT,
    command,
    finish,
    free_port,
    live_settings,
    merge,
    read_rows,
    start,
    train,
    write_recipe,
)

pytestmark = pytest.mark.integration


@pytest.fixture
def raising(tiny, tmp_path):
    return live_settings(tiny(), tmp_path, train={"steps": 9}, rewards=[{"function": f"{USER_CODE}:raises_at_step_8"}])


def test_a_reward_function_raises_at_step_8(raising, tmp_path):
    with pytest.raises(rlhf.RunError, match="the first error"):
        train(raising)
    assert saved_steps(tmp_path / "run") == [7]
    mended = merge(raising, {"rewards": [{"function": f"{REWARDS}:low_words"}]})
    train(mended)
    train(merge(mended, {"output_dir": str(tmp_path / "whole")}))
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "whole/model"))


def test_all_ranks_save_and_the_error_is_printed_once_and_last(raising, tmp_path):
    path = write_recipe(tmp_path / "recipe.yaml", raising)
    status, output = finish(start(command("train", path, "--gpus", 2), env={"PYTHONPATH": str(ROOT)}))
    assert status == 1 and output.count("error: the reward") == 1 and "Connection" not in output, output
    assert "Saved after step 7" in output and "the first error" in output.splitlines()[-1]
    assert saved_steps(tmp_path / "run") == [7]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).is_success


def test_a_service_stays_down(tiny, tmp_path):
    port = free_port()
    server = start([sys.executable, "-m", "reward_server", "--verifiers=format", "--workers=1", f"--port={port}"])
    try:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), server)
        rewards = [
            {"function": f"{USER_CODE}:kills_at_step_3", "options": {"pid": server.pid}},
            {"verifier": "format", "url": f"http://127.0.0.1:{port}", "timeout": 5},
        ]
        with pytest.raises(rlhf.RunError, match=str(port)):
            train(live_settings(tiny(), tmp_path, rewards=rewards))
    finally:
        server.kill()
        finish(server)
    finished = len(read_rows(tmp_path / "run/metrics.jsonl"))
    assert finished in (2, 3) and saved_steps(tmp_path / "run") == [finished]  # step 3's verdicts may have been in


def train_with_files_of_at_most(size, path):
    """Writes fail part-way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        return main(["train", path])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("checkpoint_fits", [True, False])
def test_no_room_for_the_rollouts_is_one_line(tiny, tmp_path, capsys, checkpoint_fits):
    model = {"lora": {"rank": 1, "target_modules": ["q_proj"]}} if checkpoint_fits else {}
    settings, run = merge(live_settings(tiny(), tmp_path, train={"steps": 12}), {"model": model}), tmp_path / "run"
    capsys.readouterr()
    assert train_with_files_of_at_most(40_000, write_recipe(tmp_path / "recipe.yaml", settings)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {run}/rollouts.jsonl could not be written: File too large.")
    assert ("were not saved" in line) != checkpoint_fits
    steps = len(read_rows(run / "metrics.jsonl"))
    assert len(read_rows(run / "rollouts.jsonl")) == 16 * (steps - 1) > 0
    assert saved_steps(run) == [steps] * checkpoint_fits
    assert [row["step"] for row in train(settings)] == list(range(1, 13))


def test_no_room_for_the_model_is_one_line(tiny, tmp_path, capsys):
    settings = merge(live_settings(tiny(), tmp_path, train={"steps": 1}), {"model": {"lora": {"rank": 1}}})
    capsys.readouterr()
    assert train_with_files_of_at_most(40_000, write_recipe(tmp_path / "recipe.yaml", settings)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "run/model could not be written" in line and not list(tmp_path.glob("run/model*"))
    assert len(train(settings)) == 1 and (tmp_path / "run/model/adapter").exists()
