"""The environment of the `inquiry` recipe: ask a shop about the item that someone wants, and report its color."""

import re
from collections.abc import Iterable

from rlhf.chat.reasoning import after_thinking
from rlhf.episodes.environment import Reply
from rlhf.types import Prompt

COLORS = ("red", "blue", "green", "yellow", "black", "white", "pink", "brown", "purple", "gray")


class Inquiry:
    """A two-turn task: name the wanted item to receive a clue, then name the item's color for a reward of 1.

    A row has the two `things` that its prompt mentions, the one that is `wanted`, and the `clue`; its reference is the
    color. The clue mentions two colors, so a turn that merely repeats the prompt or the clue earns nothing.
    """

    def reset(self, prompt: Prompt) -> None:
        """Start an episode on this prompt's row."""
        self._row, self._color, self._has_clue = prompt.metadata, prompt.reference, False

    def step(self, message: str) -> Reply:
        """Reply with the clue if the first turn names only the wanted item, and score the second turn's color."""
        if self._has_clue:
            return Reply(done=True, reward=float(_mentioned(message, COLORS) == [self._color]))
        if _mentioned(message, self._row["things"]) != [self._row["wanted"]]:
            return Reply(done=True)
        self._has_clue = True
        return Reply(self._row["clue"])


def _mentioned(message: str, choices: Iterable[str]) -> list[str]:
    """Return the choices that occur as words in the message, after its reasoning."""
    words = set(re.findall(r"[a-z]+", after_thinking(message).lower()))
    return [choice for choice in choices if choice.lower() in words]
