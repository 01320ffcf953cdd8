"""`--gpus N`, and how ranks end with what started them."""

import json
import os
import pty
import re
import signal
import sys
import time

import psutil
import pytest

from rlhf.cli import main
from rlhf.runtime.launcher import _choose_devices, _supervise
from tests.support.checkpoints import USER_CODE, assert_all_gone, rank_of, saved_steps, start_stalled, wait_until
from tests.support.runs import ROOT, command, finish, launcher, live_settings, read_rows, start, train, write_recipe

pytestmark = pytest.mark.integration

STOPPED = "Stopped after step 2. The same command resumes."
HANGS_UP = ["env", "--default-signal=HUP"]  # even if the suite runs under nohup
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), pytest.param(signal.SIGHUP, os.killpg, marks=slow)],
    ids=["SIGTERM to the supervisor", "SIGHUP to its group"],
)
def test_the_supervisor_waits_for_the_checkpoint_and_leaves_no_rank(stalling, tmp_path, number, send):
    process, _, family = start_stalled([*HANGS_UP, *command("train", stalling[1], "--gpus", 2)], tmp_path)
    ranks = [rank_of(family, rank) for rank in range(2)]
    send(process.pid, number)
    assert process.wait(120) == 128 + number
    assert saved_steps(tmp_path / "run") == [2] and not any(rank.is_running() for rank in ranks)
    output = finish(process)[1]
    assert re.search(r"2 \w+ ranks", output) and output.splitlines()[-1] == STOPPED
    assert_all_gone(family)
    assert [row["step"] for row in train(stalling[0])] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "start_and_signal",
    [
        lambda path: (launcher(2, "rlhf.train", path), signal.SIGTERM),
        pytest.param(lambda path: (command("train", path, "--gpus", 1), signal.SIGKILL), marks=slow),
    ],
    ids=["deepspeed", "the supervisor"],
)
def test_ranks_save_and_stop_when_the_users_process_has_gone(stalling, tmp_path, start_and_signal):
    arguments, number = start_and_signal(stalling[1])
    process, _, family = start_stalled(arguments, tmp_path)
    process.send_signal(number)
    status, output = finish(process, 120)
    assert status == -number and STOPPED in output and saved_steps(tmp_path / "run") == [2]
    assert_all_gone(family)


def test_the_supervisor_waits_although_a_plugin_has_started_a_thread_in_it(stalling, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("import threading, time\nthreading.Thread(target=time.sleep, args=[900], daemon=True).start()\n")
    arguments = command("train", stalling[1], f"algorithm.plugin={plugin}", "--gpus", 1)
    process, _, family = start_stalled(arguments, tmp_path)
    process.terminate()
    assert process.wait(120) == 143 and saved_steps(tmp_path / "run") == [2]
    finish(process)
    assert_all_gone(family)


def start_in_a_terminal(arguments, **variables):
    window, terminal = pty.openpty()
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "TERM": "xterm"} | variables
    process = psutil.Popen(
        [*HANGS_UP, "setsid", "--ctty", *arguments],
        env=environment,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    return process, window


@slow
def test_ctrl_c_ends_an_evaluation_on_two_ranks_quietly(tiny, tmp_path):
    flag = tmp_path / "stall"
    settings = live_settings(tiny(), tmp_path, rewards=[{"function": f"{USER_CODE}:stalls"}])
    arguments = ["eval", write_recipe(tmp_path / "recipe.yaml", settings), f"data.eval={tmp_path}/prompts.jsonl"]
    process, window = start_in_a_terminal(command(*arguments, "--gpus", 2), STALL=str(flag), PYTHONPATH=str(ROOT))
    wait_until(flag.exists, process)
    family = process.children(recursive=True)
    os.write(window, b"\x03")
    assert process.wait(120) == 128 + signal.SIGINT
    assert os.read(window, 2**16).replace(b"\x1b[?25h", b"") == b"^C"
    os.close(window)
    assert_all_gone(family)


def test_a_closed_terminal_costs_no_step(tiny, tmp_path):
    """It sends SIGHUP, and from then on every write to it fails."""
    path = write_recipe(tmp_path / "recipe.yaml", live_settings(tiny(), tmp_path, train={"steps": 10**6}))
    process, window = start_in_a_terminal(command("train", path))
    shown = b""
    while b"entropy" not in shown:
        shown += os.read(window, 4096)
    os.close(window)
    assert process.wait(120) == 128 + signal.SIGHUP
    assert saved_steps(tmp_path / "run")[-1] == read_rows(tmp_path / "run/metrics.jsonl")[-1]["step"]


@slow
def test_under_nohup_a_hangup_changes_nothing(stalling, tmp_path):
    process, _, _ = start_stalled(["nohup", *command("train", stalling[1], "--gpus", 1)], tmp_path)
    os.killpg(process.pid, signal.SIGHUP)
    time.sleep(2)
    process.terminate()
    assert finish(process, 120)[0] == 128 + signal.SIGTERM and saved_steps(tmp_path / "run") == [2]


@slow
def test_a_thread_that_hangs_in_a_users_function_does_not_keep_the_process(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, rewards=[{"function": f"{USER_CODE}:stalls_in_a_thread_of_its_own"}])
    path = write_recipe(tmp_path / "recipe.yaml", settings)
    process, _, _ = start_stalled(command("train", path), tmp_path, env={"PYTHONPATH": str(ROOT)})
    process.terminate()
    status, output = finish(process, 120)
    assert (status, output.splitlines()[-1]) == (143, STOPPED)


@pytest.mark.slow
@pytest.mark.vllm
def test_on_vllm_a_hung_reward_function_does_not_keep_a_python_program(stalling, tmp_path):
    from tests.support.vllm_servers import PROGRAM, SMALL, write_model

    program = "import rlhf, json, sys; rlhf.train(rlhf.load_recipe(sys.argv[1], sys.argv[2:]))"
    servers = json.dumps({"program": str(PROGRAM), "args": list(SMALL)})
    overrides = ["rollout.engine=vllm", f"rollout.vllm={servers}", f"model.name={write_model(tmp_path / 'model')}"]
    process, _, family = start_stalled([sys.executable, "-c", program, stalling[1], *overrides], tmp_path)
    process.terminate()
    assert STOPPED in finish(process, 120)[1] and saved_steps(tmp_path / "run") == [2]
    assert_all_gone(family)


@slow
def test_a_signal_before_the_first_rank_ends_the_supervisor(stalling):
    process = start(command("train", stalling[1], "--gpus", 2))
    wait_until(psutil.Process(process.pid).children, process)
    family = psutil.Process(process.pid).children()
    process.terminate()
    assert finish(process, 60) == (143, "")
    assert_all_gone(family)


@slow
def test_eval_runs_on_the_supervisors_ranks(tiny, tmp_path):
    path = write_recipe(tmp_path / "recipe.yaml", live_settings(tiny(), tmp_path))
    status, output = finish(start(command("eval", path, "--gpus", 2, f"data.eval={tmp_path}/prompts.jsonl")))
    assert status == 0 and output.count("The figures are in") == 1, output
    assert [each["prompts"] for each in json.loads((tmp_path / "run/eval.json").read_text())["sets"].values()] == [11]


def test_a_mistake_is_reported_before_any_rank_starts(capsys):
    assert main(["train", "quickstart", "--gpus", "3", "train.sequence_parallel=2"]) == 2
    assert "does not divide the number of ranks, 3" in capsys.readouterr().err
    for flags, words in (
        ("--gpus 0", "at least 1"),
        ("--gpus two", "at least 1"),
        ("--nodes 2 --master-addr first", "go with --gpus"),
        ("--gpus 1 --nodes 2", "needs --master-addr"),
        ("--gpus 1 --nodes 2 --master-addr first --node-rank 2", "below --nodes"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["train", "quickstart", *flags.split()])
        assert words in capsys.readouterr().err


def test_ranks_get_the_gpus_that_the_user_made_visible(monkeypatch):
    monkeypatch.setattr("rlhf.runtime.launcher._count_gpus", lambda: 3)
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-7a,2")
    assert _choose_devices(2) == ("cuda", ["5", "GPU-7a"])
    with pytest.raises(ValueError, match="--gpus 4, but PyTorch sees 3 GPUs under CUDA_VISIBLE_DEVICES"):
        _choose_devices(4)


def test_a_command_that_the_launcher_ran_is_not_taken_for_a_dead_rank():
    """Once a rank is dead, the supervisor kills any that is suspended."""
    script = "sleep 0.5; RANK=0 LOCAL_RANK=0 sleep 1 & sleep 0.3; kill -STOP $!; sleep 0.5; kill -CONT $!; wait $!"
    assert _supervise(psutil.Popen(["sh", "-c", script])) == 0
