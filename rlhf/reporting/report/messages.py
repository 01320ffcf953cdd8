"""Logged text and chat messages as the page shows them, with each tool's reply tied to its call."""

import json
from typing import Any

from rlhf.reporting.report.logs import Row, number
from rlhf.runtime.text import printable

MAX_TEXT_CHARACTERS = 20_000


def shown_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (excess := len(text) - MAX_TEXT_CHARACTERS) > 0:
        half = MAX_TEXT_CHARACTERS // 2
        text = f"{text[:half]}\n[… {excess:,} characters left out of the report …]\n{text[-half:]}"
    return printable(text)


def shown_prompt(row: Row) -> Row:
    reference = row.get("reference")
    return {
        "prompt": shown_messages(row.get("prompt")),
        "reference": None if reference is None else shown_text(reference),
    }


def is_correct(row: Row) -> bool:
    """Whether a logged response is right. A row of an older release does not say, and goes by its reward."""
    return bool(row.get("correct", (number(row["reward"]) or 0) > 0))


def shown_verdicts(row: Row) -> list[list[Any]]:
    """Each reward's name, score and reason."""
    rewards, details = row.get("rewards") or {}, row.get("details") or {}
    return [
        [shown_text(name), number(rewards.get(name)), shown_text(details.get(name, ""))] for name in rewards | details
    ]


def shown_messages(content: str | list[Row] | None) -> list[Row]:
    """Plain text has no role, and a replayed row may have no text at all.

    Calls are numbered from 1, and a reply `answers` one of those numbers.
    """
    if not isinstance(content, list):
        return [{"role": "", "text": shown_text(content)}] if content else []
    messages = []
    unanswered: dict[int, Row] = {}
    count = 0
    for message in content:
        fields = {key: value for key, value in message.items() if value is not None}
        shown: Row = {"role": shown_text(fields.pop("role", ""))}
        if reasoning := fields.pop("reasoning_content", None):
            shown["reasoning"] = shown_text(reasoning)
        if _are_calls(fields.get("tool_calls")):
            calls = dict(enumerate(fields.pop("tool_calls"), count + 1))
            count += len(calls)
            unanswered = calls | unanswered  # the latest turn first, as ids may begin again in every turn
            shown["calls"] = [_call(place, call["function"]) for place, call in calls.items()]
        if shown["role"] == "tool":
            name, call_id = fields.pop("name", None), fields.pop("tool_call_id", None)
            if place := _answered(unanswered, call_id, name):
                shown["answers"], name = place, unanswered.pop(place)["function"]["name"]
            if label := name or call_id:
                shown["name"] = shown_text(label)
        # A message with fields that the page has no place for is shown as JSON, so that none is lost.
        shown["text"] = shown_text(fields.get("content", "") if set(fields) <= {"content"} else fields)
        messages.append(shown)
    return messages


def _are_calls(calls: Any) -> bool:
    return isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]
        for call in calls
    )


def _answered(calls: dict[int, Row], call_id: Any, name: Any) -> int | None:
    """By id. Where the call or the reply has none, by name, or else in order."""
    for place, call in calls.items():
        has_ids = call_id is not None and call.get("id") is not None
        if call["id"] == call_id if has_ids else name in (None, call["function"]["name"]):
            return place
    return None


def _call(place: int, function: Row) -> Row:
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={_argument(value)}" for name, value in arguments.items())
    return {
        "number": place,
        "name": shown_text(function["name"]),
        "arguments": "" if arguments is None else shown_text(arguments),
    }


def _argument(value: Any) -> str:
    """A string is not escaped, so that code reads, and is found, as it was written."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    quote = '"""' if "\n" in value or '"' in value else '"'
    return f"{quote}{value}{quote}"
