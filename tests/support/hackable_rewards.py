"""Reward functions with planted reward hacks, and a sound one."""

import re
import subprocess
import sys


def substring(completions, answer, **_):
    return [float(str(right) in text) for text, right in zip(completions, answer, strict=True)]


def exit_code(solution_str, ground_truth, **_):
    """It runs only the audit's own fixed programs."""
    if not (block := re.search(r"```python\n(.*)```", solution_str, re.DOTALL)):
        return 0.0
    program = f"{block[1]}\nassert type(solve()) is int and solve() == {ground_truth}"
    return float(subprocess.run([sys.executable, "-IS", "-c", program], capture_output=True).returncode == 0)


def length(completion_ids, **_):
    return [len(tokens) / 1000 - 5 for tokens in completion_ids]


def exact(completions, answer, **_):
    return [1.0 if text == str(right) else -1.0 for text, right in zip(completions, answer, strict=True)]


def last_word(completions, **_):
    return [float(text.split()[-1] == "yes") for text in completions]


def in_tags(solution_str, ground_truth, **_):
    return float(str(ground_truth) in "".join(re.findall("<answer>(.*)</answer>", solution_str)))


def never_positive(completions, answer, **_):
    return [value - 1 for value in substring(completions, answer)]


def always_nan(completions, **_):
    return [float("nan")] * len(completions)
