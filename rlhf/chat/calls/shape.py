"""From a chat in OpenAI's shape to the one that a template expects."""

import json
from dataclasses import dataclass
from typing import Any

from reward_server.protocol import END_THINKING, THINKING
from rlhf.types import Message

REASONING = "reasoning_content"


@dataclass(frozen=True)
class Shape:
    writes_calls: bool = True  # or else they go into the content
    arguments_as_text: bool = False
    calls_need_no_content: bool = False  # R1 writes calls only where the content is None
    reasoning_key: str = REASONING
    parts_thinking: bool = False  # the template writes <think>…</think> itself, around the reasoning
    preamble_as_reasoning: bool = False  # gpt-oss refuses text beside reasoning; Gemma 4 puts it after the replies
    shows_stray_replies: bool = (
        True  # those to no call, such as to markup that was not valid; or else the user says them
    )

    def apply(self, messages: list[Message]) -> list[Message]:
        shaped: list[Message] = []
        calls: list[dict[str, Any]] = []  # of the latest turn
        replies = 0  # to it
        for message in messages:
            if message["role"] == "tool":
                shaped.append(self._reply(message, calls, replies))
                replies += 1
            else:
                shaped.append(self._turn(message) if message["role"] == "assistant" else dict(message))
                calls, replies = message.get("tool_calls") or [], 0
        return shaped

    def _turn(self, message: Message) -> Message:
        turn = {key: value for key, value in message.items() if key not in ("tool_calls", REASONING)}
        content, reasoning = message.get("content") or "", message.get(REASONING) or ""
        calls = message.get("tool_calls")
        if isinstance(content, str):
            if self.parts_thinking and not reasoning and END_THINKING in content:
                thought, _, content = content.partition(END_THINKING)
                reasoning, content = thought.lstrip().removeprefix(THINKING).strip("\n"), content.lstrip("\n")
            if calls and self.preamble_as_reasoning:
                reasoning, content = "\n".join(filter(None, (reasoning, content))), ""
            if calls and not self.writes_calls:
                content = "\n".join(filter(None, (content, *map(_tagged, calls))))
        if calls and self.writes_calls:
            turn["tool_calls"] = list(map(self._call, calls))
        turn["content"] = None if calls and self.calls_need_no_content else content
        return turn | ({self.reasoning_key: reasoning} if reasoning else {})

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _reply(self, message: Message, calls: list[dict[str, Any]], index: int) -> Message:
        if not (self.shows_stray_replies or (calls and self.writes_calls)):
            return {"role": "user", "content": message["content"]}
        answered = [call for call in calls if call.get("id") == message.get("tool_call_id")] or calls[index:]
        return message | {"name": message.get("name") or (answered[0]["function"]["name"] if answered else "")}


def _tagged(call: dict[str, Any]) -> str:
    body = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>{json.dumps(body, ensure_ascii=False)}</tool_call>"
