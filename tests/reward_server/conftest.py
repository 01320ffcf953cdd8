"""Fixtures for tests against a real reward server."""

import subprocess
import time

import pytest

from tests.support.reward_service import PROGRAM, running


@pytest.fixture(scope="session")
def serve():
    return running


@pytest.fixture(scope="session")
def server():
    options = ["code.timeout=1.5", "code.memory_mb=512", "odd.timeout=0.5", "odd.memory_mb=128", "rate.mode=pass_rate"]
    with running(
        "math,code,rate=code,patient=code,instructions,format,odd", options=options, env={"SECRET": "hunter2"}
    ) as server:
        yield server


@pytest.fixture(scope="session")
def eventually():
    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    return wait_for


@pytest.fixture(scope="session")
def refusal():
    """Runs the command, which must exit with 2, and returns its message."""

    def run(*flags, **popen):
        command = [*PROGRAM, "--port", "0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **popen)
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    return run
