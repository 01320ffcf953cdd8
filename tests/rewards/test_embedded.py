import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rlhf.rewards import Scorer
from rlhf.runtime.errors import InputError
from tests.support.processes import alive
from tests.support.scoring import ECHO, eventually, recipe, rewards, sample

TRAINER = """
import signal, sys
from rlhf.rewards import Scorer
from tests.support.processes import alive
from tests.support.scoring import ECHO, recipe, rewards
signal.signal(signal.SIGINT, lambda *_: None)
with Scorer(recipe({"verifier": ECHO})) as scorer:
    for line in sys.stdin:
        print(rewards(scorer, [line]), flush=True)
"""


def test_one_server_serves_every_entry_and_comes_back_if_it_dies():
    entries = [{"verifier": ECHO, "weight": 0.5}, {"verifier": ECHO, "options": {"scale": 10}}]
    before = set(psutil.Process().children())
    with Scorer(recipe(*entries)) as scorer:
        [server] = set(psutil.Process().children()) - before
        one = sample(2)
        scorer.finish([one], 1)
        assert (one.reward, one.rewards) == (21, {"echo": 2, "echo_2": 20})
        family = [server, *server.children(recursive=True)]
        server.kill()
        assert rewards(scorer, [4]) == [42]
        [server] = set(psutil.Process().children()) - before
        family += [server, *server.children(recursive=True)]
    eventually(lambda: not alive(family))


def test_the_server_outlives_ctrl_c_but_not_the_trainer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", TRAINER], cwd=root, start_new_session=True, **pipes) as trainer:
        trainer.stdin.write("1\n")
        assert trainer.stdout.readline() == "[1.0]\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.killpg(trainer.pid, signal.SIGINT)
        trainer.stdin.write("2\n")
        assert trainer.stdout.readline() == "[2.0]\n"
        assert family and alive(family) == family
        trainer.kill()
    eventually(lambda: not alive(family))


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"verifier": "maths"}, "verifier=maths is unknown"), ({"verifier": ECHO, "options": {"skale": 1}}, "echo.skale")],
)
def test_a_server_that_cannot_start_says_why(entry, message):
    with pytest.raises(InputError, match=message):
        Scorer(recipe(entry)).__enter__()
