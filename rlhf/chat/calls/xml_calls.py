"""Calls with a tag for each argument. They are not XML: nothing in a value is escaped."""

import re

from rlhf.chat.calls.argument_types import typed
from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.json_calls import whole_json
from rlhf.chat.calls.reading import Call, Tools

PREFIX = r"(?:｜DSML｜ ?|\w{1,20}:)"
CALLS = r"(?:function_calls|tool_calls?|calls)"

_OPENING = re.compile(f"<({PREFIX}){CALLS}>")
_NAME = re.compile(r'name="([^"]+)"(?:\s+string="(true|false)")?\s*>')


def qwen(cursor: Cursor, tools: Tools) -> list[Call]:
    is_wrapped = cursor.take("<tool_call>")  # Qwen3-Coder often leaves it out
    cursor.expect("<function=")
    name, arguments = cursor.word(), {}
    cursor.expect(">")
    while cursor.take("<parameter="):
        key = cursor.until(">").strip()
        arguments[key] = typed(cursor.until("</parameter>").removeprefix("\n").removesuffix("\n"), tools, name, key)
    cursor.expect("</function>")
    if not cursor.take("</tool_call>") and is_wrapped:
        raise ValueError("expected </tool_call>")
    return [Call(name, arguments)]


def glm(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.expect("<tool_call>")
    name, arguments = cursor.word(), {}
    while cursor.take("<arg_key>"):
        key = cursor.until("</arg_key>").strip()
        cursor.expect("<arg_value>")
        arguments[key] = typed(cursor.until("</arg_value>"), tools, name, key)
    cursor.expect("</tool_call>")
    return [Call(name, arguments)]


def invocations(cursor: Cursor, tools: Tools) -> list[Call]:
    """<P:calls><P:invoke name="f"><P:parameter name="a">1</P:parameter>…, where each family has its own prefix."""
    if not (opening := cursor.match(_OPENING)):
        raise ValueError("expected the tag that opens the calls")
    prefix = opening[1]
    calls: list[Call] = []
    while not calls or cursor.sees(f"<{prefix}invoke"):
        cursor.expect(f"<{prefix}invoke")
        name, arguments = _attributes(cursor)[0], {}
        while cursor.take(f"<{prefix}parameter"):
            key, is_string = _attributes(cursor)
            text = cursor.until(f"</{prefix}parameter>")
            if is_string is None:
                arguments[key] = typed(text, tools, name, key)
            else:
                arguments[key] = text if is_string == "true" else whole_json(text)
        cursor.expect(f"</{prefix}invoke>")
        calls.append(Call(name, arguments))
    cursor.expect("</" + opening[0][1:])
    return calls


def _attributes(cursor: Cursor) -> tuple[str, str | None]:
    if not (found := cursor.match(_NAME)):
        raise ValueError('expected name="..."')
    return found[1], found[2]
