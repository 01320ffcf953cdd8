"""A user's verifier that does what the response says."""

import os
import signal
import subprocess
import time
from pathlib import Path

from reward_server import InvalidReference


def verify(response, reference, metadata, bonus=0):
    match response:
        case "spin":
            while True:
                pass
        case "sleep":
            subprocess.run(["sleep", "600"], check=False)
        case "crash":
            os.abort()
        case "crash once" if not Path(reference).exists():
            Path(reference).touch()
            os.abort()
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        case "exit":
            raise SystemExit
        case "eat":
            return len([bytearray(2**24) for _ in range(2**10)])
        case "raise":
            raise KeyError("oops")
        case "bad data":
            raise InvalidReference("no such row")
        case "nan":
            return float("nan")
        case "none":
            return None
        case "hold":
            Path(reference).touch()
            while Path(reference).exists():
                time.sleep(0.01)
    return len(response) + bonus, str(metadata.get("note", ""))
