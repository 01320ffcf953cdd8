"""XML-like forms write 7 and "7" alike. Only the tool's schema tells them apart."""

from typing import Any

from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.literals import literal
from rlhf.chat.calls.reading import Tools

_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def typed(text: str, tools: Tools, name: str, key: str) -> Any:
    """Text that fits no type stays text, for the tool to say what is wrong with it."""
    schemas = (_at(tool, "function") or tool for tool in tools)
    schema = next((schema for schema in schemas if _at(schema, "name") == name), None)
    allowed = _allowed(_at(schema, "parameters", "properties", key))
    if allowed == {"string"}:
        return text
    try:
        value = literal(cursor := Cursor(text))
        cursor.expect_end()
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in allowed and not allowed & _TYPES[type(value)]):
        return text
    return value


def _allowed(schema: Any) -> set[str]:
    allowed = {name for name in _list(_at(schema, "type")) if isinstance(name, str)}
    if _at(schema, "nullable"):
        allowed.add("null")
    if any(isinstance(choice, str) for choice in _list(_at(schema, "enum"))):
        allowed.add("string")
    return allowed.union(*map(_allowed, _list(_at(schema, "anyOf")) + _list(_at(schema, "oneOf"))))


def _at(value: Any, *keys: str) -> Any:
    """An agent's schemas come unchecked."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
