"""The environment of the `inquiry` recipe: ask a shop for what someone wants, and say what color it comes in."""

import re
from collections.abc import Iterable

from rlhf.chat.thinking import after_thinking
from rlhf.episodes.environment import Reply
from rlhf.types import Prompt

COLORS = ("red", "blue", "green", "yellow", "black", "white", "pink", "brown", "purple", "gray")


class Inquiry:
    """A row has the `things` of its prompt, the one that is `wanted`, and a `clue` that only naming that one unlocks.

    The prompt has two things and the clue two colors, so a turn that repeats either one loses.
    """

    def reset(self, prompt: Prompt) -> None:
        self._row, self._color, self._has_clue = prompt.metadata, prompt.reference, False

    def step(self, message: str) -> Reply:
        if self._has_clue:
            return Reply(done=True, reward=float(_named(message, COLORS) == [self._color]))
        if _named(message, self._row["things"]) != [self._row["wanted"]]:
            return Reply(done=True)
        self._has_clue = True
        return Reply(self._row["clue"])


def _named(message: str, choices: Iterable[str]) -> list[str]:
    words = set(re.findall(r"[a-z]+", after_thinking(message).lower()))
    return [choice for choice in choices if choice.lower() in words]
