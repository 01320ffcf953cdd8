"""A conversation with marks in place of its text, to see where a chat template puts each part."""

from typing import NamedTuple

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.template import REASONING_FIELDS, TemplateFailure
from rlhf.types import Message

OTHER_TEMPLATE = "Name another in data.chat_template."


class Shape(NamedTuple):
    role: str
    has_text: bool
    thinks_in_text: bool
    reasoning_keys: tuple[str, ...]
    calls: int


Outline = tuple[Shape, ...]


def outline_of(messages: list[Message]) -> Outline:
    return tuple(
        Shape(
            message["role"],
            bool(message["content"].strip()),
            END_THINKING in message["content"] and message["role"] == "assistant",
            tuple(key for key in REASONING_FIELDS if message.get(key)),
            len(message.get("tool_calls", ())),
        )
        for message in messages
    )


def stand_ins(outline: Outline) -> list[Message]:
    messages, unanswered = [], list[str]()
    for index, shape in enumerate(outline):
        thought = f"{THINKING}\n{_mark('reasoning', index)}\n{END_THINKING}\n\n" * shape.thinks_in_text
        message: Message = {"role": shape.role, "content": thought + _mark("text", index) * shape.has_text}
        message |= dict.fromkeys(shape.reasoning_keys, _mark("reasoning", index))
        if shape.calls:
            unanswered = [f"c{index:05}{number:03}" for number in range(shape.calls)]  # Mistral wants 9 characters
            message["tool_calls"] = [
                {"type": "function", "id": call, "function": {"name": name, "arguments": {"a": "b"}}}
                for call, name in zip(unanswered, _call_marks(shape, index), strict=True)
            ]
        if shape.role == "tool":
            message |= {"tool_call_id": unanswered.pop(0) if unanswered else "c" * 9, "name": "tool"}
        messages.append(message)
    return messages


def require_whole(outline: Outline, context: str, said: str, is_turn: bool) -> None:
    """Raise TemplateFailure if the rendered stand-ins lack a message or a call, or have one in the wrong turn."""
    last = len(outline) - 1
    for index, shape in enumerate(outline):
        text, calls, place = _mark("text", index), _call_marks(shape, index), said if index == last else context
        if any(call not in place for call in calls):
            several = " when there are several" * (calls[0] in place)
            raise TemplateFailure(f"the chat template does not write tool calls{several}. {OTHER_TEMPLATE}")
        if shape.has_text and text not in place and not shape.calls:
            raise TemplateFailure(f"the chat template leaves out a message of the {shape.role}. {OTHER_TEMPLATE}")
        if is_turn and index < last and any(mark in said for mark in (text, *calls)):
            raise TemplateFailure(f"the chat template writes an earlier message inside a later turn. {OTHER_TEMPLATE}")


def _mark(kind: str, index: int) -> str:
    return f"{kind}_{index}_5c1e"


def _call_marks(shape: Shape, index: int) -> list[str]:
    return [_mark(f"call{number}", index) for number in range(shape.calls)]
