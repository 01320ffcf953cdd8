"""Recomputes the data fingerprint that offline runs stored in checkpoints of formats 1 to 3, so that they can resume.

That fingerprint hashes the documents, and the releases that wrote it kept less of each row. Nothing is trained on what
this module reads.
"""

import json
from typing import Any

from rlhf.data.document_layout import Document, DocumentLayout, TrackedRow
from rlhf.data.layout import Content
from rlhf.data.messages import SHAREGPT_FIELDS, as_schemas, normalize_role, read_conversation, read_system
from rlhf.data.rows import decode_cell, is_empty, without_nulls
from rlhf.types import Message


class LegacyLayout(DocumentLayout):
    """Converts rows to documents exactly as the releases that wrote checkpoint formats 1 to 3 did."""

    def check(self, raw: Any) -> tuple[Document, list[str]] | None:
        """Return a row's document in its old form, with no identifying texts. None if the row is blank."""
        if (row := self._tracked(raw)) is None:
            return None
        document = self._read_pair(row) if self._reads_pairs else self._read_single(row)
        prompt = document["prompt"]
        if isinstance(prompt, str):
            if prompt and not is_empty(row.get("system")):
                document["prompt"] = f"{row['system']}\n\n{prompt}"
            return document, []
        if system := read_system(row.get("system"), prompt or document["completions"][0]):
            document["prompt"] = [{"role": "system", "content": system}, *prompt]
        listed = row.get("tools") or row.get("functions")
        if not is_empty(listed) and (tools := as_schemas(without_nulls(decode_cell(listed, "'tools'")))):
            document["tools"] = tools
        return document, []

    def _with_answer(self, prompt: Content, row: TrackedRow, key: str) -> Document:
        return self._document(prompt, [self._content(row, key)])

    @staticmethod
    def _conversation(value: Any, column: str) -> list[Message]:
        value = decode_cell(value, repr(column))
        return read_conversation(list(map(_legacy_message, value if isinstance(value, list) else [value])), column)


def _legacy_message(message: Any) -> Any:
    """Return a raw message without the parts that the old releases discarded."""
    if not isinstance(message, dict):
        return message
    if "from" in message:
        message = {SHAREGPT_FIELDS.get(key, key): value for key, value in message.items()}
    if normalize_role(str(message.get("role"))) == "function_call":
        return {"role": "function_call", "content": json.dumps(_legacy_calls(message.get("content")))}
    if message.get("function_call"):
        return message | {"function_call": None, "tool_calls": _legacy_calls([message["function_call"]])}
    return message | {"tool_calls": _legacy_calls(message["tool_calls"])} if message.get("tool_calls") else message


def _legacy_calls(value: Any) -> list[Any]:
    """Return tool calls without their nulls, and ignoring arguments under any name but `arguments`."""
    value = without_nulls(decode_cell(value, "'tool_calls'") or [])
    calls = value if isinstance(value, list) else [value]
    for call in calls:
        if isinstance(call, dict) and isinstance(function := call.get("function", call), dict):
            function["arguments"] = function.get("arguments") or "{}"
    return calls
