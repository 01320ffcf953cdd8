"""Values as JSON, Python or Gemma write them. Templates mix the three, even within one value."""

import re
from typing import Any

from rlhf.chat.calls.cursor import Cursor

MAX_DEPTH = 32  # templates render values by recursion

_GEMMA_QUOTE = '<|"|>'
_STRING = re.compile(r"""("{3}|'{3}|"|')((?:\\.|[^\\])*?)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""} | {same: same for same in "\\/'\""}
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")


def literal(cursor: Cursor, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if cursor.take("{"):
        return {_key(cursor): literal(cursor, depth + 1) for _ in cursor.items("}")}
    for opening, closing in ("[]", "()"):
        if cursor.take(opening):
            return [literal(cursor, depth + 1) for _ in cursor.items(closing)]
    if (text := _string(cursor)) is not None:
        return text
    if number := cursor.match(_NUMBER):
        return int(number[0]) if number[0].lstrip("+-").isdigit() else float(number[0])
    return _CONSTANTS[cursor.word(_CONSTANT, "a value, such as a number or a string in quotes")]


def _key(cursor: Cursor) -> str:
    if (key := _string(cursor)) is None:
        key = cursor.word(_BARE_KEY, "a key").rstrip()
    cursor.expect(":")
    return key


def _string(cursor: Cursor) -> str | None:
    if cursor.take(_GEMMA_QUOTE):
        return cursor.until(_GEMMA_QUOTE)
    if not (cursor.sees('"') or cursor.sees("'")):
        return None
    if not (found := cursor.match(_STRING)):
        raise ValueError("a string is not closed")
    # JSON escapes a rare character as two halves, which UTF-16 joins.
    return _ESCAPE.sub(_unescaped, found[2]).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])
