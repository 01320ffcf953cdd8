"""Runs that hang at a known place, so that a test can signal them there."""

import time

import psutil

from tests.support.processes import alive
from tests.support.runs import ROOT, start

USER_CODE = ROOT / "tests/runs/user_code.py"


def wait_until(condition, process, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def start_stalled(arguments, folder, env=None, **options):
    """The run hangs in a reward function at step 3. Returns its process, rank 0's, and all its descendants."""
    flag = folder / "stall"
    flag.touch()
    process = start(arguments, env={"STALL": str(flag), **(env or {})}, **options)
    wait_until(flag.read_text, process)
    return process, psutil.Process(int(flag.read_text())), psutil.Process(process.pid).children(recursive=True)


def assert_all_gone(processes):
    psutil.wait_procs(alive(processes), timeout=20)
    assert not alive(processes)


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").glob("*"))


def rank_of(family, number):
    launched = [process for process in family if "deepspeed.launcher.launch" in process.parent().cmdline()]
    return next(process for process in launched if process.environ()["RANK"] == str(number))
