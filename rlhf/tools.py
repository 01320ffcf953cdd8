"""Tools that a recipe can name in `rollout.environment.tools`, as `rlhf.tools:calculator` and `rlhf.tools:python`.

The model reads a tool's docstring, so rewording one changes the prompts of a run.
"""

import ast
import atexit
import functools
import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import httpx

from rlhf.config.rewards import RewardConfig
from rlhf.rewards.embedded import EmbeddedServer
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import untimed

MAX_BITS = 4096
MAX_EXPRESSION_LENGTH = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_starting = threading.Lock()


def calculator(expression: str) -> str:
    """Evaluates arithmetic.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (17 + 4) * 3.5
    """
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"the expression is over {MAX_EXPRESSION_LENGTH} characters long")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def python(code: str) -> str:
    """Runs a Python program for up to 10 seconds, with no network, and returns what it prints.

    Args:
        code: The whole program. Nothing is kept between calls.
    """
    try:
        with ExitStack() as stack:
            with untimed():  # waiting for a free worker does not count against the tool's time limit
                with _starting:
                    client, workers = _sandbox()
                stack.enter_context(workers)
            reply = client.post("/run_code", json={"code": code, "language": "python"})
        run = reply.raise_for_status().json()["run_result"]
    except (InputError, httpx.HTTPError) as error:
        raise RunError(f"the sandbox is not working: {error}") from None
    if run is None:
        raise RunError(f"the sandbox is not working: {reply.json()['message']}")
    return run["stdout"] + run["stderr"] + ("\nThe time ran out." if run["status"] == "TimeLimitExceeded" else "")


def _evaluate(node: ast.expr) -> Fraction:
    """Evaluate an arithmetic syntax tree exactly. Raise ValueError for any other syntax, or too large a result."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            bits = max(first.numerator.bit_length(), first.denominator.bit_length())
            if bits * (abs(second) if isinstance(operation, ast.Pow) else 1) > MAX_BITS:
                raise ValueError("the result is too large")
            return Fraction(_OPERATORS[type(operation)](first, second))
    raise ValueError("only numbers, brackets and + - * / // % ** are allowed")


@functools.cache
def _sandbox() -> tuple[httpx.Client, threading.Semaphore]:
    """Start a reward server with the code verifier, once. Return its client, and a semaphore of its workers.

    The server ends with this process.
    """
    server = EmbeddedServer({"code": RewardConfig(verifier="code")})
    atexit.register(server.close)
    server.wait_until_ready()
    headers = {"Authorization": f"Bearer {server.token}"}
    client = httpx.Client(base_url=server.url, headers=headers, timeout=None, trust_env=False)
    return client, threading.Semaphore(server.workers)
