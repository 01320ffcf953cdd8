"""transformers' parser, for a tokenizer that brings a `response_template`."""

import contextlib
from dataclasses import dataclass
from typing import Any

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.calls.json_calls import call_of
from rlhf.chat.calls.reading import Reading, Syntax, Tools
from rlhf.chat.thinking import after_thinking, opens_thinking

_MAX_CHARS = 4096  # a tokenizer's patterns can take quadratic time, so longer answers go to our own reader


@dataclass(frozen=True)
class ResponseTemplate:
    tokenizer: Any
    prompt: str  # any that ends as the model's prompts do
    ending: str  # of a turn that calls, which patterns may wait for
    own: Syntax | None  # decides where the parser finds no call, as it knows more variants and says what is wrong

    def __call__(self, text: str, tools: Tools) -> Reading:
        if self.own is None:
            return self.parse(text, tools)
        if len(after_thinking(text)) <= _MAX_CHARS:
            with contextlib.suppress(ValueError):
                reading = self.parse(text, tools)
                # A channel's end is left over where this turn's prompt opened the channel, and `prompt` does not.
                if reading.calls and self.own.unframed(reading.content) == reading.content:
                    return reading
        return self.own.read(text, tools)

    def parse(self, text: str, tools: Tools) -> Reading:
        answer = after_thinking(text).lstrip() if END_THINKING in text else text
        if THINKING in answer:  # and never closed
            return Reading(text)
        prefix = self.prompt + END_THINKING * opens_thinking(self.prompt)
        try:
            message = self.tokenizer.parse_response(answer + self.ending, prefix=prefix, tools=tools)
            found = [call.get("function", call) for call in message.get("tool_calls") or ()]
        except Exception:  # a response template can fail in every way that a chat template can
            raise ValueError("it is not written as the tools' description says") from None
        reasoning = str(message.get("reasoning_content") or message.get("thinking") or "").strip()
        if not (found or reasoning):
            return Reading(text)
        content = text.removesuffix(answer) + str(message.get("content") or "").removesuffix(self.ending)
        return Reading(content.rstrip() if found else content, reasoning, list(map(call_of, found)))
