"""A rank that dies or freezes is named, and the run ends."""

import os
import signal
import time

import pytest

from tests.support.checkpoints import assert_all_gone, rank_of, saved_steps, start_stalled
from tests.support.runs import command, finish, launcher

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(("ranks", "lost"), [(2, 1), pytest.param(3, 0, marks=pytest.mark.slow)])
def test_a_killed_rank(stalling, tmp_path, ranks, lost):
    process, _, family = start_stalled(launcher(ranks, "rlhf.train", stalling[1]), tmp_path)
    victim = rank_of(family, lost)
    victim.kill()
    status, output = finish(process, 120)
    assert status != 0 and output.count("error:") == 1 and "Traceback" not in output, output
    assert f"rank {lost} (process {victim.pid} on" in output and "died without a message" in output
    assert_all_gone(family)


@pytest.mark.parametrize(("ranks", "lost"), [(2, 1), *(pytest.param(3, k, marks=pytest.mark.slow) for k in (0, 2))])
def test_a_frozen_rank(stalling, tmp_path, ranks, lost):
    arguments = command("train", stalling[1], "--gpus", ranks)
    process, _, family = start_stalled(arguments, tmp_path, env={"RLHF_RANK_TIMEOUT": "6"})
    victim = rank_of(family, lost)
    victim.suspend()
    status, output = finish(process, 120)
    assert status == 1 and output.count("error:") == 1 and "Traceback" not in output, output
    assert f"rank {lost} (process {victim.pid} on" in output and "has not answered for 6 s" in output
    assert_all_gone(family)


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_goes_on(stalling, tmp_path):
    arguments = command("train", stalling[1], "--gpus", 2)
    process, _, _ = start_stalled(arguments, tmp_path, env={"RLHF_RANK_TIMEOUT": "6"})
    for number, seconds in ((signal.SIGSTOP, 8), (signal.SIGCONT, 2), (signal.SIGINT, 0)):  # Ctrl-Z, fg and Ctrl-C
        os.killpg(process.pid, number)
        time.sleep(seconds)
    status, output = finish(process, 120)
    assert status == 130 and saved_steps(tmp_path / "run") == [2], output
