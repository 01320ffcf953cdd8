"""What a reader makes of a turn, in whatever form it is written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Tools = list[dict[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reading:
    content: str
    reasoning: str = ""  # apart from <think>…</think>, which stays in `content`
    calls: list[Call] = field(default_factory=list)


Reader = Callable[[str, Tools], Reading]


@dataclass(frozen=True)
class Syntax:
    name: str
    read: Reader
    frame: tuple[str, ...] = ()  # the tokens that divide a turn into channels, which belong in no message's text
    also_ends: tuple[str, ...] = ()  # with which models end a call, though their template may write another

    def unframed(self, text: str) -> str:
        for token in self.frame:
            text = text.replace(token, " ")  # a space, so that the two sides cannot join into a token
        return text
