"""Calls that look like code. They are parsed, never run: an argument is a literal."""

import re

from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.literals import literal
from rlhf.chat.calls.reading import Call, Tools

_KEYWORD = re.compile(r"[\w.$-]+(?=\s*=)")


def python(opening: str, closing: str, cursor: Cursor, tools: Tools) -> list[Call]:
    """A list of calls, or one a line."""
    cursor.expect(opening)
    is_list = cursor.take("[")
    calls: list[Call] = []
    while not calls or not cursor.take("]" if is_list else closing):
        name = cursor.word(what=f"a call or {closing}" if calls else "the tool's name")
        cursor.expect("(")
        calls.append(Call(name, {_keyword(cursor): literal(cursor) for _ in cursor.items(")")}))
        cursor.take(",")
    if is_list:
        cursor.expect(closing)
    return calls


def _keyword(cursor: Cursor) -> str:
    keyword = cursor.word(_KEYWORD, "an argument as name=value")
    cursor.expect("=")
    return keyword


def gemma(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.expect("<|tool_call>")
    cursor.expect("call:")
    name = cursor.word()
    if not cursor.sees("{"):
        raise ValueError("expected {")
    arguments = literal(cursor)
    cursor.expect("<tool_call|>")
    return [Call(name, arguments)]
