"""A process reward: each equation in a response, such as `3 + 4 = 8`, loses a point where it ends if it is wrong."""

import math
import re

EQUATION = re.compile(r"\b(\d{1,9}) *([+*×]) *(\d{1,9}) *= *(\d{1,18})\b")


def equations(completions, **kwargs):
    return [{"score": 0.0, "steps": steps_of(text)} for text in completions]


def steps_of(response):
    steps = []
    for match in EQUATION.finditer(response):
        operands = int(match[1]), int(match[3])
        is_right = int(match[4]) == (sum(operands) if match[2] == "+" else math.prod(operands))
        steps.append([match.end(), 0.0 if is_right else -1.0])  # a point for a right one would pay for padding
    return steps
