"""Chat messages as files hold them."""

import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from rlhf.data.media import PART_TYPE, media_in
from rlhf.types import Message

ROLES = {"system", "user", "assistant", "tool"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_PART_KEYS = {"type", "text", "annotations", "citations", "cache_control", "logprobs", "id", "index", "signature"}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class BadRow(ValueError):
    """Says what is wrong. Whoever catches it knows the file and row."""


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == []  # NaN is how pandas writes a gap


def is_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and _CHAT_AS_TEXT.match(value) is not None)


def refuse_media(fields: dict[str, Any], used: Collection[str] = ()) -> None:
    if name := media_in(fields, used):
        raise BadRow(
            f"{name!r} holds an image, audio or video, and only text is supported. Remove such rows or, if the model "
            "does not need it, remove it or give it another name, such as 'source'."
        )


def decoded(value: Any, subject: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{subject}, but is not JSON: {error.msg}") from None
    except RecursionError:
        raise BadRow(f"{subject}, but is nested too deeply") from None


def read_message(message: Any) -> Message:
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
    if message["role"] not in ROLES:  # templates compare roles exactly, and many leave out a message that fits none
        role = plain_role(message["role"])
        message["role"] = role if role in ROLES else message["role"]
    return message


def _text_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if PART_TYPE.search(str(kind)) or (isinstance(part, dict) and media_in(part)):
        raise BadRow("a message holds an image, audio or video, and only text is supported. Remove such rows.")
    if not isinstance(part, dict) or kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRow(
            f"the 'content' of a chat message should be text, not {part!r:.80}. "
            "Put calls in 'tool_calls', and reasoning in 'reasoning_content'."
        )
    if others := [key for key, value in part.items() if key not in _PART_KEYS and not is_empty(value)]:
        raise BadRow(
            f"a part of a message's 'content' has {others[0]!r}, and only its text can be used. Remove the key."
        )
    return part["text"]


def plain_role(role: str) -> str:
    return unicodedata.normalize("NFKC", role).strip(" \t\n.:").lower()
