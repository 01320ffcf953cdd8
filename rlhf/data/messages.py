"""Converts chats and tool schemas from the forms that data sets publish to OpenAI's, and reads their loss masks."""

import functools
import re
import unicodedata
from typing import Any

from rlhf.data.rows import (
    BadRow,
    cell_text,
    decode_cell,
    find_media,
    is_empty,
    normalize_name,
    refuse_media,
    without_nulls,
)
from rlhf.types import Message

ROLES = {"system", "user", "assistant", "tool"}
SHAREGPT_FIELDS = {"from": "role", "value": "content"}
PREFILL_FIELDS = ("prefix", "partial")  # how the APIs of Mistral and DeepSeek, and of Moonshot, mark a prefill
_ROLE_ALIASES = {
    **{role: role for role in (*ROLES, "function_call")},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "ipython", "environment"), "tool"),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
_TEXT_PART_KEYS = {"type", "text", "annotations", "citations", "cache_control", "logprobs", "id", "index", "signature"}
_MEDIA_PART_TYPE = re.compile("image|video|audio")


def is_chat(value: Any) -> bool:
    """Return True if a cell is a list, or text that starts like a JSON list of messages."""
    return isinstance(value, list) or (isinstance(value, str) and _CHAT_AS_TEXT.match(value) is not None)


def read_conversation(value: Any, column: str) -> list[Message]:
    """Return a cell's chat, or its single message, as a list of messages in OpenAI's form. Raises BadRow."""
    value = decode_cell(value, f"{column!r} should be a list of chat messages")
    if not value or not isinstance(value, list | dict):
        raise BadRow(f"{column!r} should be a list of chat messages, not {value!r:.60}")
    messages = list(map(standard_message, value if isinstance(value, list) else [value]))
    for message in messages:
        if message["role"] not in ROLES:
            raise BadRow(f"{message['role']!r:.40} is not a role. Use system, user, assistant or tool.")
    return messages


def standard_message(message: Any) -> Message:
    """Return a message with the fields, role and tool calls of OpenAI's form. An unknown role is left as it is."""
    is_plain = type(message) is dict and len(message) == 2 and type(message.get("content")) is str
    if is_plain and message.get("role") in ("user", "assistant", "system"):
        return message  # nearly all messages take this path, so it decides how fast a large file is read
    if isinstance(message, str) and message.startswith("{"):  # Arrow holds each item of a `Json` feature as text
        message = decode_cell(message, "a chat message should be a mapping")
    if isinstance(message, dict) and _is_sharegpt(message):
        message = {SHAREGPT_FIELDS.get(key, key): value for key, value in message.items()}
    if isinstance(message, dict) and message.get("function_call"):  # OpenAI's older form
        message = dict(message)
        call = message.pop("function_call")
        message["tool_calls"] = message.get("tool_calls") or [call]
    message = _with_text_content(message)
    # Templates compare roles exactly, and many leave out a message whose role they do not know.
    role = _ROLE_ALIASES.get(message["role"]) or _ROLE_ALIASES.get(normalize_role(message["role"]), message["role"])
    if role == "function_call":
        calls = decode_cell(message["content"], "a function_call should hold a name and arguments")
        others = {key: value for key, value in message.items() if key not in ("role", "content")}
        role, message = "assistant", others | {"content": "", "tool_calls": calls}
    if calls := decode_cell(message.pop("tool_calls", None) or None, "'tool_calls' should be a list"):
        message["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": role}


def normalize_role(role: str) -> str:
    """Return the role in lower case, with spaces, dots and colons trimmed from its ends: ` User:` becomes `user`."""
    return unicodedata.normalize("NFKC", role).strip(" \t\n.:").lower()


def non_system_texts(chat: list[Message]) -> list[str]:
    """Return the content of each message that is not a system message."""
    return [message["content"] for message in chat if message["role"] != "system"]


def _is_sharegpt(message: Message) -> bool:
    return "from" in message and not ("content" in message and str(message.get("role")) in _ROLE_ALIASES)


def _with_text_content(message: Any) -> Message:
    """Return a copy of a message without null fields, and with its content as one string. Raises BadRow."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow(f"a chat message needs a 'role' and a 'content', and this is {message!r:.80}")
    # Parquet gives each message the keys of all the others, and templates test for a key's presence.
    message = {key: value for key, value in message.items() if value is not None}
    may_lack_text = "tool_calls" in message or (message["role"] == "assistant" and len(message) > 1)
    content = message.get("content", "" if may_lack_text else None)
    if len(message) > 2:
        refuse_media(message)
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise BadRow(f"the 'content' of a chat message should be text, not {content!r:.80}")
    message["content"] = content
    return message


def _text_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if _MEDIA_PART_TYPE.search(str(kind)) or (isinstance(part, dict) and find_media(part)):
        raise BadRow("a message holds an image, audio or video, and only text is supported. Remove such rows.")
    if not isinstance(part, dict) or kind not in _TEXT_PART_TYPES or not isinstance(part.get("text"), str):
        raise BadRow(
            f"the 'content' of a chat message should be text, not {part!r:.80}. "
            "Put calls in 'tool_calls', and reasoning in 'reasoning_content'."
        )
    if others := [key for key, value in part.items() if key not in _TEXT_PART_KEYS and not is_empty(value)]:
        raise BadRow(
            f"a part of a message's 'content' has {others[0]!r}, and only its text can be used. Remove the key."
        )
    return part["text"]


# Transcripts: a whole chat as one text, as in HH-RLHF

_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant):")


def is_transcript(value: Any) -> bool:
    """Return True if a cell is text that starts with "Human:"."""
    start = _SPEAKER.match(value) if isinstance(value, str) else None
    return start is not None and start[1] == "Human"


def read_transcript(text: str) -> list[Message]:
    """Split a "Human: ... Assistant: ..." text into messages."""
    parts = _SPEAKER.split(text)[1:]
    return [
        {"role": _ROLE_ALIASES[speaker.lower()], "content": content.strip()}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def start_of_last_answer(text: str, before: int) -> int:
    """Return the offset just after the last "Assistant:" in `text[:before]`, or 0 if there is none."""
    return max((found.end() for found in _SPEAKER.finditer(text, 0, before) if found[1] == "Assistant"), default=0)


# Tool calls and schemas

_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")  # OpenAI's name, Llama's, LangChain's and Anthropic's
_NULLABLE_IN_SCHEMAS = ("default", "const")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a `tools` cell as a list of schemas in OpenAI's form, or None if it is empty. Raises BadRow."""
    if is_empty(value):
        return None
    tools = decode_cell(value, "'tools' should be a list of schemas")
    if isinstance(tools, list):  # Arrow holds each item of a `Json` feature as text
        tools = [decode_cell(tool, "each of 'tools' should be a schema") for tool in tools]
    return as_schemas(without_nulls(tools, keep=_NULLABLE_IN_SCHEMAS))


def as_schemas(tools: Any) -> list[dict[str, Any]] | None:
    """Check a list of tool schemas, and give each bare function OpenAI's wrapper. Returns None for no tools."""
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"'tools' should be a list of schemas, not {tools!r:.60}")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str) for tool in tools):
        raise BadRow(f"each of 'tools' needs a function's name, and they are {tools!r:.60}")
    return tools


def drop_unknown_null_arguments(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Remove, in place, each call's null arguments that its tool does not declare. Arrow pads calls with them."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema, arguments = schemas.get(function["name"]), function["arguments"]
        if isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict) and type(arguments) is dict:
            function["arguments"] = {key: item for key, item in arguments.items() if item is not None or key in known}


def _standard_call(call: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with parsed arguments: most templates would quote JSON text again."""
    call = without_nulls(decode_cell(call, "a tool call should be a mapping"), keep=_ARGUMENT_FIELDS)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a function's name, and this is {call!r:.80}")
    name = function["name"]
    if not function.keys() & _ARGUMENT_FIELDS and (others := sorted(function.keys() - {"name", "type", "id", "index"})):
        raise BadRow(f"the call of {name!r:.40} has {others[0]!r}, and no 'arguments'. Rename the field.")
    given: Any = next(filter(None, map(function.get, _ARGUMENT_FIELDS)), {})
    arguments = decode_cell(given, f"{name!r:.40} should have a mapping of arguments")
    wrapper = call if "function" in call else {}
    return {"type": "function"} | wrapper | {"function": {"name": name, "arguments": arguments}}


# Columns that shape a chat

TEMPLATE_KWARGS = "chat_template_kwargs"
# These steer `apply_chat_template` itself, and are not variables of the template.
_RESERVED_KWARGS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def read_system(value: Any, chat: list[Message]) -> str | None:
    """Return a `system` cell as text; or None if it is empty, or `chat` starts with a system message of its own."""
    if is_empty(value) or (chat and chat[0]["role"] == "system"):
        return None
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"'system' is the system prompt and should be text, not {value!r:.60}. Else rename the column.")
    return cell_text(value)


def read_template_kwargs(value: Any) -> dict[str, Any]:
    """Return a `chat_template_kwargs` cell as a mapping, without the nulls that stand for other rows' arguments."""
    if is_empty(value):
        return {}
    if not isinstance(kwargs := decode_cell(value, "'chat_template_kwargs' should be a mapping"), dict):
        raise BadRow(f"'chat_template_kwargs' should be a mapping, not {value!r:.60}")
    kwargs = {key: item for key, item in kwargs.items() if item is not None}
    if reserved := sorted(kwargs.keys() & _RESERVED_KWARGS):
        hint = "Move them to a column 'tools'." if reserved[0] == "tools" else "Remove it."
        raise BadRow(f"'chat_template_kwargs' may not set {reserved[0]!r}. {hint}")
    return kwargs


# Loss masks: the fields by which a message, or a whole row, says that it is not to be trained

_TRAINED_IF_TRUE = {
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss", "calculate_loss"),
    *("has_loss", "train", "training", "trainable", "train_mask", "train_on", "train_on_turn", "learn"),
}
_MASKED_IF_TRUE = {"masked", "is_masked", "ignore", "ignore_loss", "mask_loss", "no_loss", "skip_loss", "no_train"}
_AMBIGUOUS_MASKS = {"mask"}  # 1 means "train" in some toolkits, and "leave out" in others
_SPAN_MASKS = {"train_detail", "training_detail"}
MASK_FIELDS = _TRAINED_IF_TRUE | _MASKED_IF_TRUE | _AMBIGUOUS_MASKS | _SPAN_MASKS
LABEL_COLUMNS = {"label", "kto_tag"}
SPLIT_COLUMNS = {"train", "training"}  # as columns, these may only say which split a row belongs to
# As a column, `masked` usually means that personal names were removed from the text.
_MASK_COLUMNS = (MASK_FIELDS | LABEL_COLUMNS) - _SPAN_MASKS - {"masked", "is_masked"}
_NEGATIVE_ANSWER = re.compile(r"(?i)\W*(no|not|false|incorrect|negative|0)\b")
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_MASK_HINT = "Write 'weight': 0 on a message that is not to be trained, and 1 or nothing on the others."


def is_trained(message: Message) -> bool:
    """Return True if a message is the assistant's, and no field masks it out of the loss."""
    return message["role"] == "assistant" and (len(message) == 2 or not is_masked(message))


def is_masked(message: Message) -> bool:
    """Return True if a field says not to train the message. Raises BadRow if the fields' meaning is unclear."""
    fields = {
        key: value for key, value in message.items() if normalize_name(key) in MASK_FIELDS and not is_empty(value)
    }
    verdicts = {_field_masks_message(key, value) for key, value in fields.items()}
    if len(verdicts) > 1:
        raise BadRow(f"a message's fields {fields} contradict each other. {_MASK_HINT}")
    return True in verdicts


@functools.lru_cache(256)
def mask_like_names(columns: tuple[str, ...]) -> list[str]:
    """Return those of the column names that suggest a loss mask or a good-or-bad label."""
    return [column for column in columns if normalize_name(column) in _MASK_COLUMNS]


def refuse_masked_row(column: str, value: Any, message_count: int) -> None:
    """Raise BadRow if a column marks the row, or some of its messages or tokens, as not to be trained.

    `value` is the row's cell in `column`. An ambiguous column such as `mask` counts only if it is a list of
    `message_count` flags, one for each of the row's messages.
    """
    name, items = normalize_name(column), value
    if isinstance(value, str) and value.startswith("["):
        items = value.strip("[] ").replace(",", " ").split()
    if isinstance(items, list):
        flags = set(map(_read_flag, items))
        if False in flags and None not in flags and (name not in _AMBIGUOUS_MASKS or len(items) == message_count):
            raise BadRow(f"the column {column!r} masks by position, which is not supported. {_MASK_HINT}")
    elif name not in _AMBIGUOUS_MASKS and _read_flag(value) is (name in _MASKED_IF_TRUE):
        raise _excluded_row_error(column, value)


def refuse_rejected_answer(column: str, value: Any, answer: str) -> None:
    """Raise BadRow if `value`, the row's cell in the label column `column`, marks `answer` as bad, as in KTO's data.

    A `label` of 0, or of false beside an answer such as "No", is taken for the class in a classification task.
    """
    if normalize_name(column) == "label":
        is_rejected = str(value).strip().lower() == "false" and not _NEGATIVE_ANSWER.match(answer)
    else:
        is_rejected = _read_flag(value) is False
    if is_rejected:
        raise _excluded_row_error(column, value)


def _field_masks_message(key: str, value: Any) -> bool:
    name, flag = normalize_name(key), _read_flag(value)
    if name in _AMBIGUOUS_MASKS:
        raise BadRow(f"a message's {key!r} means 'train' in some data sets and 'leave out' in others. {_MASK_HINT}")
    if flag is None or name in _SPAN_MASKS:
        raise BadRow(f"a message has {key!r}: {value!r:.40}, and is trained either whole or not at all. {_MASK_HINT}")
    return flag if name in _MASKED_IF_TRUE else not flag


def _read_flag(value: Any) -> bool | None:
    """Read a boolean, 0 or 1, also when it is written as text. Returns None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _FLAG_WORDS:
        return _FLAG_WORDS[value.strip().lower()]
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


def _excluded_row_error(column: str, value: Any) -> BadRow:
    return BadRow(
        f"{column!r} is {value!r}, which marks the row as one not to learn from. Remove such rows or, if the column "
        "means something else, rename it."
    )
