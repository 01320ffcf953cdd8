"""Whole conversations in the forms that data sets publish, as the messages that chat templates take."""

import re
from collections.abc import Collection
from typing import Any

from rlhf.data.formats import SpelledNumber
from rlhf.data.messages import ROLES, BadRow, decoded, is_empty, plain_role, read_message
from rlhf.types import Message

_ALIASES = {
    **{role: role for role in (*ROLES, "function_call")},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "ipython", "environment"), "tool"),
}
_SHAREGPT = {"from": "role", "value": "content"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's name, Llama's, LangChain's and Anthropic's
_NULLABLE_IN_SCHEMAS = ("default", "const")
# These steer `apply_chat_template` itself, and are no variables of the template.
_RESERVED_KWARGS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant):")


def read_conversation(value: Any, column: str) -> list[Message]:
    if isinstance(value, str):
        value = decoded(value, f"{column!r} should be a list of chat messages")
    if not value or not isinstance(value, list | dict):
        raise BadRow(f"{column!r} should be a list of chat messages, not {value!r:.60}")
    messages = list(map(standard_message, value if isinstance(value, list) else [value]))
    for message in messages:
        if message["role"] not in ROLES:
            raise BadRow(f"{message['role']!r:.40} is not a role. Use system, user, assistant or tool.")
    return messages


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    if is_empty(value):
        return None
    tools = decoded(value, "'tools' should be a list of schemas")
    if isinstance(tools, list):  # Arrow holds each item of a `Json` feature as text
        tools = [decoded(tool, "each of 'tools' should be a schema") for tool in tools]
    return as_schemas(without_nulls(tools, keep=_NULLABLE_IN_SCHEMAS))


def read_system(value: Any) -> str | None:
    """Read a row's `system` column."""
    if is_empty(value):
        return None
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"'system' is the system prompt and should be text, not {value!r:.60}. Else rename the column.")
    return value.text if isinstance(value, SpelledNumber) else str(value)


def read_template_kwargs(value: Any) -> dict[str, Any]:
    """Read a row's `chat_template_kwargs` column. A null is an argument that only other rows have."""
    if is_empty(value):
        return {}
    if not isinstance(kwargs := decoded(value, "'chat_template_kwargs' should be a mapping"), dict):
        raise BadRow(f"'chat_template_kwargs' should be a mapping, not {value!r:.60}")
    kwargs = {key: item for key, item in kwargs.items() if item is not None}
    if reserved := sorted(kwargs.keys() & _RESERVED_KWARGS):
        way_out = "Move them to a column 'tools'." if reserved[0] == "tools" else "Remove it."
        raise BadRow(f"'chat_template_kwargs' may not set {reserved[0]!r}. {way_out}")
    return kwargs


def as_schemas(tools: Any) -> list[dict[str, Any]] | None:
    """A bare function's schema gets OpenAI's wrapper, which templates expect."""
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"'tools' should be a list of schemas, not {tools!r:.60}")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str) for tool in tools):
        raise BadRow(f"each of 'tools' needs a function's name, and they are {tools!r:.60}")
    return tools


def is_transcript(text: Any) -> bool:
    """As in HH-RLHF."""
    return isinstance(text, str) and bool(start := _SPEAKER.match(text)) and start[1] == "Human"  # type: ignore[index]


def read_transcript(text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:]
    return [
        {"role": _ALIASES[speaker.lower()], "content": said.strip()}
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    ]


def start_of_last_answer(text: str, before: int) -> int:
    """Just after the last "Assistant:" that ends by `before`; 0 if there is none."""
    return max((found.end() for found in _SPEAKER.finditer(text, 0, before) if found[1] == "Assistant"), default=0)


def standard_message(message: Any) -> Message:
    """Give a message the roles and calls of OpenAI's form. A role that has no known meaning is left as it is."""
    is_plain = type(message) is dict and len(message) == 2 and type(message.get("content")) is str
    if is_plain and message.get("role") in ("user", "assistant", "system"):
        return message  # as nearly all are, which decides how soon a large file is read
    if isinstance(message, str) and message.startswith("{"):  # Arrow holds each item of a `Json` feature as text
        message = decoded(message, "a chat message should be a mapping")
    if isinstance(message, dict) and "from" in message and not _is_openai(message):  # ShareGPT
        message = {_SHAREGPT.get(key, key): value for key, value in message.items()}
    if isinstance(message, dict) and message.get("function_call"):  # OpenAI's older form
        call, message = message["function_call"], {k: v for k, v in message.items() if k != "function_call"}
        message["tool_calls"] = message.get("tool_calls") or [call]
    message = read_message(message)
    role = _ALIASES.get(message["role"]) or _ALIASES.get(plain_role(message["role"]), message["role"])
    if role == "function_call":
        calls = decoded(message["content"], "a function_call should hold a name and arguments")
        others = {key: value for key, value in message.items() if key not in ("role", "content")}
        role, message = "assistant", others | {"content": "", "tool_calls": calls}
    if calls := decoded(message.pop("tool_calls", None) or None, "'tool_calls' should be a list"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": role}


def _is_openai(message: Message) -> bool:
    return "content" in message and str(message.get("role")) in _ALIASES


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, which most templates would quote a second time."""
    call = without_nulls(decoded(call, "a tool call should be a mapping"), keep=_ARGUMENTS)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a function's name, and this is {call!r:.80}")
    if not function.keys() & _ARGUMENTS and (others := sorted(function.keys() - {"name", "type", "id", "index"})):
        raise BadRow(f"the call of {function['name']!r:.40} has {others[0]!r}, and no 'arguments'. Rename the field.")
    given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    arguments = decoded(given, f"{function['name']!r:.40} should have a mapping of arguments")
    wrapper = call if "function" in call else {}
    return {"type": "function"} | wrapper | {"function": {"name": function["name"], "arguments": arguments}}


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Drop the nulls of all mappings, as Arrow gives each the keys of the others. Keys in `keep` stay whole."""
    if isinstance(value, dict):
        return {
            key: item if key in keep else without_nulls(item, keep)
            for key, item in value.items()
            if item is not None or key in keep
        }
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def drop_foreign_nulls(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Drop null arguments that the called tool does not have. A file that was written from Arrow is full of them."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema, arguments = schemas.get(function["name"]), function["arguments"]
        if isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict) and type(arguments) is dict:
            function["arguments"] = {key: item for key, item in arguments.items() if item is not None or key in known}
