"""Reads rows as the releases did that wrote checkpoint formats 1 to 3, to check the data of a run that they began.

An offline run's fingerprint is of its documents, and those releases kept less of a row. Nothing is trained from here.
"""

import json
from typing import Any

from rlhf.data.conversations import as_schemas, read_conversation, read_system, without_nulls
from rlhf.data.documents import Content, Document, DocumentLayout, Row
from rlhf.data.messages import decoded, is_empty, plain_role
from rlhf.types import Message


class FormerLayout(DocumentLayout):
    def checked(self, raw: Any) -> Document | None:
        row = Row(self._renamed(raw))
        row.used = set()
        if all(map(is_empty, row.values())):
            return None
        document = self._pair(row) if self._pairs else self._single(row)
        prompt, has_system = document["prompt"], not is_empty(row.get("system"))
        if isinstance(prompt, str):
            if prompt and has_system:
                document["prompt"] = f"{row['system']}\n\n{prompt}"
            return document
        if has_system and (prompt or document["completions"][0])[0]["role"] != "system":
            document["prompt"] = [{"role": "system", "content": read_system(row["system"])}, *prompt]
        listed = row.get("tools") or row.get("functions")
        if not is_empty(listed) and (tools := as_schemas(without_nulls(decoded(listed, "'tools'")))):
            document["tools"] = tools
        return document

    def _answered(self, prompt: Content, row: Row, key: str) -> Document:
        return self._joined(prompt, [self._content(row, key)])

    @staticmethod
    def _conversation(value: Any, column: str) -> list[Message]:
        value = decoded(value, repr(column))
        return read_conversation(list(map(_reduced, value if isinstance(value, list) else [value])), column)


def _reduced(message: Any) -> Any:
    """Take from a message what was not kept."""
    if not isinstance(message, dict):
        return message
    if "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if plain_role(str(message.get("role"))) == "function_call":
        return {"role": "function_call", "content": json.dumps(_reduced_calls(message.get("content")))}
    if message.get("function_call"):
        return message | {"function_call": None, "tool_calls": _reduced_calls([message["function_call"]])}
    return message | {"tool_calls": _reduced_calls(message["tool_calls"])} if message.get("tool_calls") else message


def _reduced_calls(value: Any) -> list[Any]:
    """Drop the nulls of each call, and arguments under any name but `arguments`."""
    value = without_nulls(decoded(value, "'tool_calls'") or [])
    calls = value if isinstance(value, list) else [value]
    for call in calls:
        if isinstance(call, dict) and isinstance(function := call.get("function", call), dict):
            function["arguments"] = function.get("arguments") or "{}"
    return calls
