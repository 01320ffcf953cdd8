"""A place in a model's text. It only moves forward, which keeps every reader's time linear."""

import json
import re
from collections.abc import Iterator
from typing import Any

NAME = re.compile(r"[\w.:/-]+")

_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # models break lines inside strings


class Cursor:
    """Space before a token is skipped. What is not as expected raises a ValueError, worded for the model."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def sees(self, token: str) -> bool:
        return self.text.startswith(token, self._next())

    def take(self, token: str) -> bool:
        if found := self.sees(token):
            self.at = self._next() + len(token)
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise ValueError(f"expected {token}")

    def expect_end(self) -> None:
        if self._next() < len(self.text):
            raise ValueError("expected nothing after the call")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self._next()):
            self.at = found.end()
        return found

    def word(self, pattern: re.Pattern[str] = NAME, what: str = "the tool's name") -> str:
        if not (found := self.match(pattern)):
            raise ValueError(f"expected {what}")
        return found[0]

    def until(self, token: str) -> str:
        """The text as it stands, up to the token, which is passed."""
        if (end := self.text.find(token, self.at)) < 0:
            raise ValueError(f"expected {token}")
        text, self.at = self.text[self.at : end], end + len(token)
        return text

    def json(self) -> Any:
        try:
            value, self.at = _JSON.raw_decode(self.text, self._next())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return value

    def items(self, closing: str) -> Iterator[None]:
        """Stops before each of the items that commas divide, for the caller to read it."""
        while not self.take(closing):
            yield
            if not (self.take(",") or self.sees(closing)):
                raise ValueError(f"expected a comma or {closing}")

    def _next(self) -> int:
        return _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
