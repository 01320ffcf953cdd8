"""A model's form of tool calls: how its turns are read, and how a chat goes back to its template."""

import json
from dataclasses import dataclass
from typing import Any

from rlhf.chat.calls.literals import MAX_DEPTH
from rlhf.chat.calls.reading import Call, Syntax, Tools
from rlhf.chat.calls.shape import REASONING, Shape
from rlhf.types import Message

MAX_CALLS_A_TURN = 16


@dataclass(frozen=True)
class CallForm:
    syntax: Syntax
    shape: Shape
    end_tokens: frozenset[int] = frozenset()  # with which a turn that calls ends
    max_calls: int = MAX_CALLS_A_TURN  # 1 where the template can write no more

    def read(self, text: str, tools: Tools) -> Message:
        """`text` is a turn with its special tokens, but without the last. ValueError: markup that is no valid call."""
        reading = self.syntax.read(text, tools)
        if len(reading.calls) > self.max_calls:
            raise ValueError(f"the turn makes {len(reading.calls)} calls, and the limit is {self.max_calls}")
        message: Message = {"role": "assistant", "content": self.syntax.unframed(reading.content)}
        if reading.reasoning:
            message[REASONING] = self.syntax.unframed(reading.reasoning)
        if reading.calls:
            message["tool_calls"] = list(map(_checked, reading.calls))
        return message

    def for_template(self, messages: list[Message]) -> list[Message]:
        """One message for each, as the template renders it properly."""
        return self.shape.apply(list(map(self._unframed, messages)))

    def _unframed(self, message: Message) -> Message:
        """A turn that could not be read comes as it was sampled, and gpt-oss refuses its own channels in a text."""
        if message["role"] == "assistant" and isinstance(message.get("content"), str):
            return message | {"content": self.syntax.unframed(message["content"])}
        return message


def _checked(call: Call) -> dict[str, Any]:
    """A call goes on to JSON, the template and the tokenizer, so it holds nothing that they would fail on."""
    level: list[Any] = [call.arguments]
    for _ in range(MAX_DEPTH):
        if not level:
            break
        nests = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for nest in nests for value in nest if isinstance(value, dict | list)]
    if level:
        raise ValueError("it is nested too deeply")
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise ValueError("it holds a number that is not finite, or half of a character") from None
    return {"type": "function", "function": call._asdict()}
