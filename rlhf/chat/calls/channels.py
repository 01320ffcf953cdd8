"""Turns that are a row of messages, each with a header that says whom it is for."""

import re
from collections.abc import Callable

from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.json_calls import call_of, named, whole_json
from rlhf.chat.calls.reading import Reading, Tools
from rlhf.chat.calls.xml_calls import invocations

Part = Callable[[str, str, Tools], Reading]  # of a header and a body

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ADDRESSED = re.compile(r"(?:\A\s*|<\|channel\|>\w{0,20} )to=\S")


class Channels:
    def __init__(self, header_end: str, body_end: str, part: Part) -> None:
        self._header_end, self._body_end, self._part = re.compile(header_end), re.compile(body_end), part

    def __call__(self, text: str, tools: Tools) -> Reading:
        parts = [self._message(message, tools) for message in self._body_end.split(text)]
        return Reading(
            "\n".join(part.content for part in parts if part.content),
            "\n".join(part.reasoning for part in parts if part.reasoning),
            [call for part in parts for call in part.calls],
        )

    def _message(self, message: str, tools: Tools) -> Reading:
        if found := self._header_end.search(message):
            return self._part(message[: found.end()], message[found.end() :], tools)
        if _ADDRESSED.search(message):
            raise ValueError("the message has a recipient and no body")
        return Reading(message)  # the model wrote no header


def harmony(header: str, body: str, tools: Tools) -> Reading:
    """The recipient stands before the channel or after it, and a call may be on any channel."""
    if (recipient := _RECIPIENT.search(header)) and recipient[1] not in ("user", "assistant"):
        return Reading("", calls=[named(recipient[1].removeprefix("functions."), whole_json(body.strip() or "{}"))])
    return Reading("", body) if "<|channel|>analysis" in header else Reading(body)


def muse(header: str, body: str, tools: Tools) -> Reading:
    recipient = found[1] if (found := _RECIPIENT.search(header)) else "user"
    if recipient == "self":
        return Reading("", body)
    if recipient in ("user", "commentary"):
        return Reading(body)
    calls = invocations(cursor := Cursor(body), tools)
    cursor.expect_end()
    return Reading("", calls=calls)


def inkling(header: str, body: str, tools: Tools) -> Reading:
    if header.endswith("<|content_invoke_tool_json|>"):
        return Reading("", calls=[call_of(whole_json(body))])
    return Reading("", body) if header.endswith("<|content_thinking|>") else Reading(body)
