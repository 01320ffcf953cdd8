"""What a multi-turn environment is, and the limits that it runs under."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rlhf.samples import Message, Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """An environment's answer to one assistant turn."""

    content: str | list[Message] = ""  # text is a user message; not shown to the model once `done`
    done: bool = False
    reward: float | None = 0.0  # added to the sample's reward; None leaves the sample unscored
    mask_sample: bool = False  # keep the sample in its group's baseline, but out of the loss
    invalid_tool_call: bool = False


class Environment(Protocol):
    """One is made for each sample. Its methods run on threads, beside those of other samples."""

    def reset(self, prompt: Prompt) -> str | list[Message] | None:
        """Returns what the model sees first, or None for the prompt as it is."""

    def step(self, message: str) -> Reply:
        """`message` is the assistant's turn, without its end token."""


def call_with_timeout(function: Callable[[], T], seconds: float) -> T:
    """Raises TimeoutError. Python cannot kill the call, so it is left on a thread that does not delay the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except SystemExit as error:
            outcome.set_exception(RuntimeError(f"it exited with {error.code}"))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()
