"""Run by the launcher on two ranks: the checkpoint of step 3 is written, and rank 1 fails in that of step 6."""

import errno
import os
import signal
import sys

import rlhf
from rlhf.trainer import background_snapshots, snapshot
from tests.support.checkpoints import eventually


def write_file(tensors, path):
    if os.environ["RANK"] == "1" and "step-000006" in str(path):
        if os.environ["FAULT"] == "killed":
            eventually((path.parents[3] / "rank-0-waits").exists)
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return snapshot.write_file(tensors, path)


def wait_for_the_write(event):
    """Keep rank 0 from sending any command until the draft is published or deleted."""
    if event.step == 7:
        (event.folder / "rank-0-waits").touch()
    eventually(lambda: not any(event.folder.glob("checkpoints/*.partial")))


snapshot.FILE_BYTES = 2**15
background_snapshots.write_file = write_file
try:
    rlhf.train(rlhf.load_recipe(sys.argv[-1]), callbacks=wait_for_the_write)
except rlhf.RunError as error:
    print(error, flush=True)
