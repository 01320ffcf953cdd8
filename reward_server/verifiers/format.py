"""The `format` verifier, which checks the layout of a response and not its answer."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Verifier


def _comma_separated(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Tag = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\s*[\w-]+\s*$")]


class FormatVerifier(Verifier):
    """Rewards 1 if the response consists of the required tags in order, or matches `pattern`, and 0 otherwise.

    The item's reference is ignored: it is meant for the verifier that checks the answer.
    """

    tags: Annotated[list[Tag], BeforeValidator(_comma_separated)] = Field(default=["think", "answer"], min_length=1)
    pattern: re.Pattern[str] | None = None  # in place of the tags

    def judge(self, item: Item) -> Result:
        if item.truncated:  # the missing end might have broken the format
            return Result.ok(0, "it was cut off")
        if self.pattern:
            matches = re.fullmatch(self.pattern.pattern, item.response.strip(), re.DOTALL)
            return Result.ok(bool(matches), "" if matches else "does not match the pattern")
        text = item.opened_by(f"<{self.tags[0]}>")
        marks = [f"<{slash}{tag}>" for tag in self.tags for slash in ("", "/")]
        # The pieces repeat in fours: outside text, opening tag, inside text, closing tag.
        pieces = re.split(f"({'|'.join(marks)})", text)
        if pieces[1::2] != marks:
            return Result.ok(0, f"needs {''.join(marks)}, each once and in this order")
        if not all(inside.strip() for inside in pieces[2::4]):
            return Result.ok(0, "a tag is empty")
        return Result.ok(0, "text outside the tags") if "".join(pieces[::4]).strip() else Result.ok(1)
