"""A run with an environment leaves its process as it found it."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from rlhf.episodes.patches import patched_process
from tests.support.runs import ROOT, live_settings
from tests.support.samples import recipe

PROGRAM = """
import gc, json, logging, os, random, resource, signal, sys, threading
import numpy, psutil, torch, transformers
import rlhf, rlhf.jobs

def state():
    loggers = logging.root.manager.loggerDict.items()
    return {
        **{f"{module.__name__}.{name}": value for module in (random, numpy.random, signal) for name, value in vars(module).items()},
        **{f"handler of {number}": signal.getsignal(number) for number in signal.valid_signals()},
        **{f"variable {name}": value for name, value in os.environ.items()},
        **{f"logger {name}": (one.level, list(one.handlers)) for name, one in loggers if isinstance(one, logging.Logger)},
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "random state": (random.getstate(), numpy.random.get_state()[1].tobytes()),
        "limits": (resource.getrlimit(resource.RLIMIT_NOFILE), sys.getrecursionlimit(), sys.getswitchinterval()),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()),
        "progress bars": transformers.logging.is_progress_bar_enabled(),
        "folder": os.getcwd(),
        "children": psutil.Process().children(recursive=True),
        "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith(("reward", "environ"))],
    }

before = state()
for settings in json.loads(sys.argv[1]):
    try:
        rlhf.train(settings)
    except rlhf.InputError as error:
        print("refused:", error)
after = state()
names = before.keys() | {name for name in after if name.startswith("variable")}  # a library may add loggers
print(json.dumps(sorted(name for name in names if before.get(name) != after.get(name))))
"""  # noqa: E501


@pytest.mark.integration
def test_runs_with_an_environment_an_agent_and_a_mistake_change_nothing(tiny, tmp_path):
    environments = {
        "class": {"factory": "tests.support.environments:Secret"},
        "agent": {"agent": "tests.support.agents:in_parallel"},
        "mistake": {"factory": "tests.support.environments:Missing"},
    }
    keys = {"rewards": [{"verifier": "format"}], "train": {"steps": 1}}
    runs = [
        live_settings(tiny(), tmp_path, name, rollout={"environment": environment}, **keys)
        for name, environment in environments.items()
    ]
    variables = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(runs)]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("refused:") == 1 and "defines no 'Missing'" in done.stdout
    assert json.loads(done.stdout.splitlines()[-1]) == []


def test_patches_stay_until_the_last_of_two_overlapping_runs_has_ended():
    config = recipe(rollout={"environment": {"factory": "game.py:Game"}}).rollout.environment
    originals = random.choice, signal.alarm
    first, second = patched_process(config), patched_process(config)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert random.choice is not originals[0] and signal.alarm is not originals[1]
    assert (random.choice, signal.alarm) == originals
