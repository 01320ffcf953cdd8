"""Reward functions that use signals, hang or die."""

import os
import signal
import time
from pathlib import Path


def alarmed(completions, **_):
    """As functions that guard `math_verify` do, it turns any failure into 0."""
    try:
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
    except ValueError:
        return [0.0] * len(completions)
    return [1.0] * len(completions)


async def alarmed_async(completions):
    return alarmed(completions)


def with_math_verify(completions, answer, **_):
    from math_verify import parse, verify

    def score(text, right):
        try:
            return float(verify(parse(f"${right}$"), parse(f"${sum(map(ord, text)) % 2 + 6}$")))
        except Exception:
            return 0.0

    return list(map(score, completions, answer))


def moody(solution_str, **_):
    if solution_str == "hang":
        time.sleep(600)
    if solution_str == "die":
        os._exit(0)
    return float(solution_str)


def dying(completions, log):
    with Path(log).open("a") as file:
        print(len(completions), file=file)
    os._exit(0)


def batched(completions, log_extra, log_metric):
    log_extra("pid", [os.getpid()] * len(completions))
    log_metric("size", len(completions))
    return list(map(moody, completions))
