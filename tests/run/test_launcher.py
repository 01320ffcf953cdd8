"""`--gpus N`, and how ranks end with what started them."""

from tests.run.rig import assert_all_gone, start_stalled
from tests.support.runs import command, finish


def test_sigterm(stalling, tmp_path):
    process, _, family = start_stalled(command("train", stalling[1], "--gpus", 2), tmp_path)
    process.terminate()
    status, output = finish(process, 120)
    assert status == 143 and "Stopped after step 2" in output
    assert_all_gone(family)
