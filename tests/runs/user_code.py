"""Reward functions that fail in the ways that users' do."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.rewards import low_words, stalls_at_step_3


def stalls(completions, **_):
    Path(os.environ["STALL"]).touch()
    time.sleep(600)


def stalls_in_a_thread_of_its_own(completions, trainer_state, **_):
    """As a function does that asks a judge from a pool of threads."""
    return ThreadPoolExecutor(1).submit(stalls_at_step_3, completions, trainer_state).result()


def raises_at_step_8(completions, trainer_state, **_):
    if trainer_state.global_step == 7:
        raise ZeroDivisionError("the first error")
    return low_words(completions)


def kills_at_step_3(completions, trainer_state, pid, **_):
    if trainer_state.global_step == 2:
        os.killpg(pid, signal.SIGKILL)
    return low_words(completions)
