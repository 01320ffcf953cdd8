"""Child processes end with their parent, and take their own children along."""

import signal
import subprocess
import sys

import psutil
import pytest

from rlhf.runtime.processes import ChildProcess
from tests.support.processes import alive
from tests.support.scoring import eventually

WITH_A_CHILD = ["sh", "-c", "sleep 60 & echo $$ $!; wait"]
PARENT = f"""
import time
from rlhf.runtime.processes import ChildProcess
child = ChildProcess({WITH_A_CHILD})
time.sleep(60)
"""


def family_of(process):
    return [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]


def test_a_child_and_its_children_end_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        family = family_of(parent)
        assert len(alive(family)) == 2
        parent.kill()
    eventually(lambda: not alive(family), 10)


@pytest.mark.parametrize(("grace", "ended_by"), [(0, signal.SIGKILL), (5, signal.SIGTERM)])
def test_stopping_a_child_ends_its_children_too(grace, ended_by):
    child = ChildProcess(WITH_A_CHILD, stdout=subprocess.PIPE)
    with child.process.stdout:
        family = family_of(child.process)
    child.stop(grace)
    child.stop(grace)
    assert child.process.returncode == -ended_by
    eventually(lambda: not alive(family), 10)


def test_a_command_that_cannot_start_leaves_no_process(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(FileNotFoundError):
        ChildProcess([str(tmp_path / "missing")])
    assert psutil.Process().children() == before
