"""Calls whose arguments are JSON."""

from typing import Any

from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.reading import Call, Tools

_DEEPSEEK = "<｜tool▁{}｜>".format


def hermes(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.expect("<tool_call>")
    call = call_of(cursor.json())
    cursor.expect("</tool_call>")
    return [call]


def bare_object(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.take("<|python_tag|>")
    calls: list[Call] = []
    while not calls or cursor.sees("{"):
        calls.append(call_of(cursor.json()))
        cursor.take(";")
    cursor.expect_end()
    return calls


def after_marker(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.expect("[TOOL_CALLS]")
    if cursor.sees("["):
        if not (calls := cursor.json()):
            raise ValueError("the list of calls is empty")
        return list(map(call_of, calls))
    name = cursor.word()
    if cursor.take("[CALL_ID]"):
        cursor.word(what="the call's id")
    cursor.take("[ARGS]")
    return [named(name, cursor.json())]


def deepseek(cursor: Cursor, tools: Tools) -> list[Call]:
    cursor.expect(_DEEPSEEK("calls▁begin"))
    calls: list[Call] = []
    while not calls or cursor.sees(_DEEPSEEK("call▁begin")):
        cursor.expect(_DEEPSEEK("call▁begin"))
        name = cursor.word()
        cursor.expect(_DEEPSEEK("sep"))
        if not cursor.sees("{"):  # before V3.1, the call's type comes first and the arguments are fenced
            name = cursor.word()
            cursor.expect("```")
            cursor.take("json")
        calls.append(named(name, cursor.json()))
        cursor.take("```")
        cursor.expect(_DEEPSEEK("call▁end"))
    cursor.take(_DEEPSEEK("calls▁end"))  # R1's template writes it only after several calls
    return calls


def call_of(value: Any) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError('write {"name": ..., "arguments": {...}}')
    return named(value["name"], next((value[key] for key in ("arguments", "parameters", "args") if key in value), {}))


def named(name: str, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = whole_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments should be a JSON object")
    return Call(name, arguments)


def whole_json(text: str) -> Any:
    value = (cursor := Cursor(text)).json()
    cursor.expect_end()
    return value
